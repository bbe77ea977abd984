//! Terms are summed over micro-batches and divided once, in either form of loss.

use std::ops::Range;

use trainer_core::graph::CheckedGraph;
use trainer_core::op::Binary;
use trainer_core::{Batch, Better, Form, LossValue, Objective, Tensor};
use trainer_graph::LossSource;

use crate::check::assert_close;
use crate::support::{Harness, KEY, Net, SGD};

const X: [f32; 5] = [1.0, 2.0, -1.0, 3.0, 0.5];
const MASK: [f32; 5] = [1.0, 0.0, 1.0, 1.0, 0.0];
const W: f32 = 2.0;
const TOTAL_NAMES: [&str; 6] = ["squares", "rows", "masked", "kept", "plain", "seen"];

/// Two terms share a divisor, and the third has its own.
fn objective(form: Form) -> Objective {
    Objective::new(form)
        .term("squares", 0.5, "rows")
        .term("masked", 3.0, "kept")
        .term("plain", -2.0, "rows")
        .metric("seen", "rows", Better::WhenHigher)
}

/// `y = w * x`, on some rows.
fn model(rows: Range<usize>) -> (CheckedGraph, Batch) {
    let batch = Batch { size: rows.len(), ..Batch::default() }
        .with("x", Tensor::vector(X[rows.clone()].to_vec()))
        .with("mask", Tensor::vector(MASK[rows].to_vec()));
    let net = Net::new(batch.types());
    let y = net.binary(Binary::Mul, net.parameter("w", &[W]), net.input("x"));
    (net.finish(&[("y", y)]), batch)
}

fn graph_share(harness: &mut Harness, rows: Range<usize>) -> Vec<f32> {
    let (model, batch) = model(rows);
    let net = Net::after(&model);
    let [y, mask, x] = ["y", "mask", "x"].map(|name| net.input(name));
    let [squares, masked] = [y, mask].map(|other| net.sum(net.binary(Binary::Mul, y, other)));
    let rows = net.scalar(batch.size as f32);
    let totals = [squares, rows, masked, net.sum(mask), net.sum(y), net.sum(x)];
    let loss = net.finish(&TOTAL_NAMES.into_iter().zip(totals).collect::<Vec<_>>());
    let plan = harness.training_plan(&model, &loss);

    harness.device.forward(&plan, &batch, KEY).unwrap();
    let mut early = [f32::NAN; 6];
    harness.device.totals(&plan, &mut early).unwrap();
    let grads = harness.backward(&plan, None);
    assert_eq!(early, grads[harness.layout.totals()]);
    grads
}

fn sandbox_share(harness: &mut Harness, rows: Range<usize>) -> Vec<f32> {
    let (model, batch) = model(rows.clone());
    let plan = harness.plan(&model, LossSource::Sandbox);
    let y = harness.output(&plan, &batch, KEY);
    let (y, mask) = (y.values::<f32>().unwrap(), &MASK[rows.clone()]);
    let mut value = LossValue::default()
        .total("seen", X[rows].iter().sum())
        .total("plain", y.iter().sum())
        .total("kept", mask.iter().sum())
        .total("masked", dot(y, mask))
        .total("rows", y.len() as f32)
        .total("squares", dot(y, y))
        .gradient("squares", "y", Tensor::vector(y.iter().map(|y| 2.0 * y).collect()))
        .gradient("plain", "y", Tensor::vector(vec![1f32; y.len()]));
    // A gradient that is left out counts as zero.
    if mask.contains(&1.0) {
        value = value.gradient("masked", "y", Tensor::vector(mask.to_vec()));
    }
    harness.backward(&plan, Some(&value))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// One step at learning rate 1 on the rows between the cuts. Gives the gradient and the totals.
fn step(form: Form, cuts: &[usize]) -> (f32, Vec<f32>) {
    let mut harness = Harness::new(&model(0..5).0, &objective(form), SGD, 1);
    assert_eq!(harness.layout.total_names(), TOTAL_NAMES);
    let mut grads = vec![0.0; harness.layout.grad_len()];
    for rows in cuts.windows(2).map(|pair| pair[0]..pair[1]) {
        let share = match form {
            Form::Graph => graph_share(&mut harness, rows),
            Form::Sandbox => sandbox_share(&mut harness, rows),
        };
        harness.device.add(&mut grads, &share).unwrap();
    }
    let (result, totals) = harness.update(&grads, 1.0);
    assert!(result.applied);
    (W - harness.state()[0], totals)
}

#[test]
fn any_split_in_either_form_gives_the_gradient_of_the_whole_batch() {
    let (squares, masked, plain) = (dot(&X, &X), dot(&X, &MASK), X.iter().sum::<f32>());
    let expected = 0.5 * 2.0 * W * squares / 5.0 + 3.0 * masked / 3.0 - 2.0 * plain / 5.0;
    for form in [Form::Graph, Form::Sandbox] {
        for cuts in [&[0, 5][..], &[0, 4, 5], &[0, 1, 2, 5], &[0, 0, 5]] {
            let (gradient, totals) = step(form, cuts);
            assert_close(&[gradient], &[expected]);
            assert_close(&totals, &[W * W * squares, 5.0, W * masked, 3.0, W * plain, plain]);
        }
    }
}

#[test]
fn a_term_that_counts_nothing_adds_nothing() {
    for form in [Form::Graph, Form::Sandbox] {
        let (gradient, _) = step(form, &[1, 2]);
        assert_close(&[gradient], &[0.5 * 2.0 * W * X[1] * X[1] - 2.0 * X[1]]);
    }
}
