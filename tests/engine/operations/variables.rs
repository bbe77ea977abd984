//! Tied, frozen and unreached parameters, and the rules of buffers.

use trainer_core::graph::{Average, CheckedGraph, Follow, Rule, VariableKind};
use trainer_core::op::{Binary, Op, Reduce};
use trainer_core::{Batch, Form, Tensor};
use trainer_graph::{LossSource, OptimizerSpec};

use crate::check::assert_close;
use crate::support::{Harness, KEY, Net, SGD, one_term};

const DECAYING: OptimizerSpec = OptimizerSpec { weight_decay: 1.0, ..SGD };

/// Takes one step at learning rate 0.5 on `sum(y)`.
fn stepped(model: &CheckedGraph, optimizer: OptimizerSpec) -> Harness {
    let mut harness = Harness::new(model, &one_term(Form::Graph), optimizer, 1);
    let plan = harness.summing_plan(model, 1.0);
    assert!(harness.step(&[(&plan, &Batch::default())], 0.5).0.applied);
    harness
}

#[test]
fn a_tied_parameter_is_stored_once_and_takes_both_gradients() {
    let net = Net::new(Vec::new());
    let [first, second] = [(); 2].map(|()| net.parameter("w", &[1.0, -3.0]));
    let y = net.binary(Binary::Add, net.binary(Binary::Mul, first, net.scalar(3.0)), second);
    assert_eq!(stepped(&net.finish(&[("y", y)]), SGD).state(), [-1.0, -5.0]);
}

#[test]
fn a_frozen_variable_passes_gradients_on_and_never_decays() {
    let net = Net::new(Vec::new());
    let frozen = net.variable("frozen", VariableKind::Frozen, &Tensor::vector(vec![2f32, 4.0]));
    let y = net.binary(Binary::Mul, net.parameter("w", &[1.0, 1.0]), frozen);
    let mut harness = stepped(&net.finish(&[("y", y)]), DECAYING);
    assert_eq!(harness.variable("frozen"), [2.0, 4.0]);
    assert_eq!(harness.variable("w"), [-0.5, -1.5]);
}

#[test]
fn an_unreached_parameter_is_named_and_never_decays() {
    let net = Net::new(Vec::new());
    net.parameter("unused", &[5.0]);
    let stopped = net.op(Op::StopGradient, &[net.parameter("stopped", &[3.0])]);
    let model = net.finish(&[("y", net.binary(Binary::Mul, net.parameter("w", &[1.0]), stopped))]);
    let mut harness = stepped(&model, DECAYING);
    assert_eq!(harness.state(), [5.0, 3.0, -1.0]);
    assert_eq!(harness.summing_plan(&model, 1.0).unreached(), ["unused", "stopped"]);
}

#[test]
fn a_parameter_that_one_micro_batch_reaches_is_updated() {
    let net = Net::new(Vec::new());
    let nodes =
        [net.parameter("a", &[1.0]), net.parameter("b", &[2.0]), net.parameter("c", &[3.0])];
    let [uses_a, uses_b, _] = nodes.map(|y| net.finish(&[("y", y)]));
    let mut harness = Harness::new(&uses_a, &one_term(Form::Graph), DECAYING, 1);
    let [a, b] = [&uses_a, &uses_b].map(|model| harness.summing_plan(model, 1.0));
    harness.step(&[(&a, &Batch::default()), (&b, &Batch::default())], 0.5);
    assert_eq!(harness.state(), [0.25, 0.75, 3.0]);
}

#[test]
fn an_ema_buffer_sees_the_updated_parameter_and_a_counter_counts() {
    let net = Net::new(Vec::new());
    let w = net.parameter("w", &[4.0]);
    net.buffer("shadow", &[1.5], Rule::Follow(Follow { variable: "w".into(), momentum: 0.25 }));
    net.buffer("steps", &[0.0], Rule::Count);
    assert_eq!(stepped(&net.finish(&[("y", w)]), SGD).state(), [3.5, 2.0, 1.0]);
}

/// A model that keeps a running mean of `x`, which its loss does not read.
fn averaging(x: &[f32]) -> (CheckedGraph, Batch) {
    let batch = Batch { size: x.len(), ..Batch::default() }.with("x", Tensor::vector(x.to_vec()));
    let net = Net::new(batch.types());
    let mean = Op::Reduce { function: Reduce::Mean, axes: vec![0], keep_axes: true };
    let value = net.op(mean, &[net.input("x")]);
    let average = Average { value, weight: x.len() as f32, momentum: 0.1 };
    net.buffer("mean", &[1.0], Rule::Average(average));
    (net.finish(&[("y", net.parameter("w", &[0.0]))]), batch)
}

#[test]
fn an_average_counts_each_micro_batch_by_its_weight() {
    let ((long_model, long), (short_model, short)) =
        (averaging(&[1.0, 2.0, 3.0]), averaging(&[18.0]));
    let mut harness = Harness::plain(&long_model);
    let plans = [&long_model, &short_model].map(|model| harness.summing_plan(model, 1.0));
    harness.step(&[(&plans[0], &long), (&plans[1], &short)], 0.5);
    assert_close(&harness.variable("mean"), &[1.0 + 0.1 * (6.0 - 1.0)]);
}

#[test]
fn a_non_finite_buffer_statistic_rejects_the_whole_step() {
    let (model, batch) = averaging(&[f32::INFINITY]);
    let mut harness = Harness::plain(&model);
    let plan = harness.summing_plan(&model, 1.0);
    assert!(!harness.step(&[(&plan, &batch)], 0.5).0.applied);
    assert_eq!(harness.state(), [0.0, 1.0]);
}

#[test]
fn nothing_changes_before_the_update() {
    let (model, batch) = averaging(&[9.0]);
    let mut harness = Harness::plain(&model);
    harness.output(&harness.plan(&model, LossSource::None), &batch, KEY);
    harness.grads(&harness.summing_plan(&model, 1.0), &batch);
    assert_eq!(harness.state(), [0.0, 1.0]);
}
