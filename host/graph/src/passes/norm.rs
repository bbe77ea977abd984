//! Finds layer, RMS, group and instance norm that are spelt out in arithmetic.

use std::collections::HashSet;

use trainer_core::op::{Binary, Op as CoreOp, Reduce, Unary};

use super::simplify::as_reduction;
use crate::ir::{Id, Ir, Op};

pub(super) fn rule(ir: &mut Ir, id: Id) -> Option<Id> {
    match ir.core(id)?.0 {
        CoreOp::Binary { .. } => normalized(ir, id).or_else(|| affine(ir, id)),
        CoreOp::Reduce { .. } => variance(ir, id),
        CoreOp::Reshape { .. } => grouped(ir, id),
        _ => None,
    }
}

/// A mean comes for nothing beside a variance, as running statistics take them.
pub(super) fn share_moments(ir: &mut Ir) {
    let variances = ir.ids().filter_map(|id| as_reduction(ir, id, Reduce::Variance));
    let variances: HashSet<_> = variances.map(|(x, axes)| (x, axes.to_vec())).collect();
    ir.rewrite(|ir, id| {
        let (x, axes) = as_reduction(ir, id, Reduce::Mean).map(|(x, axes)| (x, axes.to_vec()))?;
        let (is_shared, shape) = (variances.contains(&(x, axes.clone())), ir[id].shape.clone());
        is_shared.then(|| ir.fused(Op::MeanWithVariance { axes }, &[x], &shape))
    });
}

/// The `x` of `x - mean(x)`.
fn as_centred(ir: &Ir, id: Id, axes: &[usize]) -> Option<Id> {
    let [x, mean] = ir.as_binary(id, Binary::Sub)?;
    (as_reduction(ir, mean, Reduce::Mean)? == (x, axes)).then_some(x)
}

/// The `x` of `mean(x * x)`, with its dimensions.
fn as_mean_square(ir: &Ir, id: Id) -> Option<(Id, &[usize])> {
    let (squares, axes) = as_reduction(ir, id, Reduce::Mean)?;
    ir.as_binary(squares, Binary::Mul).filter(|[a, b]| a == b).map(|[x, _]| (x, axes))
}

fn variance(ir: &mut Ir, id: Id) -> Option<Id> {
    let (centred, axes) = as_mean_square(ir, id)?;
    let (x, axes) = (as_centred(ir, centred, axes)?, axes.to_vec());
    ir.apply(CoreOp::Reduce { function: Reduce::Variance, axes, keep_axes: true }, &[x])
}

fn as_power(ir: &Ir, id: Id, exponent: f32) -> Option<Id> {
    ir.as_binary(id, Binary::Pow).filter(|it| ir.as_number(it[1]) == Some(exponent)).map(|it| it[0])
}

/// The `a` and `b` of `a / sqrt(b)`.
fn as_over_root(ir: &Ir, id: Id) -> Option<[Id; 2]> {
    let root = |id| ir.as_unary(id, Unary::Sqrt).or_else(|| as_power(ir, id, 0.5));
    let inverse_root = |id| match ir.as_binary(id, Binary::Div) {
        Some([one, divisor]) if ir.as_number(one) == Some(1.0) => root(divisor),
        _ => as_power(ir, id, -0.5),
    };
    match ir.as_binary(id, Binary::Div) {
        Some([a, divisor]) => Some([a, root(divisor)?]),
        None => ir.either_way(id, Binary::Mul).find_map(|[a, by]| Some([a, inverse_root(by)?])),
    }
}

fn normalized(ir: &mut Ir, id: Id) -> Option<Id> {
    let ([scaled, widened], shape) = (as_over_root(ir, id)?, ir[id].shape.clone());
    let (spread, epsilon) = ir.either_way(widened, Binary::Add).find_map(|[spread, epsilon]| {
        Some((spread, ir.as_number(epsilon).filter(|&it| it > 0.0)?))
    })?;
    let last = [shape.len().checked_sub(1)?];
    let (x, op) = match (as_reduction(ir, spread, Reduce::Variance), as_mean_square(ir, spread)) {
        (Some((x, axes)), _) if as_centred(ir, scaled, axes)? == x => match axes == last {
            true => (x, Op::LayerNorm { epsilon, centred: true }),
            false => (x, Op::Standardize { axes: axes.into(), epsilon }),
        },
        (_, Some((x, axes))) if x == scaled && axes == last => {
            (x, Op::LayerNorm { epsilon, centred: false })
        }
        _ => return None,
    };
    (ir[x].shape == shape).then(|| ir.fused(op, &[x], &shape))
}

/// A layer norm takes in the weight that follows it, and then the bias.
fn affine(ir: &mut Ir, id: Id) -> Option<Id> {
    let (shape, width) = (ir[id].shape.clone(), *ir[id].shape.last()?);
    let weights = ir.either_way(id, Binary::Mul).map(|pair| (pair, 1));
    let mut pairs = weights.chain(ir.either_way(id, Binary::Add).map(|pair| (pair, 2)));
    let ([norm, row], _) = pairs.find(|&([norm, row], inputs)| {
        matches!(ir[norm].op, Op::LayerNorm { .. })
            && (ir.uses(norm), ir[norm].inputs.len(), &ir[norm].shape) == (1, inputs, &shape)
            && ir.is_row(row, width, shape.len())
    })?;
    let inputs = [ir[norm].inputs.clone(), vec![ir.reshape(row, &[width])?]].concat();
    Some(ir.fused(ir[norm].op.clone(), &inputs, &shape))
}

/// Group norm merges each group's channels with its pixels, which would take images out of their
/// channels-last order and back. Splitting the channels alone moves nothing.
fn grouped(ir: &mut Ir, id: Id) -> Option<Id> {
    let norm = ir[id].inputs[0];
    let (&Op::LayerNorm { epsilon, centred: true }, &[rows]) = (&ir[norm].op, &ir[norm].inputs[..])
    else {
        return None;
    };
    let (x, shape) = (ir.before_reshape(rows), ir[id].shape.clone());
    let (&[samples, groups, _], &[batch, channels, ref pixels @ ..]) =
        (&ir[rows].shape[..], &shape[..])
    else {
        return None;
    };
    if ir[x].shape != shape || samples != batch || channels.checked_rem(groups)? != 0 {
        return None;
    }
    let split = [&[batch, groups, channels / groups], pixels].concat();
    let (x, axes) = (ir.reshape(x, &split)?, (2..split.len()).collect());
    let y = ir.fused(Op::Standardize { axes, epsilon }, &[x], &split);
    ir.reshape(y, &shape)
}
