//! Brings each operation to one spelling, and drops those that do nothing.

use trainer_core::op::{Binary, Op as CoreOp, Reduce};

use crate::ir::{AttentionOp, Id, Ir, Op};

pub(super) fn rule(ir: &mut Ir, id: Id) -> Option<Id> {
    let (op, inputs) = ir.core(id).map(|(op, inputs)| (op.clone(), inputs.to_vec()))?;
    let (&x, shape) = (inputs.first()?, ir[id].shape.clone());
    match op {
        CoreOp::Reshape { .. } => batched_transpose(ir, id).or_else(|| ir.reshape(x, &shape)),
        CoreOp::Permute { axes } => ir.permute(x, &axes),
        CoreOp::Broadcast { .. } => Some(ir.broadcast(x, &shape)),
        CoreOp::Slice { axis, start, count, step } => ir.slice(x, axis, start, count, step),
        CoreOp::Cast { to } if ir[x].element == to.into() => Some(x),
        CoreOp::Concat { .. } if inputs.len() == 1 => Some(x),
        CoreOp::Dropout { probability: 0.0 } => Some(x),
        CoreOp::Binary { function } => arithmetic(ir, id, function),
        CoreOp::Reduce { function, mut axes, .. } => {
            axes.sort_unstable();
            let kept = ir.apply(CoreOp::Reduce { function, axes, keep_axes: true }, &[x])?;
            ir.reshape(kept, &shape)
        }
        CoreOp::Gather { axis } => weighted_pick(ir, axis, x, inputs[1]),
        CoreOp::Matmul => linear(ir, x, inputs[1], &shape),
        CoreOp::Conv2d { .. } if ir.as_number(*inputs.get(2)?)? == 0.0 => {
            ir.apply(op, &inputs[..2])
        }
        CoreOp::LayerNorm { epsilon } => {
            Some(ir.fused(Op::LayerNorm { epsilon, centred: true }, &inputs, &shape))
        }
        CoreOp::Attention { causal } => {
            let scale = (*shape.last()? as f64).sqrt().recip() as f32;
            let (dropout, mask_replaces, allows_empty_rows) = Default::default();
            let op = AttentionOp { scale, causal, dropout, mask_replaces, allows_empty_rows };
            Some(ir.fused(Op::Attention(op), &inputs, &shape))
        }
        _ => None,
    }
}

fn arithmetic(ir: &mut Ir, id: Id, function: Binary) -> Option<Id> {
    let ([a, b], shape) = (ir.as_binary(id, function)?, ir[id].shape.clone());
    let simpler = match (function, ir.as_number(a), ir.as_number(b)) {
        (Binary::Add | Binary::Sub, _, Some(0.0)) => a,
        (Binary::Mul | Binary::Div | Binary::Pow, _, Some(1.0)) => a,
        (Binary::Add, Some(0.0), _) | (Binary::Mul, Some(1.0), _) => b,
        (Binary::Pow, _, Some(2.0)) => ir.combine(Binary::Mul, a, a)?,
        (Binary::Pow, _, Some(3.0)) => {
            let square = ir.combine(Binary::Mul, a, a)?;
            ir.combine(Binary::Mul, square, a)?
        }
        (Binary::Add, ..) => ir.either_way(id, function).find_map(|pair| biased(ir, pair))?,
        (Binary::Mul, ..) => ir.either_way(id, function).find_map(|pair| dropout(ir, pair))?,
        _ => return None,
    };
    Some(ir.broadcast(simpler, &shape))
}

/// One right factor for the whole batch is a linear layer's weight.
fn linear(ir: &mut Ir, x: Id, right: Id, shape: &[usize]) -> Option<Id> {
    let matrix = ir[right].shape.last_chunk::<2>().copied()?;
    let weight = ir.reshape(right, &matrix)?;
    let weight = ir.transpose(weight)?;
    let y = ir.apply(CoreOp::Linear, &[x, weight])?;
    ir.reshape(y, shape)
}

fn biased(ir: &mut Ir, [product, bias]: [Id; 2]) -> Option<Id> {
    let (CoreOp::Linear, &[x, weight]) = ir.core(product)? else { return None };
    let outputs = ir[weight].shape[0];
    if ir.uses(product) != 1 || !ir.is_row(bias, outputs, ir[product].shape.len()) {
        return None;
    }
    let bias = ir.reshape(bias, &[outputs])?;
    ir.apply(CoreOp::Linear, &[x, weight, bias])
}

/// A product with the dropout of ones.
fn dropout(ir: &mut Ir, [x, gains]: [Id; 2]) -> Option<Id> {
    let (op @ CoreOp::Dropout { .. }, &[ones]) = ir.core(gains)? else { return None };
    let is_alone = ir.uses(gains) == 1 && ir[x].shape == ir[gains].shape;
    let op = (is_alone && ir.as_number(ones)? == 1.0).then(|| op.clone())?;
    ir.origin = ir[gains].origin;
    ir.apply(op, &[x])
}

/// Exporters transpose matrices by merging the leading dimensions first, which would take a copy.
fn batched_transpose(ir: &mut Ir, id: Id) -> Option<Id> {
    let (CoreOp::Permute { axes }, &[merged]) = ir.core(ir[id].inputs[0])? else { return None };
    let shape = ir[id].shape.clone();
    let (leading, &[columns, rows]) = shape.split_last_chunk()?;
    if *axes != [0, 2, 1] || ir[merged].shape[1..] != [rows, columns] {
        return None;
    }
    let x = ir.reshape(merged, &[leading, &[rows, columns]].concat())?;
    ir.transpose(x)
}

/// Picking from a product with a weight for each class needs only the weights that are picked.
fn weighted_pick(ir: &mut Ir, axis: usize, product: Id, indices: Id) -> Option<Id> {
    let (shape, classes) = (&ir[product].shape, ir[product].shape[axis]);
    let is_weights = |id: Id| {
        let own = &ir[id].shape;
        let place = (axis + own.len()).checked_sub(shape.len());
        place.is_some_and(|at| own[at] == classes) && own.iter().product::<usize>() == classes
    };
    let mut pairs = ir.either_way(product, Binary::Mul);
    let [x, weights] = pairs.find(|&[x, weights]| ir[x].shape == *shape && is_weights(weights))?;
    if ir.uses(product) != 1 {
        return None;
    }
    let weights = ir.reshape(weights, &[classes])?;
    let picked = ir.apply(CoreOp::Gather { axis }, &[x, indices])?;
    let weights = ir.apply(CoreOp::Take { axis: 0 }, &[weights, indices])?;
    ir.combine(Binary::Mul, picked, weights)
}

/// The input and the dimensions of a reduction.
pub(super) fn as_reduction(ir: &Ir, id: Id, wanted: Reduce) -> Option<(Id, &[usize])> {
    let (CoreOp::Reduce { function, axes, keep_axes: true }, &[x]) = ir.core(id)? else {
        return None;
    };
    (*function == wanted).then_some((x, axes))
}
