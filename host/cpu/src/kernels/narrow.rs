//! Runs a float32 kernel on copies of its bfloat16 operands: widened, or in [`pairs`].

use std::{array, mem};

use bytemuck::{cast_slice, cast_slice_mut};
use trainer_core::{Key, Result};
use trainer_graph::{Buffer, Instruction, Kernel};

use super::{Inputs, Operands, Workspace, compute, is_narrow, pairs};
use crate::aligned::LINE;
use crate::bf16;
use crate::dispatcher::Dispatcher;
use crate::memory::{MOST_OUTPUTS, typed, typed_mut};

/// The floats that a buffer's copy may take.
fn floats(buffer: &Buffer) -> usize {
    if is_narrow(buffer) { buffer.count.next_multiple_of(LINE) } else { 0 }
}

/// Takes them from the front of `room`.
fn take<'a>(room: &mut &'a mut [f32], buffer: Option<&Buffer>) -> Option<&'a mut [f32]> {
    let buffer = buffer.filter(|it| is_narrow(it))?;
    Some(&mut room.split_off_mut(..floats(buffer))?[..buffer.count])
}

/// Calls `work` with the kernel as it is to run, its inputs, and room for copies of these `outputs`.
pub(super) fn with_inputs(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    (instruction, inputs): (&Instruction, Inputs),
    outputs: &[Buffer],
    work: impl FnOnce(&mut Workspace, &Kernel, Inputs, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let (halved, mut memory) =
        (pairs::halved(dispatcher, instruction), mem::take(&mut workspace.widened));
    let mut room = memory.at_least(instruction.inputs.iter().chain(outputs).map(floats).sum())?;
    let inputs = array::from_fn(|nth| {
        let lines = halved.as_ref().and_then(|(_, factors)| factors.get(nth).copied());
        match (take(&mut room, instruction.inputs.get(nth)), lines) {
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
    workspace.multiplier.is_paired = halved.is_some();
    let kernel = halved.as_ref().map_or(&instruction.kernel, |(kernel, _)| kernel);
    let result = work(workspace, kernel, inputs, room);
    (workspace.multiplier.is_paired, workspace.widened) = (false, memory);
    result
}

pub(super) fn run(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    instruction: &Instruction,
    (inputs, mut outputs): Operands,
    key: Key,
) -> Result<()> {
    with_inputs(
        dispatcher,
        workspace,
        (instruction, inputs),
        &instruction.outputs,
        |workspace, kernel, inputs, mut room| {
            let mut wide: [_; MOST_OUTPUTS] =
                array::from_fn(|nth| take(&mut room, instruction.outputs.get(nth)));
            if let Some(first) = wide[0].as_mut().filter(|_| kernel.updates_output()) {
                bf16::convert_all(dispatcher, typed(outputs[0]), first, bf16::widen);
            }
            let both = wide.iter_mut().zip(&mut outputs);
            let mut written =
                both.map(|(wide, own)| wide.as_deref_mut().map_or(&mut **own, cast_slice_mut));
            let operands = (inputs, array::from_fn(|_| written.next().unwrap_or_default()));
            compute(dispatcher, workspace, kernel, operands, key)?;
            for (wide, output) in wide.into_iter().zip(outputs) {
                wide.inspect(|wide| {
                    bf16::convert_all(dispatcher, wide, typed_mut(output), bf16::narrow)
                });
            }
            Ok(())
        },
    )
}
