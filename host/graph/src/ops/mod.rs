//! Each operation's lowering onto the tape, with its gradient. At a kink or a tie, that is PyTorch's.

mod attention;
mod batch_norm;
mod conv;
mod cross_entropy;
mod detection;
mod elementwise;
mod gelu;
mod layer_norm;
mod lookup;
pub(crate) mod matmul;
mod pool;
mod random;
mod reduce;
mod softmax;
mod top_k;
mod views;

use trainer_core::op::Op as CoreOp;

use crate::PlanOptions;
use crate::autodiff::Lowered;
use crate::ir::{Ir, Node, Op};
use crate::tape::{Source, Tape, Tensor};

/// Every node, in order.
pub(crate) fn lower<'t>(tape: &'t Tape, ir: &Ir, options: &PlanOptions) -> Vec<Lowered<'t>> {
    let mut all: Vec<Lowered> = Vec::new();
    for node in ir.ids().map(|id| &ir[id]) {
        let inputs = Vec::from_iter(node.inputs.iter().map(|input| all[input.0].result));
        let mut lowered = lower_node(tape, node, &inputs, options);
        lowered.result = lowered.result.to(node.element);
        all.push(lowered);
    }
    all
}

fn lower_node<'t>(
    tape: &'t Tape,
    node: &Node,
    inputs: &[Tensor<'t>],
    options: &PlanOptions,
) -> Lowered<'t> {
    match node.op {
        Op::Source(ref source) => {
            let element = if let Source::Stored(_, own) = *source { own } else { node.element };
            Lowered::without_gradient(tape.source(source.clone(), element, &node.shape))
        }
        Op::Core(CoreOp::Random { distribution, .. }) => random::random(tape, distribution, node),
        Op::Core(ref op) => lower_core(op, node, inputs, options),
        Op::Convert => elementwise::convert(inputs[0], node.element),
        Op::MeanWithVariance { ref axes } => reduce::moment(inputs[0], axes, false),
        Op::Standardize { ref axes, epsilon } => {
            batch_norm::normalize(inputs[0], axes, epsilon, None)
        }
        Op::LayerNorm { epsilon, centred } => layer_norm::layer_norm(inputs, epsilon, centred),
        Op::Attention(op) => attention::attention(inputs, op, &node.shape),
        Op::LinearCrossEntropy => cross_entropy::log_probabilities(inputs, options),
        Op::LinearArgmax => cross_entropy::argmax(inputs, options),
    }
}

fn lower_core<'t>(
    op: &CoreOp,
    node: &Node,
    inputs: &[Tensor<'t>],
    options: &PlanOptions,
) -> Lowered<'t> {
    let (x, shape) = (inputs[0], &node.shape[..]);
    match *op {
        CoreOp::Unary { function } => elementwise::unary(function, x),
        CoreOp::Binary { function } => elementwise::binary(function, x, inputs[1]),
        CoreOp::Compare { function } => Lowered::without_gradient(x.compare(function, inputs[1])),
        CoreOp::Select => elementwise::select(x, inputs[1], inputs[2]),
        // The node's type does the casting.
        CoreOp::Cast { .. } | CoreOp::StopGradient => Lowered::without_gradient(x),
        CoreOp::Gelu { approximate } => gelu::gelu(x, approximate),
        CoreOp::Dropout { probability } => random::dropout(x, probability, node),
        CoreOp::Reduce { function, ref axes, .. } => reduce::reduce(function, x, axes),
        CoreOp::Argmax { axis } => softmax::argmax(x, axis, shape),
        CoreOp::TopK { axis, largest, .. } => top_k::top_k(x, axis, largest, shape),
        CoreOp::Softmax { axis } => softmax::softmax(x, axis, false),
        CoreOp::LogSoftmax { axis } => softmax::softmax(x, axis, true),
        CoreOp::Reshape { .. } => views::reshape(x, shape),
        CoreOp::Permute { ref axes } => views::permute(x, axes),
        CoreOp::Broadcast { .. } => views::broadcast(x, shape),
        CoreOp::Slice { axis, start, count, step } => views::slice(x, axis, start, count, step),
        CoreOp::Concat { axis } => views::concat(inputs, axis, node.element),
        CoreOp::Pad { axis, before, value, .. } => views::pad(x, axis, before, shape[axis], value),
        CoreOp::Gather { axis } => lookup::gather(x, inputs[1], axis, false, shape),
        CoreOp::Take { axis } => lookup::gather(x, inputs[1], axis, true, shape),
        CoreOp::Matmul => matmul::matmul(x, inputs[1], shape),
        CoreOp::Linear => matmul::linear(inputs, shape),
        CoreOp::Conv2d { stride, padding, dilation, groups } => {
            conv::conv(inputs, ([stride, padding, dilation], groups), shape, options)
        }
        CoreOp::ConvTranspose2d { stride, padding, dilation, groups, .. } => {
            conv::transposed(inputs, ([stride, padding, dilation], groups), shape, options)
        }
        CoreOp::Pool2d { function, size, stride, padding } => {
            pool::pool(function, x, [size, stride, padding], shape)
        }
        CoreOp::RoiAlign { scale, sampling_ratio, aligned, .. } => {
            detection::roi_align(inputs, (scale, sampling_ratio, aligned), shape)
        }
        CoreOp::Nms { threshold } => detection::nms(x, inputs[1], threshold),
        CoreOp::BatchNorm { epsilon } => batch_norm::batch_norm(inputs, epsilon),
        CoreOp::Random { .. }
        | CoreOp::LayerNorm { .. }
        | CoreOp::Attention { .. }
        | CoreOp::Conv3d { .. }
        | CoreOp::Pool3d { .. } => unreachable!("a pass has rewritten {op:?}"),
    }
}
