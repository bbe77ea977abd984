//! Values and gradients equal PyTorch's.

use trainer_core::{Elements, Form, LossValue, Tensor, with_elements};
use trainer_graph::LossSource;

use crate::check::{assert_close_at_scale, each_case};
use crate::support::{Case, Expected, Harness, KEY, Net, SGD, cotangent, one_term};

pub fn sampled<T: Copy>(values: &[T], stride: usize) -> Vec<T> {
    values.iter().copied().step_by(stride).collect()
}

#[track_caller]
fn assert_floats(actual: &[f32], expected: &Expected) {
    let Elements::Float32(wanted) = &expected.elements else { panic!("PyTorch gives integers") };
    let mut sizes: Vec<_> = wanted.iter().map(|value| value.abs()).collect();
    sizes.sort_by(f32::total_cmp);
    // A large tensor may be tiny throughout. A small one may hold extremes, or only zeros.
    let scale = match expected.stride {
        1 => sizes.get(sizes.len() / 2).map_or(1.0, |median| median.max(1.0)),
        _ => sizes[sizes.len() - 1],
    };
    assert_close_at_scale(&sampled(actual, expected.stride), wanted, scale);
}

#[track_caller]
pub fn assert_output(actual: &Tensor, expected: &Expected) {
    assert_eq!(actual.shape, expected.shape);
    match &actual.elements {
        Elements::Float32(values) => assert_floats(values, expected),
        integers => {
            let some =
                with_elements!(integers, all => Tensor::vector(sampled(all, expected.stride)));
            assert_eq!(some.elements, expected.elements);
        }
    }
}

#[track_caller]
pub fn assert_gradients(actual: &[&[f32]], case: &Case) {
    assert_eq!(actual.len(), case.gradients.len());
    for (actual, expected) in actual.iter().zip(&case.gradients) {
        assert_floats(actual, expected);
    }
}

#[test]
fn values_match_pytorch_from_variables_and_from_the_batch() {
    each_case(Case::all(), |case| {
        for (model, batch) in [case.graph.model(), case.graph.model_without_variables()] {
            let mut harness = Harness::plain(&model);
            let plan = harness.plan(&model, LossSource::None);
            assert_output(&harness.output(&plan, &batch, KEY), &case.output);
        }
    });
}

#[test]
fn gradients_match_pytorch_through_a_graph_loss() {
    each_case(Case::differentiable(Case::all()), |case| {
        let (model, batch) = case.graph.model();
        let mut harness = Harness::plain(&model);
        let plan = harness.training_plan(&model, &Net::projection(&model));
        // The second pass finds the arena as the first left it.
        for _ in 0..2 {
            let grads = harness.grads(&plan, &batch);
            assert_gradients(&harness.gradients(&grads), case);
        }
    });
}

#[test]
fn values_and_gradients_match_pytorch_through_a_sandbox_loss() {
    each_case(Case::differentiable(Case::all()), |case| {
        let (model, batch) = case.graph.model();
        let mut harness = Harness::new(&model, &one_term(Form::Sandbox), SGD, 1);
        let plan = harness.plan(&model, LossSource::Sandbox);
        assert_output(&harness.output(&plan, &batch, KEY), &case.output);
        let value = LossValue::default().total("loss", 0.0).total("count", 1.0);
        let grads = harness
            .backward(&plan, Some(&value.gradient("loss", "y", cotangent(&case.output.shape))));
        assert_gradients(&harness.gradients(&grads), case);
    });
}
