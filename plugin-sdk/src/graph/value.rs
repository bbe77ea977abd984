//! A handle to a node, and the operations that take it alone.

use std::fmt;

use trainer_core::op::{Op, Reduce, Unary};

use super::Graph;
use crate::{DType, Result, Tensor, TensorType, ensure};

/// A tensor in a [`Graph`]. Its methods mean what PyTorch's of the same name mean, and a negative
/// axis counts from the end.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub(super) graph: &'g Graph,
    pub(super) node: usize,
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}: {}", self.node, self.tensor_type())
    }
}

macro_rules! unary {
    ($($method:ident: $function:ident),*) => {$(
        #[doc = concat!("`", stringify!($method), "` of each element.")]
        pub fn $method(self) -> Result<Self> {
            self.apply(Op::Unary { function: Unary::$function })
        }
    )*};
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $method:ident: $function:ident),*) => {$(
        $(#[$doc])*
        pub fn $method(self, axes: &[isize]) -> Result<Self> {
            self.reduce(Reduce::$function, axes, false)
        }
    )*};
}

impl<'g> Value<'g> {
    /// The graph that holds it.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// Its element type and shape.
    pub fn tensor_type(self) -> TensorType {
        self.graph.checked.borrow().types()[self.node].clone()
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.tensor_type().dtype
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.tensor_type().shape
    }

    /// The number of elements.
    pub fn count(self) -> usize {
        self.tensor_type().count()
    }

    /// The size of one axis.
    pub fn size(self, axis: isize) -> Result<usize> {
        Ok(self.shape()[self.axis(axis)?])
    }

    /// An axis counted from the start.
    pub fn axis(self, axis: isize) -> Result<usize> {
        let shape = self.shape();
        let from_start = if axis < 0 { axis + shape.len() as isize } else { axis } as usize;
        ensure!(from_start < shape.len(), "shape {shape:?} has no dimension {axis}");
        Ok(from_start)
    }

    unary! {
        abs: Abs, sign: Sign, floor: Floor, exp: Exp, log: Log, sqrt: Sqrt, sin: Sin, cos: Cos,
        erf: Erf, tanh: Tanh, sigmoid: Sigmoid, softplus: Softplus, relu: Relu
    }

    /// `gelu` of each element; if `approximate`, by the formula with `tanh`.
    pub fn gelu(self, approximate: bool) -> Result<Self> {
        self.apply(Op::Gelu { approximate })
    }

    /// Converts the elements, unless they have that type already.
    pub fn cast(self, to: DType) -> Result<Self> {
        if self.dtype() == to { Ok(self) } else { self.apply(Op::Cast { to }) }
    }

    /// Casts to float32.
    pub fn float(self) -> Result<Self> {
        self.cast(DType::Float32)
    }

    /// The same value, through which no gradient flows: PyTorch's `detach`.
    pub fn stop_gradient(self) -> Result<Self> {
        self.apply(Op::StopGradient)
    }

    /// Zeroes elements at random in every mode. [`nn::dropout`](super::nn::dropout) does so only
    /// in training.
    pub fn dropout(self, probability: f32) -> Result<Self> {
        self.apply(Op::Dropout { probability })
    }

    /// Any reduction. With `keep_axes`, each reduced axis stays, with a size of 1.
    pub fn reduce(self, function: Reduce, axes: &[isize], keep_axes: bool) -> Result<Self> {
        self.apply(Op::Reduce { function, axes: self.axes(axes)?, keep_axes })
    }

    reductions! {
        /// The sum over these axes.
        sum: Sum,
        /// The mean over these axes.
        mean: Mean,
        /// The largest value over these axes.
        max: Max,
        /// The smallest value over these axes.
        min: Min,
        /// The variance over these axes, without Bessel's correction.
        variance: Variance
    }

    /// The sum of all elements, as a scalar.
    pub fn sum_all(self) -> Result<Self> {
        self.sum_from(0)
    }

    /// The sum over every axis but the first: one number a sample.
    pub fn sum_per_sample(self) -> Result<Self> {
        self.sum_from(1)
    }

    /// The first index of the largest value along an axis, as int64.
    pub fn argmax(self, axis: isize) -> Result<Self> {
        self.apply(Op::Argmax { axis: self.axis(axis)? })
    }

    /// Int64 classes as float32 rows along a new last axis, each with a 1 at its class. One outside
    /// `0..classes`, such as [`Field::NO_CLASS`](crate::Field::NO_CLASS), gives a row of zeros.
    pub fn one_hot(self, classes: usize) -> Result<Self> {
        let all = self.graph.constant(Tensor::vector((0..classes as i64).collect()))?;
        self.unsqueeze(-1)?.eq(all)?.float()
    }

    /// Probabilities along an axis.
    pub fn softmax(self, axis: isize) -> Result<Self> {
        self.apply(Op::Softmax { axis: self.axis(axis)? })
    }

    /// The logarithm of [`softmax`](Self::softmax), computed stably.
    pub fn log_softmax(self, axis: isize) -> Result<Self> {
        self.apply(Op::LogSoftmax { axis: self.axis(axis)? })
    }

    pub(super) fn apply(self, op: Op) -> Result<Self> {
        self.graph.apply(op, &[self])
    }

    pub(super) fn axes(self, axes: &[isize]) -> Result<Vec<usize>> {
        axes.iter().map(|&axis| self.axis(axis)).collect()
    }

    fn sum_from(self, first: isize) -> Result<Self> {
        let axes: Vec<_> = (first..self.shape().len() as isize).collect();
        if axes.is_empty() { Ok(self) } else { self.sum(&axes) }
    }
}
