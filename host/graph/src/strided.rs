//! A tensor's shape with its strides, as in PyTorch. Transposes, slices, broadcasts and most
//! reshapes change only this.

use std::cmp::Reverse;

use trainer_core::MAX_AXES;

use crate::{Axis, View};

/// `[n, c, h, w]` lies as `[n, h, w, c]`. An *order* lists dimensions from the outermost in memory.
pub(crate) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

pub(crate) fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided {
    pub offset: usize,
    rank: usize,
    axes: [Axis; MAX_AXES],
}

impl Strided {
    pub fn new(offset: usize, given: impl IntoIterator<Item = Axis>) -> Self {
        let mut this = Self { offset, rank: 0, axes: [Axis::new(1, 0); MAX_AXES] };
        for axis in given {
            this.axes[this.rank] = axis;
            this.rank += 1;
        }
        this
    }

    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        let mut this = Self::new(0, shape.iter().map(|&size| Axis::new(size, 0)));
        order.iter().rev().fold(1, |stride, &axis| {
            this.axes[axis].stride = stride as isize;
            stride * shape[axis].max(1)
        });
        this
    }

    pub fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, &row_major(shape.len()))
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes[..self.rank]
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self, axis: usize) -> usize {
        self.axes()[axis].count
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes().iter().map(|axis| axis.count).collect()
    }

    pub fn count(&self) -> usize {
        self.axes().iter().map(|axis| axis.count).product()
    }

    /// Whether its elements differ along a dimension.
    pub fn varies(&self, axis: usize) -> bool {
        self.axes[axis].count != 1 && self.axes[axis].stride != 0
    }

    /// The order in which it lies. Dimensions along which it does not vary keep their places.
    pub fn order(&self) -> Vec<usize> {
        let places = Vec::from_iter((0..self.rank).filter(|&axis| self.varies(axis)));
        let (mut sorted, mut order) = (places.clone(), row_major(self.rank));
        sorted.sort_by_key(|&axis| Reverse(self.axes[axis].stride.unsigned_abs()));
        places.into_iter().zip(sorted).for_each(|(place, axis)| order[place] = axis);
        order
    }

    pub fn view(&self, order: &[usize]) -> View {
        View::new(self.offset, order.iter().map(|&axis| self.axes[axis]))
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self::new(self.offset, axes.iter().map(|&axis| self.axes[axis]))
    }

    pub fn sliced(mut self, axis: usize, start: usize, count: usize, step: isize) -> Self {
        let stride = self.axes[axis].stride;
        if count > 0 {
            self.offset = self.offset.wrapping_add_signed(start as isize * stride);
        }
        self.axes[axis] = Axis { count, stride: stride * if count > 1 { step } else { 1 } };
        self
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut this = Self::new(self.offset, shape.iter().map(|&size| Axis::new(size, 0)));
        let pairs = this.axes[..shape.len()].iter_mut().rev().zip(self.axes().iter().rev());
        pairs.filter(|(_, own)| own.count != 1).for_each(|(axis, own)| *axis = *own);
        this
    }

    /// `None` where `torch.Tensor.view` would fail.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut this = Self::row_major(shape);
        if self.count() == 0 {
            return Some(this);
        }
        let mut runs = self.view(&row_major(self.rank)).axes().to_vec();
        let mut run = runs.pop()?;
        for axis in this.axes[..shape.len()].iter_mut().rev() {
            if run.count == 1 && axis.count > 1 {
                run = runs.pop()?;
            }
            if run.count % axis.count != 0 {
                return None;
            }
            axis.stride = run.stride;
            run = Axis { count: run.count / axis.count, stride: run.stride * axis.count as isize };
        }
        Some(Self { offset: self.offset, ..this })
    }
}

/// Broadcasts operands together, and gives their common shape. A dimension along which none of them
/// varies is left at one element, since all its results would be alike.
pub(crate) fn broadcast_together(operands: &mut [Strided]) -> Vec<usize> {
    let mut shape = vec![1; operands.iter().map(Strided::rank).max().unwrap_or(0)];
    for operand in &*operands {
        let pairs = shape.iter_mut().rev().zip(operand.axes().iter().rev());
        pairs.filter(|(_, own)| own.count != 1).for_each(|(size, own)| *size = own.count);
    }
    operands.iter_mut().for_each(|operand| *operand = operand.broadcast(&shape));
    for axis in (0..shape.len()).filter(|&axis| shape[axis] > 1) {
        if !operands.iter().any(|operand| operand.varies(axis)) {
            operands.iter_mut().for_each(|operand| *operand = operand.sliced(axis, 0, 1, 1));
        }
    }
    shape
}

#[cfg(test)]
mod tests {
    use trainer_core::Key;

    use super::*;

    fn places(strided: &Strided) -> Vec<usize> {
        strided.view(&row_major(strided.rank())).places().collect()
    }

    #[test]
    fn a_reshape_that_is_a_view_visits_the_same_elements() {
        let (mut random, mut views) = (Key(1).stream(), 0);
        let shapes: [&[usize]; 6] = [&[24], &[6, 4], &[2, 12], &[2, 1, 3, 2, 2], &[4, 6], &[3, 8]];
        for _ in 0..200 {
            let mut order = row_major(3);
            order.swap(random.below(3) as usize, random.below(3) as usize);
            let mut x = Strided::dense(&[2, 3, 4], &order);
            if random.chance(0.3) {
                x = x.sliced(1, 2, 3, -1);
            }
            for y in shapes.iter().filter_map(|shape| x.reshaped(shape)) {
                assert_eq!(places(&y), places(&x));
                views += 1;
            }
        }
        assert!((300..900).contains(&views), "{views}");
    }
}
