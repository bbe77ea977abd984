//! Random numbers and dropout. The backward pass draws the same numbers again.

use trainer_core::op::{Compare, Distribution};

use crate::autodiff::Lowered;
use crate::ir::Node;
use crate::strided::Strided;
use crate::tape::{Tape, Tensor};

pub(super) fn random<'t>(tape: &'t Tape, distribution: Distribution, node: &Node) -> Lowered<'t> {
    let layout = Strided::row_major(&node.shape);
    Lowered::without_gradient(tape.random(distribution, node.origin.stream, layout))
}

pub(super) fn dropout<'t>(x: Tensor<'t>, probability: f32, node: &Node) -> Lowered<'t> {
    let layout = Strided::dense(&node.shape, &x.order());
    let draws = x.tape.random(Distribution::Uniform, node.origin.stream, layout);
    let gains = draws.compare(Compare::Ge, probability).select(1.0 / (1.0 - probability), 0.0);
    Lowered::new(x * gains, move |dy, inputs| inputs.add(0, gains * dy))
}
