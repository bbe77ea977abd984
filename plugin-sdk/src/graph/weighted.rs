//! The operations that layers are made of. [`nn`](super::nn) also declares their variables.

use trainer_core::op::{Op, Pool};

use super::Value;
use crate::Result;

/// A convolution's stride, padding, dilation and groups. Pairs are `[vertical, horizontal]`; in three
/// dimensions, depth comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution<const N: usize = 2> {
    /// The kernel's stride.
    pub stride: [usize; N],
    /// Zeros added on each side.
    pub padding: [usize; N],
    /// The spacing between kernel elements.
    pub dilation: [usize; N],
    /// The number of groups of channels that do not mix.
    pub groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl Convolution {
    /// A stride of 1, with this padding on all four sides.
    pub fn padded(padding: usize) -> Self {
        Self { padding: [padding; 2], ..Self::default() }
    }
}

/// The kernel size, stride and padding of a pooling, in the order of a [`Convolution`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window<const N: usize = 2> {
    /// Its size.
    pub size: [usize; N],
    /// Its stride.
    pub stride: [usize; N],
    /// Added on each side: zeros in an average, and never the largest in a maximum.
    pub padding: [usize; N],
}

impl Window {
    /// Squares that tile the image without overlap.
    pub fn square(size: usize) -> Self {
        Self { size: [size; 2], stride: [size; 2], padding: [0; 2] }
    }
}

impl Value<'_> {
    /// `[.., m, k]` by `[.., k, n]`; the leading axes broadcast.
    pub fn matmul(self, other: Self) -> Result<Self> {
        self.graph.apply(Op::Matmul, &[self, other])
    }

    /// `[.., in]` by a weight `[out, in]`, plus a bias `[out]`.
    pub fn linear(self, weight: Self, bias: Option<Self>) -> Result<Self> {
        self.graph.apply(Op::Linear, &[&[self, weight], bias.as_slice()].concat())
    }

    /// `[n, in, h, w]` by a weight `[out, in / groups, kh, kw]`, plus a bias `[out]`.
    pub fn conv2d(self, weight: Self, bias: Option<Self>, how: Convolution) -> Result<Self> {
        let Convolution { stride, padding, dilation, groups } = how;
        let op = Op::Conv2d { stride, padding, dilation, groups };
        self.graph.apply(op, &[&[self, weight], bias.as_slice()].concat())
    }

    /// `[n, in, d, h, w]` by a weight `[out, in / groups, kd, kh, kw]`, plus a bias `[out]`.
    pub fn conv3d(self, weight: Self, bias: Option<Self>, how: Convolution<3>) -> Result<Self> {
        let Convolution { stride, padding, dilation, groups } = how;
        let op = Op::Conv3d { stride, padding, dilation, groups };
        self.graph.apply(op, &[&[self, weight], bias.as_slice()].concat())
    }

    /// Transposed convolution of `[n, in, h, w]` by a weight `[in, out / groups, kh, kw]`, plus a
    /// bias `[out]`. The padding is cut from the result, which then gains `output_padding` at its
    /// end.
    pub fn conv_transpose2d(
        self,
        weight: Self,
        bias: Option<Self>,
        how: Convolution,
        output_padding: [usize; 2],
    ) -> Result<Self> {
        let Convolution { stride, padding, dilation, groups } = how;
        let op = Op::ConvTranspose2d { stride, padding, output_padding, dilation, groups };
        self.graph.apply(op, &[&[self, weight], bias.as_slice()].concat())
    }

    /// `F.max_pool2d` of `[n, c, h, w]`.
    pub fn max_pool2d(self, window: Window) -> Result<Self> {
        self.pool2d(Pool::Max, window)
    }

    /// `F.avg_pool2d` of `[n, c, h, w]`.
    pub fn avg_pool2d(self, window: Window) -> Result<Self> {
        self.pool2d(Pool::Average, window)
    }

    /// `F.max_pool3d` of `[n, c, d, h, w]`.
    pub fn max_pool3d(self, Window { size, stride, padding }: Window<3>) -> Result<Self> {
        self.apply(Op::Pool3d { function: Pool::Max, size, stride, padding })
    }

    /// `F.avg_pool3d` of `[n, c, d, h, w]`.
    pub fn avg_pool3d(self, Window { size, stride, padding }: Window<3>) -> Result<Self> {
        self.apply(Op::Pool3d { function: Pool::Average, size, stride, padding })
    }

    /// Normalises each channel of `[n, c, ..]` by the given mean and variance, or else by its own.
    pub fn batch_norm(
        self,
        weight: Self,
        bias: Self,
        statistics: Option<[Self; 2]>,
        epsilon: f32,
    ) -> Result<Self> {
        let inputs = [&[self, weight, bias], statistics.as_slice().as_flattened()].concat();
        self.graph.apply(Op::BatchNorm { epsilon }, &inputs)
    }

    /// Normalises the last axis, then scales and shifts it.
    pub fn layer_norm(self, weight: Self, bias: Self, epsilon: f32) -> Result<Self> {
        self.graph.apply(Op::LayerNorm { epsilon }, &[self, weight, bias])
    }

    /// Scaled dot-product attention of these queries `[.., q, d]` to keys and values `[.., k, d]`.
    /// If `causal`, no query sees a later key.
    pub fn attention(self, keys: Self, values: Self, causal: bool) -> Result<Self> {
        self.graph.apply(Op::Attention { causal }, &[self, keys, values])
    }

    fn pool2d(self, function: Pool, Window { size, stride, padding }: Window) -> Result<Self> {
        self.apply(Op::Pool2d { function, size, stride, padding })
    }
}
