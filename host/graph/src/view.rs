//! Strided walks over flat buffers.

/// `count` steps, `stride` elements apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub count: usize,
    pub stride: isize,
}

impl Axis {
    pub fn new(count: usize, stride: usize) -> Self {
        Self { count, stride: stride as isize }
    }
}

/// Some of a buffer's elements, in an order. Two views of the same walk are equal: dimensions of
/// one element are dropped, and those that continue each other are merged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    offset: usize,
    axes: Vec<Axis>,
}

impl View {
    /// The walk from `offset` along these dimensions, the outermost first.
    pub fn new(offset: usize, given: impl IntoIterator<Item = Axis>) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for axis in given.into_iter().filter(|axis| axis.count != 1) {
            if axis.count == 0 {
                return Self { offset: 0, axes: vec![Axis::new(0, 1)] };
            }
            match axes.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.count as isize => {
                    *outer = Axis { count: outer.count * axis.count, stride: axis.stride };
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis::new(1, 1));
        }
        Self { offset, axes }
    }

    /// All of a buffer of `count` elements, in order.
    pub fn whole(count: usize) -> Self {
        Self::new(0, [Axis::new(count, 1)])
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    /// At least one, and no more than a tensor has.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product()
    }

    /// The view that undoes this one, if this visits each of `len` elements once, forward.
    pub(crate) fn inverse(&self, len: usize) -> Option<Self> {
        let inside = |at: usize| self.axes[at + 1..].iter().map(|axis| axis.count).product();
        let mut order: Vec<_> = (0..self.axes.len()).collect();
        order.sort_by_key(|&at| std::cmp::Reverse(self.axes[at].stride));
        let sorted = Self::new(self.offset, order.iter().map(|&at| self.axes[at]));
        let undoing = order.iter().map(|&at| Axis::new(self.axes[at].count, inside(at)));
        (sorted == Self::whole(len)).then(|| Self::new(0, undoing))
    }

    /// The `run` for which element `i` of this view is element `i / run % len` of a buffer of
    /// `len` elements, if there is one.
    pub(crate) fn run_of_repeat(&self, len: usize) -> Option<usize> {
        let run = self.axes.last().filter(|axis| axis.stride == 0).map_or(1, |axis| axis.count);
        let rounds = self.count().checked_div(run * len)?;
        let repeat = Self::new(0, [Axis::new(rounds, 0), Axis::new(len, 1), Axis::new(run, 0)]);
        (*self == repeat).then_some(run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view(axes: &[(usize, usize)]) -> View {
        View::new(0, axes.iter().map(|&(count, stride)| Axis::new(count, stride)))
    }

    #[test]
    fn moving_an_axis_of_one_changes_nothing() {
        assert_eq!(view(&[(2, 12), (3, 4), (4, 1), (1, 12)]), View::whole(24));
    }

    #[test]
    fn only_a_broadcast_around_the_whole_buffer_is_a_repeat() {
        assert_eq!(view(&[(6, 0)]).run_of_repeat(1), Some(6));
        assert_eq!(view(&[(2, 0), (3, 1)]).run_of_repeat(3), Some(1));
        assert_eq!(view(&[(2, 0), (3, 1), (5, 0)]).run_of_repeat(3), Some(5));
        assert_eq!(view(&[(2, 3), (5, 0), (3, 1)]).run_of_repeat(6), None);
        assert_eq!(view(&[(2, 0), (3, 1)]).run_of_repeat(6), None);
    }
}
