//! The operations that a graph may use. Each means what PyTorch's operation of that name means.

use serde::{Deserialize, Serialize};

use crate::DType;

/// An operation with its attributes. It has one result, and every attribute is required.
///
/// Axes count from 0 and are never negative, and pairs are `[vertical, horizontal]`. The JSON form
/// is part of the plugin contract, in every language: `op` holds the variant's name in snake case,
/// and the attributes stand beside it.
///
/// ```
/// # use trainer_core::TensorType;
/// # use trainer_core::op::Op;
/// let json = r#"{"op": "reduce", "function": "mean", "axes": [1], "keep_axes": false}"#;
/// let mean: Op = serde_json::from_str(json)?;
/// assert_eq!(mean.infer(&[&TensorType::float([32, 8])])?, TensorType::float([32]));
/// # trainer_core::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Op {
    /// A function of each element of one float32 input.
    Unary {
        /// Which function.
        function: Unary,
    },
    /// A function of two inputs of one type, broadcast together by NumPy's rule.
    Binary {
        /// Which function. The first input is its left side.
        function: Binary,
    },
    /// Compares two inputs of one type, broadcast together. It gives uint8: 1 if true, 0 if not.
    Compare {
        /// Which comparison. The first input is its left side.
        function: Compare,
    },
    /// `torch.where` of a uint8 condition, the value where it is not 0, and the value where it is.
    /// The two values have one type, and all three broadcast together.
    Select,
    /// Converts the elements of one input. Floats become integers by rounding toward zero.
    Cast {
        /// The result's type: `"float32"`, `"int64"` or `"uint8"`.
        to: DType,
    },
    /// One input as it is, through which no gradient flows: PyTorch's `detach`.
    StopGradient,

    /// Reduces some axes of one float32 input.
    Reduce {
        /// Which reduction. Only a sum may be taken over an empty axis.
        function: Reduce,
        /// The axes to reduce, each named once.
        axes: Vec<usize>,
        /// Whether they stay in the result, with a size of 1.
        keep_axes: bool,
    },
    /// The first index of the largest value of one float32 input, as int64.
    Argmax {
        /// The axis searched, which the result lacks.
        axis: usize,
    },
    /// The int64 indices of `torch.topk` of one float32 input, sorted. Equal values keep their
    /// order, and NaN is the largest. With the whole axis, it is a stable `argsort`.
    TopK {
        /// The axis searched.
        axis: usize,
        /// The number of indices, which is the axis's size in the result.
        count: usize,
        /// Whether the largest come first, or else the smallest.
        largest: bool,
    },
    /// Turns one float32 input into probabilities.
    Softmax {
        /// The axis along which they add up to 1.
        axis: usize,
    },
    /// The logarithm of the softmax of one float32 input, computed stably.
    LogSoftmax {
        /// The axis along which the probabilities add up to 1.
        axis: usize,
    },

    /// The elements of one input, in the same row-major order and another shape.
    Reshape {
        /// The result's shape, with as many elements. Every size is given: there is no -1.
        shape: Vec<usize>,
    },
    /// Reorders the axes of one input.
    Permute {
        /// For each axis of the result, the input's axis that it is.
        axes: Vec<usize>,
    },
    /// Repeats one input along its axes of size 1 and along new leading ones.
    Broadcast {
        /// The result's shape.
        shape: Vec<usize>,
    },
    /// Evenly spaced indices of one input, all of which must lie inside it.
    Slice {
        /// The axis that is cut.
        axis: usize,
        /// The first index.
        start: usize,
        /// The number of elements, which is the axis's size in the result.
        count: usize,
        /// The distance from one to the next; not 0. A negative step runs backward.
        step: isize,
    },
    /// Concatenates one or more inputs of one type, in order.
    Concat {
        /// The only axis on which their sizes may differ.
        axis: usize,
    },
    /// Pads one input at both ends with a constant.
    Pad {
        /// The axis that grows.
        axis: usize,
        /// The number of elements added at its start.
        before: usize,
        /// The number of elements added at its end.
        after: usize,
        /// The fill value.
        value: f32,
    },
    /// `torch.gather` of values and int64 indices. The result has the indices' shape.
    Gather {
        /// The axis that the indices count along, from 0. On all others the two shapes match.
        axis: usize,
    },
    /// Looks up values by int64 indices of any shape, as an embedding does.
    Take {
        /// The axis of the values that the indices count along, from 0. Their shape replaces it.
        axis: usize,
    },

    /// Float32 `[.., m, k]` by `[.., k, n]`, which gives `[.., m, n]`. The leading axes broadcast.
    Matmul,
    /// Float32 input `[.., in]`, weight `[out, in]`, and optionally bias `[out]`. It gives `[..,
    /// out]`.
    Linear,
    /// Float32 input `[n, in, h, w]`, weight `[out, in / groups, kh, kw]`, and optionally bias
    /// `[out]`. It gives `[n, out, rows, columns]`.
    Conv2d {
        /// The kernel's stride.
        stride: [usize; 2],
        /// The zeros added on each side.
        padding: [usize; 2],
        /// The spacing between kernel elements; 1 for a dense kernel.
        dilation: [usize; 2],
        /// The number of groups of channels that do not mix. It divides `in` and `out`.
        groups: usize,
    },
    /// As [`Op::Conv2d`], of an input `[n, in, d, h, w]` and a weight `[out, in / groups, kd, kh, kw]`.
    Conv3d {
        /// The kernel's stride, in depth first.
        stride: [usize; 3],
        /// The zeros added on each side.
        padding: [usize; 3],
        /// The spacing between kernel elements; 1 for a dense kernel.
        dilation: [usize; 3],
        /// The number of groups of channels that do not mix. It divides `in` and `out`.
        groups: usize,
    },
    /// Transposed convolution: the input gradient of [`Op::Conv2d`]. Float32 input `[n, in, h, w]`,
    /// weight `[in, out / groups, kh, kw]`, and optionally bias `[out]`.
    ConvTranspose2d {
        /// The stride of the convolution that this transposes.
        stride: [usize; 2],
        /// The rows and columns cut from each side of the result.
        padding: [usize; 2],
        /// The rows and columns that the result gains at its end; less than the stride.
        output_padding: [usize; 2],
        /// The spacing between kernel elements; 1 for a dense kernel.
        dilation: [usize; 2],
        /// The number of groups of channels that do not mix. It divides `in`.
        groups: usize,
    },
    /// `MaxPool2d` or `AvgPool2d` of one float32 input `[n, c, h, w]`.
    Pool2d {
        /// Max or average.
        function: Pool,
        /// The kernel size.
        size: [usize; 2],
        /// The kernel's stride.
        stride: [usize; 2],
        /// Added on each side, up to half the kernel size. It counts as zeros in an average, and
        /// never wins a maximum.
        padding: [usize; 2],
    },
    /// As [`Op::Pool2d`], of an input `[n, c, d, h, w]`.
    Pool3d {
        /// Max or average.
        function: Pool,
        /// The kernel size, in depth first.
        size: [usize; 3],
        /// The kernel's stride.
        stride: [usize; 3],
        /// Added on each side, up to half the kernel size.
        padding: [usize; 3],
    },
    /// torchvision's `roi_align` of float32 images `[n, c, h, w]`, float32 boxes `[n, k, 4]`, and
    /// optionally a uint8 mask `[n, k]`. It gives `[n, k, c, rows, columns]`, with zeros where the
    /// mask is 0. Boxes are left, top, right and bottom, and get no gradient.
    RoiAlign {
        /// The rows and columns of bins.
        size: [usize; 2],
        /// What a box is multiplied by, to be in the images' pixels.
        scale: f32,
        /// The points along each side of a bin, up to 64. With 0, it is one for each pixel.
        sampling_ratio: usize,
        /// Whether a pixel's centre is at a half, and not at a whole number.
        aligned: bool,
    },
    /// Non-maximum suppression of float32 boxes `[.., k, 4]`, the best first, and a uint8 mask
    /// `[.., k]` of those that take part. It gives the uint8 mask of those that are kept.
    Nms {
        /// A box is dropped if its IoU with a better one that is kept is above this.
        threshold: f32,
    },
    /// Normalises each channel of a float32 input `[n, c, ..]`, then applies a weight and a bias
    /// `[c]`. A mean and a variance `[c]` may follow as inputs; or else the input's own are used.
    BatchNorm {
        /// Added to the variance before its root is taken; above 0.
        epsilon: f32,
    },
    /// Normalises the last axis of a float32 input `[.., features]`, then applies a weight and a
    /// bias `[features]`.
    LayerNorm {
        /// Added to the variance before its root is taken; above 0.
        epsilon: f32,
    },
    /// `x` times the standard normal distribution function at `x`, for each element of one float32
    /// input.
    Gelu {
        /// Whether to use the formula with `tanh` in place of the error function.
        approximate: bool,
    },
    /// `scaled_dot_product_attention` of float32 queries `[.., q, d]`, keys `[.., k, d]` and values
    /// `[.., k, d]`. It gives `[.., q, d]`. The scores are not kept for the backward pass.
    Attention {
        /// Whether query `i` sees only keys `0..=i`.
        causal: bool,
    },
    /// Zeroes elements of one float32 input at random, and divides the rest by `1 - probability`.
    /// It acts in any mode, so leave it out of graphs that are not for training.
    Dropout {
        /// The probability that an element is zeroed, in `[0, 1)`.
        probability: f32,
    },
    /// Fresh float32 numbers for each micro-batch. It takes no inputs.
    Random {
        /// What they are drawn from.
        distribution: Distribution,
        /// The result's shape.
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
            /// Every variant, in the order of declaration.
            pub const ALL: &[Self] = &[$(Self::$case),*];
        }
    )*};
}

functions! {
    /// Functions of a float32 `x`.
    Unary {
        /// `-x`.
        Neg,
        /// `x` without its sign.
        Abs,
        /// -1, 0 or 1.
        Sign,
        /// The largest whole number that is not above `x`, still as float32.
        Floor,
        /// `e` to the power `x`.
        Exp,
        /// The natural logarithm.
        Log,
        /// The square root; NaN below 0.
        Sqrt,
        /// The sine of `x` radians.
        Sin,
        /// The cosine of `x` radians.
        Cos,
        /// The error function, from -1 to 1.
        Erf,
        /// The hyperbolic tangent, from -1 to 1.
        Tanh,
        /// `1 / (1 + exp(-x))`.
        Sigmoid,
        /// `log(1 + exp(x))`, and `x` itself above 20.
        Softplus,
        /// `max(x, 0)`.
        Relu
    }
    /// Functions of `a` and `b`. Integers wrap around.
    Binary {
        /// `a + b`.
        Add,
        /// `a - b`.
        Sub,
        /// `a * b`.
        Mul,
        /// `a / b`, of float32 alone.
        Div,
        /// `a` to the power `b`, of float32 alone.
        Pow,
        /// The larger, or NaN if either is.
        Maximum,
        /// The smaller, or NaN if either is.
        Minimum
    }
    /// Comparisons of `a` with `b`. Only `Ne` holds where either is NaN.
    Compare {
        /// `a == b`.
        Eq,
        /// `a != b`.
        Ne,
        /// `a < b`.
        Lt,
        /// `a <= b`.
        Le,
        /// `a > b`.
        Gt,
        /// `a >= b`.
        Ge
    }
    /// Reductions of float32.
    Reduce {
        /// The sum, which is 0 over an empty axis.
        Sum,
        /// The sum over the number of elements.
        Mean,
        /// The largest value; [`Op::Argmax`] gives its index.
        Max,
        /// The smallest value.
        Min,
        /// The mean squared deviation, without Bessel's correction.
        Variance
    }
    /// The reduction of [`Op::Pool2d`].
    Pool {
        /// The largest value.
        Max,
        /// The mean over the whole window, padding included.
        Average
    }
    /// What [`Op::Random`] draws from.
    Distribution {
        /// On [0, 1).
        Uniform,
        /// With mean 0 and standard deviation 1.
        Normal
    }
}
