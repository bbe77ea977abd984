//! Finds a linear layer whose logits serve only a cross-entropy, however they are turned on the way.

use std::collections::HashMap;

use trainer_core::op::{Binary, Op as CoreOp, Reduce};

use crate::ElementType;
use crate::ir::{Id, Ir, Op};

/// With fewer, logits are small beside the layer's input.
const FEWEST_CLASSES: usize = 512;
/// The most views between the layer and the loss.
const MOST_VIEWS: usize = 8;

pub(super) fn run(ir: &mut Ir) {
    let mut readers = HashMap::<Id, Vec<Id>>::new();
    for id in ir.ids() {
        ir[id].inputs.iter().for_each(|&input| readers.entry(input).or_default().push(id));
    }
    let readers = |ir: &Ir, id| readers.get(&id).filter(|all| all.len() == ir.uses(id)).cloned();
    if ir.ids().filter_map(|id| fuse(ir, id, &readers)).count() > 0 {
        ir.sweep();
    }
}

/// `readers` gives nothing for a node that is a root.
fn fuse(ir: &mut Ir, id: Id, readers: &dyn Fn(&Ir, Id) -> Option<Vec<Id>>) -> Option<()> {
    let (&CoreOp::LogSoftmax { axis }, &[logits]) = ir.core(id)? else { return None };
    let (classes, mut places) = (ir[id].shape[axis], ir[id].shape.clone());
    places[axis] = 1;
    let rows = places.iter().product();
    let (mut picks, mut sums) = (Vec::new(), Vec::new());
    for reader in readers(ir, id)? {
        match ir.core(reader)? {
            (&CoreOp::Gather { axis: along }, &[_, targets])
                if along == axis && ir[targets].shape == places =>
            {
                picks.push((reader, targets));
            }
            (CoreOp::Reduce { function: function @ (Reduce::Sum | Reduce::Mean), axes, .. }, _)
                if *axes == [axis] =>
            {
                sums.push((reader, if *function == Reduce::Sum { 1 } else { classes }));
            }
            _ => return None,
        }
    }
    let winners = Vec::from_iter(readers(ir, logits)?.into_iter().filter(|&it| it != id));
    let is_argmax = |&it: &Id| ir[it].op == Op::Core(CoreOp::Argmax { axis });
    let [(pick, targets)] = picks[..] else { return None };
    if classes < FEWEST_CLASSES
        || rows == 0
        || !winners.iter().all(is_argmax)
        || depends(ir, targets, logits)
    {
        return None;
    }

    let (x, linear) = rows_of(ir, logits, axis, MOST_VIEWS)?;
    ir.origin = ir[linear].origin;
    let mut inputs = ir[linear].inputs.clone();
    inputs[0] = ir.reshape(x, &[rows, ir[inputs[1]].shape[1]])?;
    inputs.insert(2, ir.reshape(targets, &[rows])?);
    let pairs = ir.fused(Op::LinearCrossEntropy, &inputs, &[rows, 2]);
    let mut replacements = vec![(pick, ir.slice(pairs, 1, 0, 1, 1)?)];
    for (sum, count) in sums {
        let (total, count) = (ir.slice(pairs, 1, 1, 1, 1)?, ir.number(count as f32));
        replacements.push((sum, ir.combine(Binary::Div, total, count)?));
    }
    for winner in winners {
        replacements
            .push((winner, ir.push(Op::LinearArgmax, &inputs, ElementType::Int64, &[rows])));
    }
    let reshaped = replacements
        .into_iter()
        .map(|(old, new)| Some((old, ir.reshape(new, &ir[old].shape.clone())?)));
    reshaped.collect::<Option<Vec<_>>>()?.into_iter().for_each(|(old, new)| ir.replace(old, new));
    Some(())
}

/// Targets may be the model's own predictions.
fn depends(ir: &Ir, id: Id, on: Id) -> bool {
    let mut depends = vec![false; id.0.max(on.0) + 1];
    depends[on.0] = true;
    for at in on.0 + 1..=id.0 {
        depends[at] = ir[Id(at)].inputs.iter().any(|input| depends[input.0]);
    }
    depends[id.0]
}

/// The linear layer that gives these logits, and its input as if it had passed through the same
/// views, with its features where the classes are.
fn rows_of(ir: &mut Ir, logits: Id, axis: usize, most_views: usize) -> Option<(Id, Id)> {
    let (x, linear) = features_of(ir, logits, axis, most_views)?;
    let others = (0..ir[x].shape.len()).filter(|&it| it != axis);
    Some((ir.permute(x, &Vec::from_iter(others.chain([axis])))?, linear))
}

fn features_of(ir: &mut Ir, logits: Id, axis: usize, most_views: usize) -> Option<(Id, Id)> {
    let (op, x) = ir.core(logits).and_then(|(op, inputs)| Some((op.clone(), *inputs.first()?)))?;
    let mut shape = ir[logits].shape.clone();
    if op == CoreOp::Linear {
        return (axis + 1 == shape.len()).then_some((x, logits));
    }
    let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    let inner_axis = match &op {
        CoreOp::Permute { axes } => axes[axis],
        CoreOp::Slice { axis: cut, .. } if *cut != axis => axis,
        CoreOp::Reshape { .. } => (0..ir[x].shape.len()).find(|&at| {
            (ir[x].shape[at], before(&ir[x].shape, at)) == (shape[axis], before(&shape, axis))
        })?,
        _ => return None,
    };
    let most_views = most_views.checked_sub(1).filter(|_| ir.uses(x) == 1)?;
    let (features, linear) = features_of(ir, x, inner_axis, most_views)?;
    ir.origin = ir[linear].origin;
    shape[axis] = ir[features].shape[inner_axis];
    let features = match op {
        CoreOp::Permute { axes } => ir.permute(features, &axes),
        CoreOp::Reshape { .. } => ir.reshape(features, &shape),
        slice => ir.apply(slice, &[features]),
    };
    Some((features?, linear))
}
