//! Runs instructions, each by the function for its kernel.

mod attention;
mod chain;
mod conv;
mod elementwise;
mod gelu;
mod layer_norm;
mod lookup;
mod matmul;
mod movement;
mod pooling;
mod reduce;
mod softmax;

use trainer_core::{Key, Result, with_dtype};
use trainer_graph::{Kernel, Task};

use self::conv::Convolver;
use crate::aligned::Aligned;
use crate::dispatcher::Dispatcher;
use crate::fused_batches::FusedTask;
use crate::gemm::Multiplier;
use crate::memory::{Inputs, Memory, Output};

/// What kernels need besides the arena.
pub(crate) struct Workspace {
    multiplier: Multiplier,
    /// What one stage of a kernel leaves for the next, such as images with a margin of zeros.
    shared: Aligned,
    /// A part for each thread.
    own: Aligned,
}

impl Workspace {
    pub fn new(dispatcher: &Dispatcher) -> Result<Self> {
        let (shared, own) = Default::default();
        Ok(Self { multiplier: Multiplier::new(dispatcher)?, shared, own })
    }
}

pub(crate) fn run(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    task: &Task,
    key: Key,
) -> Result<()> {
    dispatcher.pool.note_progress();
    match task {
        Task::Chain(chain) => chain::run(dispatcher, &mut workspace.own, memory, chain, key),
        Task::Single(instruction) => {
            let (inputs, output) = memory.operands(&instruction.inputs, &instruction.output);
            run_kernel(dispatcher, workspace, &instruction.kernel, &inputs, output)
        }
    }
}

/// `keys` has one for each micro-batch.
pub(crate) fn run_fused(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    stride: &FusedTask,
    keys: &[Key],
) -> Result<()> {
    match stride {
        FusedTask::Task { task, leaf } => run(dispatcher, workspace, memory, task, keys[*leaf]),
        FusedTask::Matmul { product, factors, output } => {
            let (inputs, output) = memory.operands(factors, output);
            let gemm = matmul::describe(*product, inputs.get(0), inputs.get(1), None);
            workspace.multiplier.run_in_tree(dispatcher, &gemm, keys.len(), output.into_slice())
        }
        FusedTask::Sum { summands, output } => {
            let (inputs, output) = memory.operands(std::slice::from_ref(summands), output);
            reduce::in_tree(dispatcher, inputs.get(0), output.into_slice());
            Ok(())
        }
    }
}

fn run_kernel(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    kernel: &Kernel,
    inputs: &Inputs,
    output: Output,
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
            movement::copy::<T>(dispatcher, view, inputs.get(0), output.into_slice());
        }),
        Kernel::Place(ref view) => with_dtype!(output.dtype, T => {
            let fill = inputs.get::<T>(1)[0];
            movement::place(dispatcher, view, inputs.get(0), fill, output.into_slice());
        }),
        Kernel::Concat { rows } => movement::concat(dispatcher, rows, inputs, output.into_slice()),

        Kernel::Unary(_)
        | Kernel::Binary(_)
        | Kernel::Compare(_)
        | Kernel::Select
        | Kernel::Cast
        | Kernel::ReluGradient
        | Kernel::Gelu { .. }
        | Kernel::GeluGradient { .. }
        | Kernel::Random { .. } => unreachable!("an elementwise instruction is in a chain"),

        Kernel::Reduce(fold, lines) => reduce::reduce(
            dispatcher,
            &mut workspace.shared,
            fold,
            lines,
            floats(0),
            output.into_slice(),
        )?,
        Kernel::Argmax(lines) => reduce::argmax(dispatcher, lines, floats(0), output.into_slice()),
        Kernel::Softmax { log, lines } => {
            softmax::softmax(dispatcher, log, lines, floats(0), output.into_slice());
        }
        Kernel::LayerNorm(rows) => {
            layer_norm::forward(dispatcher, rows, [0, 1, 2].map(floats), output.into_slice());
        }
        Kernel::LayerNormGradient(rows) => {
            layer_norm::gradient(dispatcher, rows, [0, 1, 2].map(floats), output.into_slice());
        }
        Kernel::LayerNormWeightGradient(rows) => {
            layer_norm::weight_gradient(dispatcher, rows, [0, 1].map(floats), output.into_slice());
        }

        Kernel::Gather(lookup) => with_dtype!(output.dtype, T => {
            let (values, indices) = (inputs.get::<T>(0), inputs.get(1));
            lookup::gather(dispatcher, lookup, values, indices, output.into_slice())?;
        }),
        Kernel::ScatterAdd(lookup) => {
            lookup::scatter_add(dispatcher, lookup, floats(0), inputs.get(1), output.into_slice())?;
        }

        Kernel::Matmul(product) => {
            let gemm = matmul::describe(product, floats(0), floats(1), inputs.optional(2));
            workspace.multiplier.run(dispatcher, &gemm, output.into_slice())?;
        }
        Kernel::Attention(heads) => {
            attention::forward(
                dispatcher,
                workspace,
                heads,
                [0, 1, 2].map(floats),
                output.into_slice(),
            )?;
        }
        Kernel::AttentionGradient(heads) => {
            let inputs = [0, 1, 2, 3].map(floats);
            attention::gradient(dispatcher, workspace, heads, inputs, output.into_slice())?;
        }
        Kernel::Conv(conv) => {
            let convolver = Convolver { dispatcher, workspace, conv };
            convolver.forward(floats(0), floats(1), inputs.optional(2), output.into_slice())?;
        }
        Kernel::ConvInputGradient(conv) => {
            let convolver = Convolver { dispatcher, workspace, conv };
            convolver.input_gradient(floats(0), floats(1), output.into_slice())?;
        }
        Kernel::ConvWeightGradient(conv) => {
            let convolver = Convolver { dispatcher, workspace, conv };
            convolver.weight_gradient(floats(0), floats(1), output.into_slice())?;
        }

        Kernel::Pool(function, windows) => {
            pooling::pool(dispatcher, function, &windows, floats(0), output.into_slice());
        }
        Kernel::MaxPoolGradient(windows) => {
            let contest = Some([floats(1), floats(2)]);
            pooling::gradient(dispatcher, &windows, floats(0), contest, output.into_slice());
        }
        Kernel::AveragePoolGradient(windows) => {
            pooling::gradient(dispatcher, &windows, floats(0), None, output.into_slice());
        }
    }
    Ok(())
}
