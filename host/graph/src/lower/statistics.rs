//! Reductions.

use trainer_core::op::{Binary, Reduce};

use super::{Lowering, Shaped};
use crate::tape::{Tape, Value};
use crate::{Fold, Lines, View};

impl Lowering<'_> {
    pub(super) fn reduce(&mut self, function: Reduce, axes: &[usize]) -> Value {
        let (tape, x) = (&mut *self.tape, self.inputs[0]);
        let reduced = match function {
            Reduce::Sum => sum(tape, x, axes),
            Reduce::Mean => mean(tape, x, axes),
            Reduce::Variance => variance(tape, x, axes),
            Reduce::Max => extremum(tape, Fold::Max, x, axes),
            Reduce::Min => extremum(tape, Fold::Min, x, axes),
        };
        reduced.row_major(tape)
    }
}

/// The shape with these dimensions shrunk to 1, which every reduction here gives its result.
pub(super) fn kept_shape(x: &Shaped, axes: &[usize]) -> Vec<usize> {
    let sizes = x.shape.iter().enumerate();
    sizes.map(|(axis, &size)| if axes.contains(&axis) { 1 } else { size }).collect()
}

pub(super) fn count_along(x: &Shaped, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| x.shape[axis]).product()
}

/// `x` with `other` broadcast to it.
pub(super) fn combine(tape: &mut Tape, function: Binary, x: &Shaped, other: &Shaped) -> Shaped {
    let other = other.arranged(tape, &x.shape, x.order);
    x.with(tape.binary(function, x.value, other))
}

pub(super) fn sum(tape: &mut Tape, x: &Shaped, axes: &[usize]) -> Shaped {
    let sizes = x.shape.iter().enumerate();
    let marked: Vec<_> = sizes.map(|(axis, &size)| (size, axes.contains(&axis))).collect();
    let value = tape.sum_axes(x.value, &x.order.stored(&marked));
    Shaped::new(value, &kept_shape(x, axes), x.order)
}

pub(super) fn mean(tape: &mut Tape, x: &Shaped, axes: &[usize]) -> Shaped {
    let total = sum(tape, x, axes);
    // Only the statistics of an empty batch have nothing to divide by; they come out as zero.
    let count = count_along(x, axes).max(1);
    total.with(tape.binary_with(Binary::Div, total.value, count as f32))
}

pub(super) fn variance(tape: &mut Tape, x: &Shaped, axes: &[usize]) -> Shaped {
    let centre = mean(tape, x, axes);
    let centred = combine(tape, Binary::Sub, x, &centre).value;
    let squares = x.with(tape.mul(centred, centred));
    mean(tape, &squares, axes)
}

/// Folds all the dimensions in one kernel, so that its gradient sees every tie.
fn extremum(tape: &mut Tape, fold: Fold, x: &Shaped, axes: &[usize]) -> Shaped {
    let mut stored = x.order.stored(&(0..x.shape.len()).collect::<Vec<_>>());
    let first = stored.iter().position(|axis| axes.contains(axis)).unwrap_or(0);
    // The other reduced dimensions move up behind the first, unless they are there already.
    stored[first..].sort_by_key(|axis| !axes.contains(axis));
    let own = x.axes();
    let gathered = tape.copy(x.value, View::new(0, stored.iter().map(|&axis| own[axis])));
    let lines = Lines {
        outer: count_along(x, &stored[..first]),
        length: count_along(x, axes),
        inner: count_along(x, &stored[first + axes.len()..]),
    };
    Shaped::new(tape.reduce(fold, gathered, lines), &kept_shape(x, axes), x.order)
}
