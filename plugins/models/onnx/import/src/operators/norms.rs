//! Normalisation.

use trainer_sdk::graph::op::Reduce;
use trainer_sdk::prelude::*;

use super::Rule::{Many, One};
use super::layout::as_matrix;
use super::{Operator, live};
use crate::call::{Call, Item, along, size};

pub const OPERATORS: &[Operator] = &[
    ("BatchNormalization", "epsilon momentum training_mode", Many(batch)),
    ("LayerNormalization", "axis epsilon stash_type", Many(layer)),
    ("RMSNormalization", "axis epsilon stash_type", One(root_mean_square)),
    ("InstanceNormalization", "epsilon", One(|it| grouped(it, it.input(0)?.size(1)?))),
    ("GroupNormalization", "epsilon num_groups stash_type", One(group)),
];

fn epsilon(call: &Call) -> Result<f32> {
    call.float_or("epsilon", 1e-5)
}

fn batch<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let [x, scale, bias, mean, variance] = call.all()?[..] else { bail!("it takes five inputs") };
    let is_learning = call.node.uses_batch_stats && call.graph.is_training();
    let running = (!is_learning).then_some([mean, variance]);
    let mut outputs = vec![x.batch_norm(scale, bias, running, epsilon(call)?)?];
    if call.wants(1) || call.wants(2) {
        let axes: Vec<_> = (0..x.shape().len() as isize).filter(|&axis| axis != 1).collect();
        let kept = call.float_or("momentum", 0.9)?;
        for (old, new) in [(mean, x.mean(&axes)?), (variance, x.variance(&axes)?)] {
            outputs.push(if is_learning { ((old * kept)? + new * (1.0 - kept))? } else { old });
        }
    }
    live(outputs)
}

/// The axes from the attribute `axis` on.
fn last_axes(call: &Call, x: Value) -> Result<Vec<isize>> {
    Ok((call.axis(x, -1)?..x.shape().len() as isize).collect())
}

fn inverse_root<'g>(call: &Call, square: Value<'g>) -> Result<Value<'g>> {
    1.0 / (square + epsilon(call)?)?.sqrt()?
}

/// With a mean of 0 and a variance of 1 over these axes; then the mean, and the factor that it took.
fn standardised<'g>(call: &Call, x: Value<'g>, axes: &[isize]) -> Result<[Value<'g>; 3]> {
    let mean = x.reduce(Reduce::Mean, axes, true)?;
    let factor = inverse_root(call, x.reduce(Reduce::Variance, axes, true)?)?;
    Ok([((x - mean)? * factor)?, mean, factor])
}

fn layer<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let x = call.input(0)?;
    let [standard, mean, factor] = standardised(call, x, &last_axes(call, x)?)?;
    let scaled = (standard * call.input(1))?;
    live([call.optional(2)?.into_iter().try_fold(scaled, |x, bias| x + bias)?, mean, factor])
}

fn root_mean_square<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let square = (x * x)?.reduce(Reduce::Mean, &last_axes(call, x)?, true)?;
    (x * inverse_root(call, square))? * call.input(1)
}

fn group<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    grouped(call, size(call.int_or("num_groups", 0)?)?)
}

fn grouped<'g>(call: &Call<'g>, groups: usize) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let (shape, channels) = (x.shape(), x.size(1)?);
    let fits = channels.checked_rem(groups) == Some(0);
    ensure!(fits, "{channels} channels are not divisible into {groups} groups");
    let rows = x.reshape(&[shape[0], groups, as_matrix(x, 1)?.size(1)? / groups])?;
    let [standard, ..] = standardised(call, rows, &[2])?;
    let per_channel = |nth| call.input(nth)?.reshape(&along(1, channels, shape.len()));
    (standard.reshape(&shape)? * per_channel(1))? + per_channel(2)
}
