//! Operations that move no element, and concatenation and padding, whose gradients move none.

use crate::ElementType;
use crate::autodiff::{Lowered, Piece};
use crate::tape::Tensor;

pub(super) fn reshape<'t>(x: Tensor<'t>, shape: &[usize]) -> Lowered<'t> {
    let y = x.reshape(shape);
    Lowered::new(y, move |dy, inputs| {
        // If it must be copied, then so that it comes to lie as the input does.
        let dy = if dy.reshaped(&x.shape()).is_some() { dy } else { dy.dense(&y.order()) };
        inputs.add(0, dy.reshape(&x.shape()));
    })
}

pub(super) fn permute<'t>(x: Tensor<'t>, axes: &[usize]) -> Lowered<'t> {
    let mut inverse = Vec::from_iter(0..axes.len());
    inverse.sort_by_key(|&at| axes[at]);
    Lowered::new(x.permute(axes), move |dy, inputs| inputs.add(0, dy.permute(&inverse)))
}

pub(super) fn broadcast<'t>(x: Tensor<'t>, shape: &[usize]) -> Lowered<'t> {
    Lowered::new(x.broadcast(shape), |dy, inputs| inputs.add(0, dy))
}

pub(super) fn slice(
    x: Tensor<'_>,
    axis: usize,
    start: usize,
    count: usize,
    step: isize,
) -> Lowered<'_> {
    Lowered::new(x.with_layout(x.sliced(axis, start, count, step)), move |gradient, inputs| {
        inputs.add_piece(0, Piece { gradient, axis, start, step });
    })
}

pub(super) fn concat<'t>(parts: &[Tensor<'t>], axis: usize, element: ElementType) -> Lowered<'t> {
    let sizes = Vec::from_iter(parts.iter().map(|part| part.size(axis)));
    Lowered::new(Tensor::concat(parts, axis, element), move |dy, inputs| {
        sizes.iter().enumerate().fold(0, |start, (nth, &size)| {
            inputs.add(nth, dy.narrow(axis, start, size));
            start + size
        });
    })
}

pub(super) fn pad(
    x: Tensor<'_>,
    axis: usize,
    before: usize,
    size: usize,
    fill: f32,
) -> Lowered<'_> {
    Lowered::new(x.place(axis, size, (before, 1), fill), move |dy, inputs| {
        inputs.add(0, dy.narrow(axis, before, x.size(axis)));
    })
}
