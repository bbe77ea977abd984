//! Operations that move elements without changing them.

use std::ops::Range;

use trainer_core::op::Op;

use super::Value;
use crate::{Result, ensure};

impl Value<'_> {
    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        if self.shape() == shape {
            Ok(self)
        } else {
            self.apply(Op::Reshape { shape: shape.into() })
        }
    }

    /// One row a sample: `[batch, ..]` becomes `[batch, features]`.
    pub fn flatten(self) -> Result<Self> {
        self.reshape(&[self.size(0)?, self.shape()[1..].iter().product()])
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    pub fn unsqueeze(self, axis: isize) -> Result<Self> {
        let mut shape = self.shape();
        let place = if axis < 0 { axis + 1 + shape.len() as isize } else { axis } as usize;
        ensure!(place <= shape.len(), "shape {shape:?} cannot be unsqueezed at dimension {axis}");
        shape.insert(place, 1);
        self.reshape(&shape)
    }

    /// Removes an axis of size 1.
    pub fn squeeze(self, axis: isize) -> Result<Self> {
        let mut shape = self.shape();
        let size = shape.remove(self.axis(axis)?);
        ensure!(size == 1, "dimension {axis} has size {size}, so it cannot be squeezed");
        self.reshape(&shape)
    }

    /// Puts the axes in this order.
    pub fn permute(self, axes: &[isize]) -> Result<Self> {
        self.apply(Op::Permute { axes: self.axes(axes)? })
    }

    /// Swaps two axes.
    pub fn transpose(self, a: isize, b: isize) -> Result<Self> {
        let mut axes: Vec<_> = (0..self.shape().len()).collect();
        axes.swap(self.axis(a)?, self.axis(b)?);
        self.apply(Op::Permute { axes })
    }

    /// Repeats the value to fill a shape, by NumPy's rule.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        self.apply(Op::Broadcast { shape: shape.into() })
    }

    /// A range of an axis.
    pub fn slice(self, axis: isize, range: Range<usize>) -> Result<Self> {
        ensure!(range.start <= range.end, "the range {range:?} runs backward");
        self.strided(axis, range.start, range.len(), 1)
    }

    /// `count` elements of an axis from `start`, `step` apart. A negative step runs backward.
    pub fn strided(self, axis: isize, start: usize, count: usize, step: isize) -> Result<Self> {
        self.apply(Op::Slice { axis: self.axis(axis)?, start, count, step })
    }

    /// One index of an axis, without that axis: `torch.select`.
    pub fn at(self, axis: isize, place: usize) -> Result<Self> {
        self.strided(axis, place, 1, 1)?.squeeze(axis)
    }

    /// Every index of an axis, each without that axis.
    pub fn unbind(self, axis: isize) -> Result<Vec<Self>> {
        // A slice's gradient is as large as what it was cut from, so long axes are cut in stages.
        const WAYS: usize = 4;
        let size = self.size(axis)?;
        if size <= WAYS {
            return (0..size).map(|place| self.at(axis, place)).collect();
        }
        let (part, mut places) = (size.div_ceil(WAYS), Vec::new());
        for start in (0..size).step_by(part) {
            places.extend(self.slice(axis, start..size.min(start + part))?.unbind(axis)?);
        }
        Ok(places)
    }

    /// Reverses an axis.
    pub fn flip(self, axis: isize) -> Result<Self> {
        let size = self.size(axis)?;
        self.strided(axis, size.saturating_sub(1), size, -1)
    }

    /// Pads an axis at both ends with a constant.
    pub fn pad(self, axis: isize, before: usize, after: usize, value: f32) -> Result<Self> {
        self.apply(Op::Pad { axis: self.axis(axis)?, before, after, value })
    }

    /// Picks along an axis by int64 indices that match this shape on every other axis.
    pub fn gather(self, axis: isize, indices: Self) -> Result<Self> {
        self.graph.apply(Op::Gather { axis: self.axis(axis)? }, &[self, indices])
    }

    /// Looks up int64 indices of any shape, which replaces the axis.
    pub fn take(self, axis: isize, indices: Self) -> Result<Self> {
        self.graph.apply(Op::Take { axis: self.axis(axis)? }, &[self, indices])
    }
}
