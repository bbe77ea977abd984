//! What the engine cannot run gives an error, and leaves the device usable.

use trainer_core::graph::CheckedGraph;
use trainer_core::op::Op;
use trainer_core::{Batch, Form, LossValue, Tensor};
use trainer_graph::{LossSource, Plan, PlanRequest};

use crate::support::{Harness, KEY, Net, SGD, noise, one_term};

fn indices(values: &[i64]) -> Batch {
    Batch { size: values.len(), ..Batch::default() }.with("at", Tensor::vector(values.to_vec()))
}

/// Looks two indices up in a table of three.
fn look_up(op: Op) -> CheckedGraph {
    let net = Net::new(indices(&[0, 0]).types());
    let table = net.parameter("table", &[10.0, 20.0, 30.0]);
    net.finish(&[("y", net.op(op, &[table, net.input("at")]))])
}

#[test]
fn an_index_out_of_range_is_an_error() {
    for model in [Op::Gather { axis: 0 }, Op::Take { axis: 0 }].map(look_up) {
        let mut harness = Harness::plain(&model);
        let plan = harness.plan(&model, LossSource::None);
        for index in [3, -1, 1 << 32, i64::MIN] {
            // An asynchronous device tells only when it is waited for.
            let forward = harness.device.forward(&plan, &indices(&[0, index]), KEY);
            let error = forward.and_then(|()| harness.device.fetch(&plan, "y")).unwrap_err();
            assert!(error.message.contains(&index.to_string()), "{error}");
        }
        assert_eq!(
            harness.output(&plan, &indices(&[2, 0]), KEY),
            Tensor::vector(vec![30f32, 10.0])
        );
    }
}

#[test]
fn a_batch_that_does_not_match_its_plan_is_an_error() {
    let model = look_up(Op::Take { axis: 0 });
    let mut harness = Harness::plain(&model);
    let plan = harness.plan(&model, LossSource::None);
    let floats = Batch::default().with("at", noise(&[2], 0));
    for batch in [Batch::default(), indices(&[0]), indices(&[0, 0, 0]), floats] {
        let error = harness.device.forward(&plan, &batch, KEY).unwrap_err();
        assert!(error.message.contains("`at`"), "{error}");
    }
}

#[test]
fn a_plan_over_its_memory_limit_is_an_error() {
    let net = Net::new(Vec::new());
    let wide = net.op(Op::Broadcast { shape: vec![1 << 14; 2] }, &[net.parameter("w", &[1.0])]);
    let model = net.finish(&[("y", net.op(Op::Softmax { axis: 1 }, &[wide]))]);
    let harness = Harness::plain(&model);
    let within = |max_bytes| {
        let (layout, fetch, loss) = (&*harness.layout, &["y".to_owned()], LossSource::None);
        Plan::new(&PlanRequest {
            transforms: &[],
            layout,
            model: &model,
            loss,
            backward: false,
            frozen: &[],
            fetch,
            max_bytes,
            options: &harness.options,
        })
    };
    assert!(within(1 << 29).is_err());
    assert!(within(1 << 33).unwrap().arena_bytes() >= 1 << 30);
}

#[test]
fn a_sandbox_loss_that_does_not_fit_its_objective_is_an_error() {
    let model = look_up(Op::Take { axis: 0 });
    let mut harness = Harness::new(&model, &one_term(Form::Sandbox), SGD, 1);
    let plan = harness.plan(&model, LossSource::Sandbox);
    let mut grads = vec![0.0; harness.layout.grad_len()];
    let mut accepts = |value: LossValue| {
        harness.device.forward(&plan, &indices(&[0, 1]), KEY).unwrap();
        harness.device.backward(&plan, Some(&value), &mut grads).is_ok()
    };
    let uncounted = || LossValue::default().total("loss", 1.0);
    let totals = || uncounted().total("count", 2.0);
    assert!(!accepts(uncounted()));
    assert!(!accepts(totals().gradient("loss", "y", noise(&[3], 0))));
    assert!(!accepts(totals().gradient("loss", "y", Tensor::vector(vec![1i64, 2]))));
    assert!(!accepts(totals().gradient("loss", "z", noise(&[2], 0))));
    assert!(!accepts(totals().gradient("lost", "y", noise(&[2], 0))));
    assert!(accepts(totals().gradient("loss", "y", noise(&[2], 0))));
}
