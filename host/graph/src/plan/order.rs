//! Picks the tape's entries that are needed, and puts them in the order in which they run.

use std::collections::HashMap;

use super::record::Recording;
use crate::tape::{Phase, Program, Value, Work};

/// The entries' numbers. Sources are not among them.
pub(super) fn needed_in_order(recording: &mut Recording) -> Vec<usize> {
    let mut order = Vec::from_iter(0..recording.program.entries.len());
    postpone_remade(recording, &mut order);
    let program = &recording.program;
    order.sort_by_key(|&at| program.entries[at].phase);
    let mut is_needed = vec![false; program.values.len()];
    recording.results().for_each(|value| is_needed[value.0] = true);
    order.reverse();
    order.retain(|&at| {
        let entry = &program.entries[at];
        let runs = entry.outputs.iter().any(|output| is_needed[output.0]);
        entry.inputs.iter().for_each(|(input, _)| is_needed[input.0] |= runs);
        runs && !matches!(entry.work, Work::Source(_))
    });
    order.reverse();
    order
}

/// For each value, whether it follows from one of these.
fn following(program: &Program, sources: impl Iterator<Item = Value>) -> Vec<bool> {
    let mut follows = vec![false; program.values.len()];
    sources.for_each(|value| follows[value.0] = true);
    for entry in &program.entries {
        if entry.inputs.iter().any(|(input, _)| follows[input.0]) {
            entry.outputs.iter().for_each(|output| follows[output.0] = true);
        }
    }
    follows
}

/// What the backward pass makes anyway is left out of the forward pass, and what reads it moves to
/// the end: unless that is fetched, or the backward pass itself starts from it.
fn postpone_remade(recording: &mut Recording, order: &mut [usize]) {
    let Recording { program, fetches, totals, .. } = recording;
    let remade = HashMap::<_, _>::from_iter(program.remade.iter().copied());
    let is_late = following(program, remade.keys().copied());
    let is_hoisted = |value: &Value| program.maker(*value).phase == Phase::Prologue;
    let mut sooner = fetches.iter().map(|it| it.2).chain(remade.values().copied());
    if remade.is_empty() || sooner.any(|value| is_late[value.0]) || remade.keys().any(is_hoisted) {
        return;
    }
    for entry in &mut program.entries {
        if entry.inputs.iter().any(|(input, _)| is_late[input.0]) {
            entry.phase = Phase::Backward;
            entry
                .inputs
                .iter_mut()
                .for_each(|(input, _)| *input = *remade.get(input).unwrap_or(input));
        }
    }
    order.sort_by_key(|&at| is_late[program.entries[at].outputs[0].0]);
    *totals = totals.filter(|totals| !is_late[totals.0]);
}
