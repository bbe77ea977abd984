//! The geometry of attention, which reads and writes its tensors where they lie.

use crate::Float;

/// `dropout(softmax(mask(scale * queries · keysᵀ))) · values`, for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    /// Each serves `heads / key_heads` neighbouring heads.
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub value_width: usize,
    pub scale: Float,
    /// Query `i` sees keys `0..=i`.
    pub causal: bool,
    pub mask: Option<Mask>,
    pub dropout: Option<Dropout>,
    /// Of queries, keys, values, and the output and its gradient.
    pub strides: [Strides; 4],
    /// Of the gradients of queries, keys and values.
    pub gradient_strides: [Strides; 3],
}

impl Attention {
    /// Of queries, keys, values and the output.
    pub fn shapes(&self) -> [[usize; 4]; 4] {
        let Self { batch, heads, key_heads, queries, keys, width, value_width, .. } = *self;
        [
            [batch, heads, queries, width],
            [batch, key_heads, keys, width],
            [batch, key_heads, keys, value_width],
            [batch, heads, queries, value_width],
        ]
    }
}

/// Where the rows of a tensor `[batch, head, row, _]` start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Strides {
    pub offset: usize,
    pub batch: usize,
    pub head: usize,
    pub row: usize,
}

impl Strides {
    pub fn at(self, batch: usize, head: usize, row: usize) -> usize {
        self.offset + batch * self.batch + head * self.head + row * self.row
    }
}

/// A float32 for each score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mask {
    pub strides: Strides,
    pub key_stride: usize,
    /// Whether it takes a score's place wherever it is not zero, or is added to it.
    pub replaces: bool,
    /// Whether a query whose scores are all -∞ gives zeros, as in PyTorch's fused attention, or NaN.
    pub allows_empty_rows: bool,
}

/// A weight is kept if its [`uniform`](crate::uniform) of `key.at(stream)`, counted in row-major order
/// modulo 2³², is at least `probability`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dropout {
    pub probability: Float,
    pub stream: u64,
}
