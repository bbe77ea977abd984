//! The operations that a graph may use. Each means what PyTorch's operation of that name means.

use serde::{Deserialize, Serialize};

use crate::DType;

/// An operation with its attributes. Its JSON form is part of the plugin contract.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    Unary {
        function: Unary,
    },
    /// Two inputs of one type, broadcast together.
    Binary {
        function: Binary,
    },
    Compare {
        function: Compare,
    },
    /// Condition, value where it is not 0, value where it is.
    Select,
    Cast {
        to: DType,
    },
    StopGradient,

    Reduce {
        function: Reduce,
        axes: Vec<usize>,
        keep_axes: bool,
    },
    /// The first place of the largest value.
    Argmax {
        axis: usize,
    },
    Softmax {
        axis: usize,
    },
    LogSoftmax {
        axis: usize,
    },

    Reshape {
        shape: Vec<usize>,
    },
    Permute {
        axes: Vec<usize>,
    },
    Broadcast {
        shape: Vec<usize>,
    },
    /// `count` elements from `start`, `step` apart. A negative step runs backward.
    Slice {
        axis: usize,
        start: usize,
        count: usize,
        step: isize,
    },
    Concat {
        axis: usize,
    },
    Pad {
        axis: usize,
        before: usize,
        after: usize,
        value: f32,
    },
    /// Values and int64 indices with as many axes: `torch.gather`.
    Gather {
        axis: usize,
    },
    /// Values and int64 indices of any shape, which replaces the axis: an embedding look-up.
    Take {
        axis: usize,
    },

    /// `[.., m, k]` by `[.., k, n]`; the leading axes broadcast.
    Matmul,
    /// Input `[.., in]`, weight `[out, in]`, and optionally bias `[out]`.
    Linear,
    /// Input `[n, in, h, w]`, weight `[out, in / groups, kh, kw]`, and optionally bias `[out]`.
    Conv2d {
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
        groups: usize,
    },
    /// Padding counts as zeros in an average, and never wins a maximum.
    Pool2d {
        function: Pool,
        size: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
    },
    /// Input `[n, c, ..]`, weight and bias; then mean and variance, or else the input's own are used.
    BatchNorm {
        epsilon: f32,
    },
    /// Over the last axis: input `[.., features]`, then weight and bias `[features]`.
    LayerNorm {
        epsilon: f32,
    },
    /// By the error function, or else by its approximation with `tanh`.
    Gelu {
        approximate: bool,
    },
    /// `scaled_dot_product_attention` of queries `[.., q, d]`, and keys and values `[.., k, d]`.
    /// If causal, query `i` sees keys `0..=i`. The scores are not kept for the backward pass.
    Attention {
        causal: bool,
    },
    /// Zeroes each element with this probability and scales the rest, in any mode.
    Dropout {
        probability: f32,
    },
    /// Fresh numbers for each micro-batch.
    Random {
        distribution: Distribution,
        shape: Vec<usize>,
    },
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident { $($(#[$case_doc:meta])* $case:ident),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($(#[$case_doc])* $case),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$case),*];
        }
    )*};
}

functions! {
    /// Functions of float32.
    Unary { Neg, Abs, Sign, Floor, Exp, Log, Sqrt, Sin, Cos, Erf, Tanh, Sigmoid, Softplus, Relu }
    /// `Div` and `Pow` take float32 alone; integers wrap around.
    Binary { Add, Sub, Mul, Div, Pow, Maximum, Minimum }
    Compare { Eq, Ne, Lt, Le, Gt, Ge }
    /// Reductions of float32.
    Reduce {
        Sum, Mean, Max, Min,
        /// The mean squared deviation, without Bessel's correction.
        Variance
    }
    Pool { Max, Average }
    Distribution {
        /// On [0, 1).
        Uniform,
        Normal
    }
}
