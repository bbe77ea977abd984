//! Dropout and random tensors: functions of the key, with the right statistics.

use trainer_core::graph::{CheckedGraph, VariableKind};
use trainer_core::op::{Binary, Distribution, Op};
use trainer_core::{Batch, Form, Key};
use trainer_graph::{Fusion, LossSource};

use crate::check::{assert_close, assert_same_bits};
use crate::differences::assert_gradient_matches_differences;
use crate::support::{Harness, KEY, Net, SGD, noise, one_term};

const DRAWS: usize = 200_003;
const DROPOUT: Op = Op::Dropout { probability: 0.3 };

/// Dropout, and a product with each distribution.
pub fn kinds() -> impl Iterator<Item = Option<Distribution>> {
    Distribution::ALL.iter().copied().map(Some).chain([None])
}

fn perturb(net: &Net, kind: Option<Distribution>, x: usize, count: usize) -> usize {
    let Some(distribution) = kind else { return net.op(DROPOUT, &[x]) };
    net.binary(Binary::Mul, x, net.op(Op::Random { distribution, shape: vec![count] }, &[]))
}

/// Two rows, each a draw of its own applied to the same ones.
pub fn two_draws(kind: Option<Distribution>) -> CheckedGraph {
    let net = Net::new(Vec::new());
    let ones = net.parameter("ones", &vec![1.0; DRAWS]);
    let rows = [(); 2].map(|()| perturb(&net, kind, ones, DRAWS));
    net.finish(&[("y", net.op(Op::Concat { axis: 0 }, &rows))])
}

fn draw(kind: Option<Distribution>, key: Key, threads: usize) -> Vec<f32> {
    let model = two_draws(kind);
    let mut harness = Harness::new(&model, &one_term(Form::Graph), SGD, threads);
    let plan = harness.plan(&model, LossSource::None);
    harness.output(&plan, &Batch::default(), key).values().unwrap().to_vec()
}

fn mean(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len() as f64;
    values.map(f64::from).sum::<f64>() / count
}

fn covariance(a: &[f32], b: &[f32]) -> f64 {
    let [mean_a, mean_b] = [a, b].map(|values| mean(values.iter().copied()));
    mean(a.iter().zip(b).map(|(a, b)| a * b)) - mean_a * mean_b
}

#[test]
fn draws_have_their_distribution() {
    for kind in kinds() {
        let values = draw(kind, KEY, 1);
        // The mean, the variance, and the share below 0.25.
        let expected = match kind {
            None => [1.0, 0.3 / 0.7, 0.3],
            Some(Distribution::Uniform) => [0.5, 1.0 / 12.0, 0.25],
            Some(Distribution::Normal) => [0.0, 1.0, 0.5987],
        };
        let low = mean(values.iter().map(|&value| f32::from(value < 0.25)));
        let found = [mean(values.iter().copied()), covariance(&values, &values), low];
        let close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01);
        assert!(close, "{kind:?} has {found:?}, not {expected:?}");
    }
}

#[test]
fn dropout_zeroes_or_scales() {
    let kept: Vec<_> = draw(None, KEY, 1).into_iter().filter(|&value| value != 0.0).collect();
    assert_close(&kept, &vec![1.0 / 0.7; kept.len()]);
}

#[test]
fn a_slice_that_is_taken_sooner_keeps_its_own_draws() {
    let net = Net::new(Vec::new());
    let dropped =
        net.op(DROPOUT, &[net.variable("x", VariableKind::Parameter, &noise(&[5, 9, 24], 1))]);
    let model = net
        .finish(&[("y", net.op(Op::Slice { axis: 1, start: 3, count: 2, step: 1 }, &[dropped]))]);
    let [fused, unfused] = [Vec::new(), vec![Fusion::Slice]].map(|disabled| {
        let mut harness = Harness::plain(&model);
        harness.options.disabled = disabled;
        let plan = harness.plan(&model, LossSource::None);
        harness.output(&plan, &Batch::default(), KEY).values::<f32>().unwrap().to_vec()
    });
    assert!(fused.contains(&0.0));
    assert_close(&fused, &unfused);
}

#[test]
fn keys_nodes_and_neighbours_draw_independently() {
    for kind in kinds() {
        let (values, next_key) = (draw(kind, KEY, 1), draw(kind, Key(KEY.0 + 1), 1));
        let first = &values[..DRAWS];
        for other in [&next_key[..DRAWS], &values[DRAWS..], &values[1..=DRAWS]] {
            let correlation = covariance(first, other) / covariance(first, first);
            assert!(correlation.abs() < 0.01, "{kind:?} has a correlation of {correlation}");
        }
    }
}

#[test]
fn a_key_gives_the_same_draws_on_any_number_of_threads() {
    for kind in kinds() {
        for threads in [2, 3] {
            assert_same_bits(&draw(kind, KEY, threads), &draw(kind, KEY, 1));
        }
    }
}

#[test]
fn the_backward_pass_uses_the_draws_of_the_forward_pass() {
    for kind in kinds() {
        let net = Net::new(Vec::new());
        let x = net.variable("x", VariableKind::Parameter, &noise(&[2, 19], 1));
        let model = net.finish(&[("y", perturb(&net, kind, x, 19))]);
        assert_gradient_matches_differences(&model, &Batch::default());
    }
}
