//! Runs instructions, each by the function for its kernel.

mod attention;
mod blockwise;
mod chain;
mod conv;
mod cross_entropy;
mod elementwise;
mod gelu;
mod layer_norm;
mod lookup;
mod matmul;
mod movement;
mod narrow;
mod nms;
mod pairs;
mod pooling;
mod reduce;
mod roi_align;
mod softmax;
mod top_k;

use std::{array, fmt, slice};

use trainer_base::profile::span;
use trainer_core::{Key, Result, ensure};
use trainer_graph::{Buffer, ElementType, Instruction, Kernel};

use self::conv::Convolver;
use crate::aligned::Aligned;
use crate::dispatcher::Dispatcher;
use crate::fused_batches::FusedTask;
use crate::gemm::Multiplier;
use crate::memory::{MOST_OUTPUTS, Memory, typed, typed_mut};

/// No kernel but a chain and a concatenation has more.
const MOST_INPUTS: usize = 7;

/// What kernels need besides the arena.
pub(crate) struct Workspace {
    multiplier: Multiplier,
    /// What one stage of a kernel leaves for the next, such as images with a margin of zeros.
    shared: Aligned,
    /// A part for each thread.
    own: Aligned,
    /// A kernel's bfloat16 operands, as float32 or in pairs.
    widened: Aligned,
    pairs: Vec<conv::Pairs>,
    /// The indices of a lookup, each with its place among them.
    picks: Vec<[usize; 2]>,
}

impl Workspace {
    pub fn new(dispatcher: &Dispatcher) -> Result<Self> {
        let (shared, own, widened, pairs, picks) = Default::default();
        Ok(Self { multiplier: Multiplier::new(dispatcher)?, shared, own, widened, pairs, picks })
    }
}

/// Runs an expression with `T` as an integer of that many bytes.
macro_rules! with_width {
    ($element:expr, $T:ident => $body:expr) => {
        with_width!($element, $T => $body, [1: u8, 2: u16, 4: u32, _: u64])
    };
    ($element:expr, $T:ident => $body:expr, [$($bytes:tt: $type:ty),*]) => {
        match $element.bytes() {
            $($bytes => { type $T = $type; $body })*
        }
    };
}

pub(crate) fn run_all(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    instructions: &[Instruction],
    key: Key,
) -> Result<()> {
    for (first, epilogue) in Instruction::with_epilogues(instructions) {
        match epilogue {
            Some(epilogue) if blockwise::takes_epilogue(dispatcher, first) => span(
                format_args!(
                    "{first}, then {}",
                    fmt::from_fn(|f| f.write_str(&epilogue.kernel.name()))
                ),
                || blockwise::run(dispatcher, workspace, memory, (first, Some(epilogue)), key),
            )?,
            _ => [first]
                .into_iter()
                .chain(epilogue)
                .try_for_each(|it| span(it, || run(dispatcher, workspace, memory, it, key)))?,
        }
    }
    Ok(())
}

/// `keys` has one for each micro-batch.
pub(crate) fn run_fused(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    task: &FusedTask,
    keys: &[Key],
) -> Result<()> {
    match task {
        FusedTask::Task { task, leaf } => {
            span(task, || run(dispatcher, workspace, memory, task, keys[*leaf]))
        }
        FusedTask::Matmul { product, factors, output } => {
            let (reader, [output, ..]) = memory.split(slice::from_ref(output));
            let [left, right] = factors.each_ref().map(|factor| typed(reader.read(factor)));
            let (gemm, output) =
                (matmul::describe(*product, left, right, None), &typed_mut::<f32>(output).into());
            span(format_args!("matmul of {product}"), || {
                workspace.multiplier.run_in_tree(dispatcher, &gemm, keys.len(), output, None)
            })
        }
        FusedTask::Embedding { lookup, gradient, indices, output } => {
            let (reader, [output, ..]) = memory.split(slice::from_ref(output));
            let inputs = (typed(reader.read(gradient)), typed(reader.read(indices)));
            lookup::scatter_in_tree(
                dispatcher,
                *lookup,
                inputs,
                &mut workspace.picks,
                typed_mut(output),
            )
        }
        FusedTask::Sum { summands, output } => {
            let (reader, [output, ..]) = memory.split(slice::from_ref(output));
            reduce::in_tree(dispatcher, typed(reader.read(summands)), typed_mut(output));
            Ok(())
        }
    }
}

fn is_narrow(buffer: &Buffer) -> bool {
    buffer.element == ElementType::BFloat16
}

fn run(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    memory: &mut Memory,
    instruction: &Instruction,
    key: Key,
) -> Result<()> {
    dispatcher.pool.note_progress();
    if let Kernel::Chain(chain) = &instruction.kernel {
        return chain::run(dispatcher, workspace, memory, (instruction, chain), key);
    }
    if is_narrow(&instruction.outputs[0]) && blockwise::suits(dispatcher, instruction) {
        return blockwise::run(dispatcher, workspace, memory, (instruction, None), key);
    }
    let (Instruction { kernel, inputs, .. }, element) =
        (instruction, instruction.outputs[0].element);
    let (reader, outputs) = memory.split(&instruction.outputs);
    let input = |nth: usize| inputs.get(nth).map_or(&[][..], |buffer| reader.read(buffer));
    match *kernel {
        Kernel::Concat { rows } => movement::concat(dispatcher, rows, (reader, inputs), outputs[0]),
        Kernel::Place(ref view) => with_width!(element, T => {
            movement::place::<T>(dispatcher, view, typed(input(0)), typed(input(1))[0], typed_mut(outputs[0]));
        }),
        Kernel::Gather(lookup) => with_width!(element, T => {
            lookup::gather::<T>(dispatcher, lookup, typed(input(0)), typed(input(1)), typed_mut(outputs[0]))?;
        }),
        _ if instruction.buffers().any(is_narrow) => {
            narrow::run(dispatcher, workspace, instruction, (array::from_fn(input), outputs), key)?;
        }
        _ => compute(dispatcher, workspace, kernel, (array::from_fn(input), outputs), key)?,
    }
    Ok(())
}

/// Those that a kernel does not have are empty.
type Inputs<'a> = [&'a [u8]; MOST_INPUTS];
type Operands<'a, 'b> = (Inputs<'a>, [&'b mut [u8]; MOST_OUTPUTS]);

fn compute(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    kernel: &Kernel,
    (inputs, [output, second, third]): Operands,
    key: Key,
) -> Result<()> {
    let floats = |nth: usize| typed::<f32>(inputs[nth]);
    let optional = |nth: usize| Some(floats(nth)).filter(|it| !it.is_empty());
    if let Kernel::Conv(conv) | Kernel::ConvInputGradient(conv) | Kernel::ConvWeightGradient(conv) =
        kernel
    {
        ensure!(!conv.channels_last_weight, "the plan was made for another device");
    }
    match *kernel {
        Kernel::Chain(_) | Kernel::Place(_) | Kernel::Concat { .. } | Kernel::Gather(_) => {
            unreachable!("{kernel:?} takes operands of any type")
        }
        Kernel::Argmax(lines) => reduce::argmax(dispatcher, lines, floats(0), typed_mut(output)),
        Kernel::TopK(ranking) => {
            top_k::top_k(dispatcher, &mut workspace.own, ranking, floats(0), typed_mut(output))?
        }
        Kernel::Softmax { log, lines } => {
            softmax::softmax(dispatcher, log, lines, floats(0), typed_mut(output))
        }
        Kernel::LayerNorm(rows) => layer_norm::forward(
            dispatcher,
            rows,
            [0, 1].map(floats),
            optional(2),
            typed_mut(output),
        ),
        Kernel::LayerNormGradient(rows) => {
            layer_norm::gradient(
                dispatcher,
                rows,
                [0, 1, 2].map(floats),
                optional(3),
                [output, second].map(typed_mut),
            );
        }
        Kernel::ScatterAdd(lookup) => {
            lookup::scatter_add(dispatcher, lookup, floats(0), typed(inputs[1]), typed_mut(output))?
        }
        Kernel::Matmul(product) => {
            let gemm = matmul::describe(product, floats(0), floats(1), optional(2));
            let run = if matmul::is_deep(product) { Multiplier::run_deep } else { Multiplier::run };
            run(&mut workspace.multiplier, dispatcher, &gemm, typed_mut(output))?;
        }
        Kernel::Attention(ref it) => {
            second.fill(0);
            attention::forward(
                dispatcher,
                workspace,
                (it, key),
                ([0, 1, 2].map(floats), floats(3)),
                typed_mut(output),
            )?;
        }
        Kernel::AttentionGradient(ref it) => {
            let outputs = [output, second, third].map(typed_mut);
            attention::gradient(
                dispatcher,
                workspace,
                (it, key),
                ([0, 1, 2, 5].map(floats), floats(6)),
                outputs,
            )?;
        }
        Kernel::CrossEntropy(logits) => {
            cross_entropy::forward(
                dispatcher,
                logits,
                (floats(0), typed(inputs[1])),
                (typed_mut(output), typed_mut(second)),
            )?;
        }
        Kernel::CrossEntropyGradient(logits) => {
            let outputs = (typed_mut(output), typed_mut(second), typed_mut(third));
            cross_entropy::gradient(
                dispatcher,
                logits,
                (typed(inputs[0]), typed(inputs[1])),
                outputs,
            )?;
        }
        Kernel::Conv(conv) => Convolver { dispatcher, workspace, conv }.forward(
            floats(0),
            floats(1),
            optional(2),
            typed_mut(output),
        )?,
        Kernel::ConvInputGradient(conv) => Convolver { dispatcher, workspace, conv }
            .input_gradient(floats(0), floats(1), typed_mut(output))?,
        Kernel::ConvWeightGradient(conv) => Convolver { dispatcher, workspace, conv }
            .weight_gradient(floats(0), floats(1), typed_mut(output))?,
        Kernel::Pool(function, windows) => {
            pooling::pool(dispatcher, function, &windows, floats(0), typed_mut(output))
        }
        Kernel::MaxPoolGradient(windows) => {
            pooling::gradient(
                dispatcher,
                &windows,
                floats(0),
                Some([1, 2].map(floats)),
                typed_mut(output),
            );
        }
        Kernel::AveragePoolGradient(windows) => {
            pooling::gradient(dispatcher, &windows, floats(0), None, typed_mut(output))
        }
        Kernel::RoiAlign(regions) => {
            let inputs = (floats(0), typed(inputs[1]), inputs[2]);
            roi_align::forward(dispatcher, &regions, inputs, typed_mut(output))
        }
        Kernel::RoiAlignGradient(regions) => {
            let inputs = (floats(0), typed(inputs[1]), inputs[2]);
            roi_align::gradient(dispatcher, &regions, inputs, typed_mut(output))
        }
        Kernel::Nms(suppression) => {
            let inputs = (typed(inputs[0]), inputs[1]);
            nms::nms(dispatcher, &mut workspace.own, suppression, inputs, output)?
        }
    }
    Ok(())
}
