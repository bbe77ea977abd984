//! Updates follow PyTorch's, and a step commits whole or not at all.

use serde::Deserialize;
use trainer_core::graph::{CheckedGraph, Rule};
use trainer_core::op::{Binary, Op, Unary};
use trainer_core::{Batch, Form, Tensor};
use trainer_graph::{Adafactor, Method, OptimizerSpec};

use crate::check::{assert_close, assert_same_bits};
use crate::support::{ADAMW, GraphSpec, Harness, Net, SGD, one_term, read};

/// A run of PyTorch on `y / samples`, with a total and a gradient norm for each step.
#[derive(Deserialize)]
struct Training {
    name: String,
    graph: GraphSpec,
    spec: OptimizerSpec,
    samples: f32,
    rates: Vec<f64>,
    totals: Vec<f32>,
    norms: Vec<f32>,
    state: Vec<f32>,
}

#[test]
fn twenty_steps_follow_pytorch() {
    for training in read::<Training>("optimizers") {
        eprintln!("{}", training.name);
        let (model, batch) = training.graph.model();
        let mut harness = Harness::new(&model, &one_term(Form::Graph), training.spec, 1);
        let plan = harness.summing_plan(&model, training.samples);
        let steps = training.rates.iter().map(|&rate| harness.step(&[(&plan, &batch)], rate));
        let (norms, totals): (Vec<_>, Vec<_>) =
            steps.map(|(result, totals)| (result.gradient_norm as f32, totals[0])).unzip();
        assert_close(&totals, &training.totals);
        assert_close(&norms, &training.norms);
        assert_close(&harness.state(), &training.state);
    }
}

fn batch(x: f32, offset: f32) -> Batch {
    let batch = Batch { size: 1, ..Batch::default() };
    batch.with("x", Tensor::vector(vec![x])).with("offset", Tensor::vector(vec![offset]))
}

/// `sqrt(w * x) + offset`: an `x` of 0 spoils the gradient alone, an offset the total alone.
fn fragile_model() -> CheckedGraph {
    let net = Net::new(batch(1.0, 0.0).types());
    net.buffer("steps", &[0.0], Rule::Count);
    let product = net.binary(Binary::Mul, net.parameter("w", &[1.0, 2.0]), net.input("x"));
    let root = net.op(Op::Unary { function: Unary::Sqrt }, &[product]);
    net.finish(&[("y", net.binary(Binary::Add, root, net.input("offset")))])
}

#[test]
fn a_step_that_is_not_finite_changes_nothing() {
    let model = fragile_model();
    let method = Method::Sgd { momentum: 0.9, dampening: 0.5, nesterov: false };
    let adafactor = OptimizerSpec { method: Method::Adafactor(Adafactor::default()), ..ADAMW };
    for spec in [ADAMW, adafactor, OptimizerSpec { method, clip_value: Some(1.0), ..SGD }] {
        let [mut troubled, mut calm] =
            [(); 2].map(|()| Harness::new(&model, &one_term(Form::Graph), spec.clone(), 1));
        let plan = calm.summing_plan(&model, 1.0);
        // Moments and step counts are hidden, but would show in the steps that follow.
        for good in [batch(1.0, 0.0), batch(3.0, 0.0), batch(0.5, 0.0)] {
            for bad in [batch(0.0, 0.0), batch(1.0, f32::INFINITY), batch(f32::NAN, 0.0)] {
                assert!(!troubled.step(&[(&plan, &good), (&plan, &bad)], 0.1).0.applied);
                assert_same_bits(&troubled.state(), &calm.state());
            }
            for harness in [&mut troubled, &mut calm] {
                assert!(harness.step(&[(&plan, &good)], 0.1).0.applied);
            }
        }
        assert_same_bits(&troubled.state(), &calm.state());
        assert_eq!(troubled.variable("steps"), [3.0]);
    }
}
