//! Each pattern is found, and equals PyTorch whether it is fused or not, and in bfloat16.

use trainer_core::Elements;
use trainer_graph::{ElementType, Fusion, LossSource, Plan, Precision};

use crate::check::each_case;
use crate::pytorch::{assert_gradients, assert_output, sampled};
use crate::support::{Case, Expected, Harness, KEY, Net, read};

fn fusion_of(case: &Case) -> Fusion {
    serde_json::from_value(case.name.split(':').next().into()).unwrap()
}

/// An epilogue is marked with a `+`.
fn kernels(plan: &Plan) -> Vec<String> {
    let all = plan.parts().into_iter().flatten();
    all.map(|it| format!("{}{it}", if it.is_epilogue { "+" } else { "" })).collect()
}

/// Holds it to PyTorch, and gives its kernels.
fn check(case: &Case, adjust: impl Fn(&mut Harness)) -> Vec<String> {
    let (model, batch) = case.graph.model();
    let mut harness = Harness::plain(&model);
    adjust(&mut harness);
    let forward = harness.plan(&model, LossSource::None);
    assert_output(&harness.output(&forward, &batch, KEY), &case.output);
    if case.gradients.is_empty() {
        return kernels(&forward);
    }
    let training = harness.training_plan(&model, &Net::projection(&model));
    let grads = harness.grads(&training, &batch);
    assert_gradients(&harness.gradients(&grads), case);
    [kernels(&forward), kernels(&training)].concat()
}

#[test]
fn each_pattern_is_found_and_equals_its_unfused_form() {
    let cases: Vec<Case> = read("patterns");
    assert!(Fusion::ALL.iter().all(|&it| cases.iter().any(|case| fusion_of(case) == it)));
    each_case(cases, |case| {
        let (fusion, fused) = (fusion_of(case), check(case, |_| {}));
        let unfused = check(case, |harness| harness.options.disabled = vec![fusion]);
        let has = |kernels: &[String], part| kernels.iter().any(|it| it.contains(part));
        let is_found = match fusion {
            Fusion::Attention => has(&fused, "attention") && has(&unfused, "softmax"),
            Fusion::CrossEntropy => has(&fused, "cross_entropy") && has(&unfused, "softmax"),
            Fusion::Epilogue => has(&fused, "+") && !has(&unfused, "+"),
            Fusion::Slice => {
                let is_whole = |it: &String| it.contains("[1, 45, ");
                !fused.iter().any(is_whole) && unfused.iter().any(is_whole)
            }
            Fusion::Norm if !case.name.contains("group") => {
                has(&fused, "_norm") && !has(&unfused, "_norm")
            }
            Fusion::Norm | Fusion::Rotary | Fusion::Elementwise => fused.len() < unfused.len(),
        };
        assert!(is_found, "{fused:?}, and unfused {unfused:?}");
    });
}

#[test]
fn logits_are_computed_in_chunks() {
    let mut cases: Vec<Case> = read("patterns");
    cases.retain(|case| fusion_of(case) == Fusion::CrossEntropy);
    each_case(cases, |case| {
        let kernels = check(case, |harness| harness.options.logits_bytes = 100_000);
        assert_eq!(kernels.iter().filter(|it| it.starts_with("cross_entropy backward")).count(), 3);
    });
}

/// In the root mean square, since single elements may cancel.
#[track_caller]
fn assert_near(actual: &[f32], expected: &Expected) {
    let Elements::Float32(wanted) = &expected.elements else { panic!("PyTorch gives integers") };
    let pairs = sampled(actual, expected.stride).into_iter().zip(wanted);
    let error = pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    let size = wanted.iter().map(|it| it * it).sum::<f32>().sqrt();
    assert!(error <= 0.02 * size, "an error of {error} in {size}");
}

#[test]
fn each_pattern_stays_near_pytorch_in_bfloat16() {
    each_case(Case::differentiable(read("patterns")), |case| {
        let (model, batch) = case.graph.model();
        let mut harness = Harness::plain(&model);
        harness.options.precision = Precision::Bf16;
        let plan = harness.training_plan(&model, &Net::projection(&model));
        let mut buffers = plan.parts().into_iter().flatten().flat_map(|it| it.buffers());
        let multiplies = [Fusion::Attention, Fusion::CrossEntropy, Fusion::Slice, Fusion::Epilogue];
        assert_eq!(
            buffers.any(|it| it.element == ElementType::BFloat16),
            multiplies.contains(&fusion_of(case))
        );
        let grads = harness.grads(&plan, &batch);
        harness.gradients(&grads).iter().zip(&case.gradients).for_each(|(a, b)| assert_near(a, b));
        let plan = harness.plan(&model, LossSource::None);
        assert_near(harness.output(&plan, &batch, KEY).make_float(), &case.output);
    });
}
