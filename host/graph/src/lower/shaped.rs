//! A graph's tensors as they lie on the tape.

use crate::tape::{Tape, Value};
use crate::{Axis, View};

/// The order in which a tensor's dimensions lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    RowMajor,
    /// `[n, c, h, w]` lies as `[n, h, w, c]`.
    ChannelsLast,
}

impl Order {
    /// Something given for each dimension, from the outermost dimension in memory to the innermost.
    pub fn stored<T: Copy>(self, axes: &[T]) -> Vec<T> {
        match self {
            Self::RowMajor => axes.to_vec(),
            Self::ChannelsLast => [0, 2, 3, 1].map(|axis| axes[axis]).to_vec(),
        }
    }

    /// Where a dimension comes in memory.
    pub fn position(self, axis: usize) -> usize {
        match self {
            Self::RowMajor => axis,
            Self::ChannelsLast => [0, 3, 1, 2][axis],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Shaped {
    pub value: Value,
    pub shape: Vec<usize>,
    pub order: Order,
}

impl Shaped {
    pub fn new(value: Value, shape: &[usize], order: Order) -> Self {
        Self { value, shape: shape.to_vec(), order }
    }

    /// Another buffer of the same shape and order.
    pub fn with(&self, value: Value) -> Self {
        Self::new(value, &self.shape, self.order)
    }

    /// Each dimension with its stride in memory.
    pub fn axes(&self) -> Vec<Axis> {
        let stored = self.order.stored(&self.shape);
        let stride = |axis| stored[self.order.position(axis) + 1..].iter().product();
        self.shape.iter().enumerate().map(|(axis, &size)| Axis::new(size, stride(axis))).collect()
    }

    /// The elements broadcast to `shape` and laid out in `order`. The tape makes each such twin
    /// once, and none if the elements lie that way already.
    pub fn arranged(&self, tape: &mut Tape, shape: &[usize], order: Order) -> Value {
        let mut axes: Vec<_> = shape.iter().map(|&size| Axis::new(size, 0)).collect();
        for (axis, own) in axes.iter_mut().rev().zip(self.axes().into_iter().rev()) {
            if own.count != 1 {
                *axis = own;
            }
        }
        tape.copy(self.value, View::new(0, order.stored(&axes)))
    }

    pub fn in_order(&self, tape: &mut Tape, order: Order) -> Value {
        self.arranged(tape, &self.shape, order)
    }

    pub fn row_major(&self, tape: &mut Tape) -> Value {
        self.in_order(tape, Order::RowMajor)
    }
}
