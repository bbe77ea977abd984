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

    /// At least one.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product()
    }

    /// Whether it visits a buffer of `count` elements in order.
    pub fn is_whole(&self, count: usize) -> bool {
        self.offset == 0 && self.axes == [Axis::new(count, 1)]
    }

    /// The dimension along which neighbours in the walk lie.
    pub fn innermost(&self) -> Axis {
        self.axes[self.axes.len() - 1]
    }

    /// How many different elements it visits.
    pub fn distinct(&self) -> usize {
        self.axes.iter().filter(|axis| axis.stride != 0).map(|axis| axis.count).product()
    }

    /// Where each element lies, in order.
    pub fn places(self) -> impl Iterator<Item = usize> {
        (0..self.count()).map(move |mut nth| {
            self.axes.iter().rev().fold(self.offset, |place, axis| {
                let step = (nth % axis.count) as isize * axis.stride;
                nth /= axis.count;
                place.wrapping_add_signed(step)
            })
        })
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
}
