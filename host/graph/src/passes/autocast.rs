//! Gives nodes the type bfloat16, much as PyTorch's autocast does. Matmuls, convolutions and
//! attention take and give it, and what follows keeps it until it meets float32 data. Reductions,
//! softmax, exponentials and the whole loss are float32.

use std::collections::HashSet;

use trainer_core::DType;
use trainer_core::op::{Binary, Op as CoreOp, Unary};

use crate::ElementType::{self, BFloat16, Float32};
use crate::ir::{Id, Ir, Node, Op};

/// The largest bfloat16. A mask's fill value lies beyond it, and would become an infinity.
const LARGEST: f32 = 3.389_531_4e38;

pub(super) fn run(ir: &mut Ir) {
    let mut weak = HashSet::new();
    ir.rewrite(|ir, id| {
        let new = rule(ir, id, &weak);
        if is_weak(ir, new, &weak) {
            weak.insert(new);
        }
        Some(new)
    });
}

/// Whether a float32 node leaves a bfloat16 one as it is, where the two meet. Numbers, weights and
/// statistics do. Data does not, since it may be positions or pixel coordinates.
fn is_weak(ir: &Ir, id: Id, weak: &HashSet<Id>) -> bool {
    let node = &ir[id];
    match &node.op {
        Op::Source(_) => {
            node.origin.is_learned || ir.as_number(id).is_some_and(|it| it.abs() <= LARGEST)
        }
        Op::Core(CoreOp::Cast { .. }) | Op::LinearCrossEntropy => false,
        op => !needs_float32(op) && !node.inputs.iter().any(|&input| is_strong(ir, input, weak)),
    }
}

fn is_strong(ir: &Ir, id: Id, weak: &HashSet<Id>) -> bool {
    ir[id].element == Float32 && !weak.contains(&id)
}

fn needs_float32(op: &Op) -> bool {
    matches!(
        op,
        Op::Core(
            CoreOp::Softmax { .. }
                | CoreOp::LogSoftmax { .. }
                | CoreOp::Unary { function: Unary::Exp | Unary::Log | Unary::Softplus }
                | CoreOp::Binary { function: Binary::Pow }
        )
    )
}

fn convert(ir: &mut Ir, x: Id, element: ElementType) -> Id {
    if ir[x].element == element || ir[x].element.dtype() != DType::Float32 {
        return x;
    }
    ir.push(Op::Convert, &[x], element, &ir[x].shape.clone())
}

fn rule(ir: &mut Ir, id: Id, weak: &HashSet<Id>) -> Id {
    let mut node = ir[id].clone();
    let Some(&first) = node.inputs.first() else { return id };
    let is_narrow = |id: &Id| ir[*id].element == BFloat16;
    // How many inputs are converted, and to what.
    let (count, element) = match &node.op {
        op if node.origin.is_in_loss || needs_float32(op) => (usize::MAX, Float32),
        // An outer product is no work for tensor cores, and is how rotary angles are made.
        Op::Core(CoreOp::Matmul | CoreOp::Linear) if ir[first].shape.last() == Some(&1) => {
            (2, Float32)
        }
        Op::Core(
            CoreOp::Matmul
            | CoreOp::Linear
            | CoreOp::Conv2d { .. }
            | CoreOp::ConvTranspose2d { .. },
        )
        | Op::LinearCrossEntropy
        | Op::LinearArgmax => (2, BFloat16),
        Op::Attention(_) => (3, BFloat16),
        Op::Core(CoreOp::Reduce { .. }) | Op::MeanWithVariance { .. } => (0, Float32),
        Op::Core(CoreOp::Binary { .. } | CoreOp::Select | CoreOp::Concat { .. }) => {
            match node.inputs.iter().any(|&input| is_strong(ir, input, weak)) {
                true => (usize::MAX, Float32),
                false => (0, if node.inputs.iter().any(is_narrow) { BFloat16 } else { Float32 }),
            }
        }
        _ => (0, if is_narrow(&first) { BFloat16 } else { Float32 }),
    };
    node.inputs.iter_mut().take(count).for_each(|input| *input = convert(ir, *input, element));
    let keeps_type = node.element != Float32 || node.op == Op::LinearCrossEntropy;
    // So that a transformer's residual stream is bfloat16 from its start.
    let is_embedding = node.op == Op::Core(CoreOp::Take { axis: 0 }) && ir[first].origin.is_learned;
    let element = if is_embedding { BFloat16 } else { element };
    ir.insert(Node { element: if keeps_type { node.element } else { element }, ..node })
}
