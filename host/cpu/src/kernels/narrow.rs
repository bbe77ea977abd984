//! Runs a float32 kernel on copies of its bfloat16 operands: widened, or in [`pairs`].

use std::array;

use bytemuck::{cast_slice, cast_slice_mut};
use trainer_core::{Key, Result};
use trainer_graph::{Buffer, Instruction};

use super::{Operands, Workspace, compute, is_narrow, pairs};
use crate::aligned::{Aligned, LINE};
use crate::bf16;
use crate::dispatcher::Dispatcher;
use crate::memory::{MOST_OUTPUTS, typed, typed_mut};

pub(super) fn run(
    dispatcher: &Dispatcher,
    (workspace, room): (&mut Workspace, &mut Aligned),
    instruction: &Instruction,
    (inputs, mut outputs): Operands,
    key: Key,
) -> Result<()> {
    let has_factors = dispatcher.takes_pairs && instruction.inputs.iter().take(2).all(is_narrow);
    let halved = pairs::halved(&instruction.kernel).filter(|_| has_factors);
    let floats = |buffer: &Buffer| buffer.count.next_multiple_of(LINE);
    let mut room =
        room.at_least(instruction.buffers().filter(|it| is_narrow(it)).map(floats).sum())?;
    let mut take = |buffer: Option<&Buffer>| {
        let buffer = buffer.filter(|it| is_narrow(it))?;
        Some(&mut room.split_off_mut(..floats(buffer))?[..buffer.count])
    };
    let inputs = array::from_fn(|nth| {
        let lines = halved.as_ref().and_then(|(_, factors)| factors.get(nth).copied());
        match (take(instruction.inputs.get(nth)), lines) {
            (Some(wide), None) => {
                bf16::convert_all(dispatcher, typed(inputs[nth]), wide, bf16::widen);
                cast_slice(wide)
            }
            (Some(room), Some(lines)) if !pairs::is_paired(lines) => {
                let paired = cast_slice_mut(&mut room[..pairs::count(lines)]);
                pairs::pair(dispatcher, lines, typed(inputs[nth]), paired);
                cast_slice(paired)
            }
            _ => inputs[nth],
        }
    });
    let mut wide: [_; MOST_OUTPUTS] = array::from_fn(|nth| take(instruction.outputs.get(nth)));
    if let Some(first) = wide[0].as_mut().filter(|_| instruction.kernel.updates_output()) {
        bf16::convert_all(dispatcher, typed(outputs[0]), first, bf16::widen);
    }
    let both = wide.iter_mut().zip(&mut outputs);
    let mut written =
        both.map(|(wide, own)| wide.as_deref_mut().map_or(&mut **own, cast_slice_mut));
    let operands = (inputs, array::from_fn(|_| written.next().unwrap_or_default()));

    workspace.multiplier.is_paired = halved.is_some();
    let kernel = halved.as_ref().map_or(&instruction.kernel, |(kernel, _)| kernel);
    let result = compute(dispatcher, workspace, kernel, operands, key);
    workspace.multiplier.is_paired = false;
    for (wide, output) in wide.into_iter().zip(outputs) {
        wide.inspect(|wide| bf16::convert_all(dispatcher, wide, typed_mut(output), bf16::narrow));
    }
    result
}
