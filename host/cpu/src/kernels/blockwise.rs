//! Matmuls and convolutions that finish their result a block at a time. Each block is rounded to bfloat16, and
//! taken through an epilogue, while it is still in its thread's cache.

use std::{array, mem};

use trainer_core::{Key, Result};
use trainer_graph::{Instruction, Kernel};

use super::conv::{Convolver, is_one_matmul};
use super::{Workspace, chain, is_narrow, matmul, narrow, pairs};
use crate::dispatcher::{Disjoint, Dispatcher};
use crate::gemm::{Epilogue, Output};
use crate::memory::{Memory, Reader, typed, typed_mut};

pub(super) fn suits(dispatcher: &Dispatcher, product: &Instruction) -> bool {
    let halved = pairs::halved(dispatcher, product).map(|(kernel, _)| kernel);
    match *halved.as_ref().unwrap_or(&product.kernel) {
        Kernel::Conv(conv) | Kernel::ConvInputGradient(conv) => {
            (halved.is_some() || is_one_matmul(&conv)) && !conv.channels_last_weight
        }
        Kernel::Matmul(it) => {
            !(matmul::is_deep(it) || it.accumulates && is_narrow(&product.outputs[0]))
        }
        _ => false,
    }
}

pub(super) fn takes_epilogue(dispatcher: &Dispatcher, product: &Instruction) -> bool {
    suits(dispatcher, product) && !matches!(product.kernel, Kernel::ConvInputGradient(_))
}

pub(super) fn run(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    (product, epilogue): (&Instruction, Option<&Instruction>),
    key: Key,
) -> Result<()> {
    let (reader, [output, ..]) = memory.split(&product.outputs);
    let mut output = match is_narrow(&product.outputs[0]) {
        true => Output::Narrow(Disjoint::new(typed_mut(output))),
        false => typed_mut::<f32>(output).into(),
    };
    let Some(epilogue) = epilogue else {
        return multiply(dispatcher, workspace, (product, reader), &mut output, None);
    };
    let Kernel::Chain(chain) = &epilogue.kernel else { unreachable!("an epilogue is a chain") };
    let program =
        chain::Program::new(epilogue, chain, key, |buffer| match *buffer == product.outputs[0] {
            true => output.bytes().cast(),
            false => reader.address(buffer),
        });
    let (mut own, each) = (mem::take(&mut workspace.own), program.floats());
    let registers = Disjoint::new(own.at_least(dispatcher.pool.threads() * each)?);
    // SAFETY: each thread has its own registers, and finishes blocks that no other has.
    let then = |thread: usize, block| unsafe {
        program.run_on(dispatcher.arch, registers.part(thread * each..(thread + 1) * each), block);
    };
    let result = multiply(dispatcher, workspace, (product, reader), &mut output, Some(&then));
    workspace.own = own;
    result
}

fn multiply(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    (product, reader): (&Instruction, Reader),
    output: &mut Output,
    then: Option<Epilogue>,
) -> Result<()> {
    let inputs =
        array::from_fn(|nth| product.inputs.get(nth).map_or(&[][..], |it| reader.read(it)));
    narrow::with_inputs(
        dispatcher,
        workspace,
        (product, inputs),
        &[],
        |workspace, kernel, inputs, _| {
            let [left, right, bias] = array::from_fn(|nth| typed::<f32>(inputs[nth]));
            let bias = Some(bias).filter(|it| !it.is_empty());
            match *kernel {
                Kernel::Conv(conv) => Convolver { dispatcher, workspace, conv }.forward_then(
                    [left, right],
                    bias,
                    output,
                    then,
                ),
                Kernel::ConvInputGradient(conv) => Convolver { dispatcher, workspace, conv }
                    .input_gradient_into([left, right], output),
                Kernel::Matmul(product) => {
                    let gemm = matmul::describe(product, left, right, bias);
                    workspace.multiplier.run_in_tree(dispatcher, &gemm, 1, output, then)
                }
                _ => unreachable!("no other kernel suits"),
            }
        },
    )
}
