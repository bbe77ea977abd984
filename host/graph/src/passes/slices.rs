//! Takes a small slice sooner, so that rows which nothing reads are not computed. A classifier that
//! reads one token of its last block needs the feed-forward layers for that token alone.

use std::collections::HashMap;

use trainer_core::op::{Binary, Op as CoreOp};

use crate::ir::{Id, Ir, Op};

#[derive(Clone, Copy, PartialEq)]
struct Slice {
    axis: usize,
    start: usize,
    count: usize,
    step: isize,
}

pub(super) fn run(ir: &mut Ir) {
    let (wanted, mut sliced) = (wanted_slices(ir), HashMap::<Id, (Slice, Id)>::new());
    ir.rewrite(|ir, id| {
        if let Some((x, slice)) = as_slice(ir, id) {
            return sliced.get(&x).filter(|(own, _)| *own == slice).map(|&(_, part)| part);
        }
        let slice = wanted.get(&id).copied()??;
        let inputs = of_inputs(ir, id, slice)?.into_iter().zip(ir[id].inputs.clone());
        let inputs = inputs.map(|(slice, x)| match (slice, sliced.get(&x)) {
            (Some(slice), Some(&(own, part))) if own == slice => Some(part),
            (Some(slice), _) => take(ir, x, slice),
            (None, _) => Some(x),
        });
        let inputs = inputs.collect::<Option<Vec<_>>>()?;
        sliced.insert(id, (slice, on_slices(ir, id, slice, &inputs)?));
        None
    });
    if !sliced.is_empty() {
        ir.sweep();
    }
}

/// A larger one would save less than the copies that it costs.
fn as_slice(ir: &Ir, id: Id) -> Option<(Id, Slice)> {
    let (&CoreOp::Slice { axis, start, count, step }, &[x]) = ir.core(id)? else { return None };
    (1..=ir[x].shape[axis] / 2).contains(&count).then_some((x, Slice { axis, start, count, step }))
}

fn take(ir: &mut Ir, x: Id, Slice { axis, start, count, step }: Slice) -> Option<Id> {
    ir.slice(x, axis, start, count, step)
}

/// For each node, the slice that all its readers want, if they agree on one.
fn wanted_slices(ir: &Ir) -> HashMap<Id, Option<Slice>> {
    let mut wanted =
        HashMap::<_, Option<Slice>>::from_iter(ir.roots.iter().map(|&root| (root, None)));
    for id in ir.ids().rev() {
        let slices = match as_slice(ir, id) {
            Some((_, slice)) => Some(vec![Some(slice)]),
            None => wanted.get(&id).and_then(|&slice| of_inputs(ir, id, slice?)),
        };
        for (nth, &input) in ir[id].inputs.iter().enumerate() {
            let slice = slices.as_ref().and_then(|all| all[nth]);
            wanted.entry(input).or_insert(slice).take_if(|other| Some(*other) != slice);
        }
    }
    wanted
}

/// What a slice of a node needs of each input: a slice, or else all. `None` if it mixes its rows.
fn of_inputs(ir: &Ir, id: Id, slice: Slice) -> Option<Vec<Option<Slice>>> {
    let (node, Slice { axis, .. }) = (&ir[id], slice);
    let of_first = |axis| {
        let rest = node.inputs[1..].iter().map(|_| None);
        Some([Some(Slice { axis, ..slice })].into_iter().chain(rest).collect())
    };
    match &node.op {
        Op::Core(
            CoreOp::Unary { .. }
            | CoreOp::Binary { .. }
            | CoreOp::Compare { .. }
            | CoreOp::Select
            | CoreOp::Gelu { .. }
            | CoreOp::Dropout { .. },
        ) => {
            let broadcast = |&input: &Id| {
                let own = (axis + ir[input].shape.len()).checked_sub(node.shape.len())?;
                (ir[input].shape[own] > 1).then_some(Slice { axis: own, ..slice })
            };
            Some(node.inputs.iter().map(broadcast).collect())
        }
        Op::Core(CoreOp::Linear) | Op::LayerNorm { .. } if axis + 1 < node.shape.len() => {
            of_first(axis)
        }
        Op::Core(CoreOp::Permute { axes }) => of_first(axes[axis]),
        _ => None,
    }
}

/// The slice of a node, from what it needs of its inputs.
fn on_slices(ir: &mut Ir, id: Id, slice: Slice, inputs: &[Id]) -> Option<Id> {
    let (op, mut shape) = (ir[id].op.clone(), ir[id].shape.clone());
    if let Op::Core(dropout @ CoreOp::Dropout { .. }) = op {
        // All are drawn, so that each element keeps its own number.
        let one = ir.number(1.0);
        let ones = ir.broadcast(one, &shape);
        let gains = ir.apply(dropout, &[ones])?;
        let gains = take(ir, gains, slice)?;
        return ir.combine(Binary::Mul, inputs[0], gains);
    }
    shape[slice.axis] = slice.count;
    Some(ir.push(op, inputs, ir[id].element, &shape))
}
