//! Goes through a tensor's values in the order of the file, so that a storage is read once,
//! a piece at a time, whatever views it has.

use std::ops::Range;

use super::stored::{View, dense_strides};

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// Its strides in the storage, and in the state.
    from: usize,
    to: usize,
}

pub(super) struct Walk {
    offset: usize,
    /// Fastest first.
    axes: Vec<Axis>,
    /// How many values follow one another in both storage and state.
    run: usize,
    done: usize,
    count: usize,
}

impl Walk {
    /// `None` if rows interleave, as those of `unfold` do. `shape` must be one of the model's.
    pub fn new(shape: &[usize], view: &View) -> Option<Self> {
        let strides = view.strides.iter().zip(dense_strides(shape));
        let axes = shape.iter().zip(strides).map(|(&size, (&from, to))| Axis { size, from, to });
        let mut axes: Vec<_> = axes.filter(|axis| axis.size > 1).collect();
        axes.sort_by_key(|axis| axis.from);
        axes.iter().try_fold(0usize, |reach, &Axis { size, from, .. }| {
            reach.checked_add(from.checked_mul(size - 1)?).filter(|_| from >= reach)
        })?;
        let mut run = 1;
        while axes.first().is_some_and(|axis| (axis.from, axis.to) == (run, run)) {
            run *= axes.remove(0).size;
        }
        Some(Self { offset: view.offset, axes, run, done: 0, count: shape.iter().product() })
    }

    /// The next run of values that lie before `end` in the storage: where it starts there, and its
    /// place in the tensor.
    pub fn next_before(&mut self, end: usize) -> Option<(usize, Range<usize>)> {
        if self.done == self.count {
            return None;
        }
        let (mut rest, within) = (self.done / self.run, self.done % self.run);
        let (mut from, mut to) = (self.offset + within, within);
        for axis in &self.axes {
            let index = rest % axis.size;
            (from, to, rest) = (from + index * axis.from, to + index * axis.to, rest / axis.size);
        }
        let length = (self.run - within).min(end.saturating_sub(from));
        self.done += length;
        (length > 0).then_some((from, to..to + length))
    }
}
