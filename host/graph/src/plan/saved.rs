//! Which values of the forward pass the backward pass computes again, where that reads no more
//! than keeping them would.

use std::collections::BTreeSet;

use trainer_core::op::Unary;

use crate::Function;
use crate::tape::{Phase, Program, Value, Work};

/// The most elementwise functions that are run again for one value.
pub(super) const MOST_LINKS: usize = 12;

#[derive(Clone, Copy, Default)]
pub(super) struct Fate {
    /// The backward pass reads it from memory.
    pub is_kept: bool,
    /// The backward pass's chains compute it again, even if it is kept for a kernel.
    pub is_recomputed: bool,
}

/// For each value.
pub(super) fn decide(program: &Program, order: &[usize]) -> Vec<Fate> {
    let (mut fates, mut wanted) = (vec![Fate::default(); program.values.len()], BTreeSet::new());
    let backward =
        order.iter().map(|&at| &program.entries[at]).filter(|it| it.phase == Phase::Backward);
    for entry in backward {
        for (value, view) in &entry.inputs {
            let is_fusable =
                !matches!(entry.work, Work::Kernel(_)) && view.is_whole(program[*value].count);
            if is_fusable && is_forward_map(program, *value) {
                wanted.insert(*value);
            } else {
                fates[value.0].is_kept = true;
            }
        }
    }
    for value in wanted {
        let (Fate { is_kept, .. }, bytes) = (fates[value.0], program[value].element.bytes());
        let worthwhile = expand(program, &fates, value).filter(|(_, leaves)| {
            let mut new = leaves.iter().filter(|leaf| !fates[leaf.0].is_kept);
            match is_kept {
                // Its mask is cheap, and what it comes from is read anyway after a norm.
                true => is_relu(program, value) && leaves.len() == 1 && new.next().is_none(),
                false => {
                    leaves.len() <= 2
                        && new.map(|it| program[*it].element.bytes()).sum::<usize>() <= bytes
                }
            }
        });
        let Some((inner, leaves)) = worthwhile else {
            fates[value.0].is_kept = true;
            continue;
        };
        inner.into_iter().for_each(|it| fates[it.0].is_recomputed = true);
        leaves.into_iter().for_each(|it| fates[it.0].is_kept = true);
    }
    fates
}

fn is_forward_map(program: &Program, value: Value) -> bool {
    let maker = program.maker(value);
    maker.phase == Phase::Forward && matches!(maker.work, Work::Map(_))
}

fn is_relu(program: &Program, value: Value) -> bool {
    program.maker(value).work == Work::Map(Function::Unary(Unary::Relu))
}

/// The values that would be computed again for this one, and the full-sized ones that they read.
fn expand(
    program: &Program,
    fates: &[Fate],
    value: Value,
) -> Option<(BTreeSet<Value>, BTreeSet<Value>)> {
    let (mut inner, mut leaves, mut pending) =
        (BTreeSet::from([value]), BTreeSet::new(), vec![value]);
    while let Some(next) = pending.pop() {
        for (input, view) in &program.maker(next).inputs {
            let Fate { is_kept, is_recomputed } = fates[input.0];
            if view.is_whole(program[*input].count)
                && is_forward_map(program, *input)
                && (is_recomputed || !is_kept)
            {
                pending.extend(inner.insert(*input).then_some(*input));
            } else if view.distinct() == view.count() {
                leaves.insert(*input);
            }
        }
        if inner.len() > MOST_LINKS {
            return None;
        }
    }
    Some((inner, leaves))
}
