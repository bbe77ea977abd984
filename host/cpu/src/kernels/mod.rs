//! Runs instructions, each by the function for its kernel.

mod attention;
mod conv;
mod elementwise;
mod lookup;
mod matmul;
mod movement;
mod pooling;
mod reduce;

use trainer_core::{Key, Result, with_dtype};
use trainer_graph::{Instruction, Kernel};

use self::conv::Convolver;
use crate::aligned::Aligned;
use crate::gemm::Multiplier;
use crate::memory::{Inputs, Memory, Output};
use crate::processor::Processor;

/// What kernels need beside the arena.
pub(crate) struct Workspace {
    multiplier: Multiplier,
    /// Images with a margin of zeros, or attention's scores.
    padded: Aligned,
}

impl Workspace {
    pub fn new(processor: &Processor) -> Result<Self> {
        Ok(Self { multiplier: Multiplier::new(processor)?, padded: Aligned::default() })
    }
}

pub(crate) fn run(
    processor: &Processor,
    workspace: &mut Workspace,
    memory: &mut Memory,
    instructions: &[Instruction],
    key: Key,
) -> Result<()> {
    for instruction in instructions {
        let (inputs, output) = memory.operands(instruction);
        run_kernel(processor, workspace, &instruction.kernel, &inputs, output, key)?;
        processor.pool.note_progress();
    }
    Ok(())
}

fn run_kernel(
    processor: &Processor,
    workspace: &mut Workspace,
    kernel: &Kernel,
    inputs: &Inputs,
    output: Output,
    key: Key,
) -> Result<()> {
    // Any other kernel that makes something out of an empty input is a sum of nothing.
    let moves = matches!(kernel, Kernel::Place(_) | Kernel::Concat { .. });
    if !moves && inputs.buffers.iter().any(|input| input.count == 0) {
        output.into_slice::<u8>().fill(0);
        return Ok(());
    }
    let floats = |at| inputs.get::<f32>(at);
    match *kernel {
        Kernel::Copy(ref view) => with_dtype!(output.dtype, T => {
            movement::copy::<T>(processor, view, inputs.get(0), output.into_slice());
        }),
        Kernel::Place(ref view) => with_dtype!(output.dtype, T => {
            let fill = inputs.get::<T>(1)[0];
            movement::place(processor, view, inputs.get(0), fill, output.into_slice());
        }),
        Kernel::Concat { rows } => movement::concat(rows, inputs, output.into_slice()),

        Kernel::Unary(function) => {
            elementwise::unary(processor, function, floats(0), output.into_slice())
        }
        Kernel::Binary(function) => elementwise::binary(processor, function, inputs, output),
        Kernel::Compare(function) => {
            elementwise::compare(processor, function, inputs, output.into_slice())
        }
        Kernel::Select => elementwise::select(processor, inputs, output),
        Kernel::Cast => elementwise::cast(processor, inputs, output),
        Kernel::ReluGradient => elementwise::relu_gradient(processor, inputs, output.into_slice()),
        Kernel::Random { distribution, stream } => {
            elementwise::random(processor, distribution, key.at(stream), output.into_slice());
        }

        Kernel::Reduce(fold, lines) => {
            reduce::reduce(processor, fold, lines, floats(0), output.into_slice())
        }
        Kernel::Argmax(lines) => reduce::argmax(processor, lines, floats(0), output.into_slice()),
        Kernel::Softmax { log, lines } => {
            reduce::softmax(processor, log, lines, floats(0), output.into_slice());
        }

        Kernel::Gather(lookup) => with_dtype!(output.dtype, T => {
            let (values, indices) = (inputs.get::<T>(0), inputs.get(1));
            lookup::gather(processor, lookup, values, indices, output.into_slice())?;
        }),
        Kernel::ScatterAdd(lookup) => {
            lookup::scatter_add(processor, lookup, floats(0), inputs.get(1), output.into_slice())?;
        }

        Kernel::Matmul(product) => {
            let gemm = matmul::describe(product, floats(0), floats(1), inputs.optional(2));
            workspace.multiplier.run(processor, &gemm, output.into_slice())?;
        }
        Kernel::Attention(heads) => {
            attention::forward(
                processor,
                workspace,
                heads,
                [0, 1, 2].map(floats),
                output.into_slice(),
            )?;
        }
        Kernel::AttentionGradient(heads) => {
            let inputs = [0, 1, 2, 3].map(floats);
            attention::gradient(processor, workspace, heads, inputs, output.into_slice())?;
        }
        Kernel::Conv(conv) => {
            let convolver = Convolver { processor, workspace, conv };
            convolver.forward(floats(0), floats(1), inputs.optional(2), output.into_slice())?;
        }
        Kernel::ConvInputGradient(conv) => {
            let convolver = Convolver { processor, workspace, conv };
            convolver.input_gradient(floats(0), floats(1), output.into_slice())?;
        }
        Kernel::ConvWeightGradient(conv) => {
            let convolver = Convolver { processor, workspace, conv };
            convolver.weight_gradient(floats(0), floats(1), output.into_slice())?;
        }

        Kernel::Pool(function, windows) => {
            pooling::pool(processor, function, &windows, floats(0), output.into_slice());
        }
        Kernel::MaxPoolGradient(windows) => {
            let contest = Some([floats(1), floats(2)]);
            pooling::gradient(processor, &windows, floats(0), contest, output.into_slice());
        }
        Kernel::AveragePoolGradient(windows) => {
            pooling::gradient(processor, &windows, floats(0), None, output.into_slice());
        }
    }
    Ok(())
}
