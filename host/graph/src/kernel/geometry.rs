//! The sizes that kernels carry.

use crate::Float;

/// A buffer seen as `[outer, length, inner]`: lines along the middle dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lines {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl Lines {
    pub(crate) fn along(shape: &[usize], axis: usize) -> Self {
        Self {
            outer: shape[..axis].iter().product(),
            length: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The number of lines.
    pub fn count(self) -> usize {
        self.outer * self.inner
    }
}

/// `count` rows of `width`, each of which is normalized by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub count: usize,
    pub width: usize,
    pub epsilon: Float,
    /// Whether the mean is taken off first. Without that, it is RMS norm.
    pub centred: bool,
}

impl Rows {
    pub const GROUP: usize = 32;

    pub fn groups(self) -> usize {
        self.count.div_ceil(Self::GROUP)
    }
}

/// `rows` of `width`, in each of which the first `classes` count. The rest get a gradient of zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Logits {
    pub rows: usize,
    pub width: usize,
    pub classes: usize,
}

/// `picks` elements out of each line: `[outer, picks, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub lines: Lines,
    pub picks: usize,
    /// All lines share `picks` indices. Otherwise there is an index for each element picked.
    pub shared: bool,
}

/// The first `count` of each of `rows` of `length`, in falling or else rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ranking {
    pub rows: usize,
    pub length: usize,
    pub count: usize,
    pub largest: bool,
}

/// `rows` of `boxes`, in each of which boxes suppress later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Suppression {
    pub rows: usize,
    pub boxes: usize,
    pub threshold: Float,
}

/// `boxes` on each image, each pooled to `size`, channels-last. Each pair is for height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Regions {
    pub batch: usize,
    pub channels: usize,
    pub image: [usize; 2],
    pub boxes: usize,
    pub size: [usize; 2],
    pub scale: Float,
    pub sampling_ratio: usize,
    pub aligned: bool,
}

/// `batch` matmuls of `[rows, depth]` by `[depth, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub batch: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    /// Whether the left and the right operand are stored transposed.
    pub transposed: [bool; 2],
    /// Whether the product is added to what the output holds. Then there is no bias.
    pub accumulates: bool,
}

/// Windows that slide over images. Each pair is for height and width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Windows {
    pub batch: usize,
    pub channels: usize,
    pub image: [usize; 2],
    pub output: [usize; 2],
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub windows: Windows,
    /// The output's channels.
    pub filters: usize,
    pub dilation: [usize; 2],
    pub groups: usize,
    /// Whether the weight lies as `[filters, height, width, channels]`, or as PyTorch has it.
    pub channels_last_weight: bool,
}

impl Convolution {
    /// For each dimension, the zeros before and after the output's gradient that let every pixel of
    /// the input find a window under each of its taps.
    pub fn gradient_margins(&self) -> [[usize; 2]; 2] {
        let Windows { image, output, size, stride, padding, .. } = self.windows;
        [0, 1].map(|axis| {
            let reach = (size[axis] - 1) * self.dilation[axis];
            let last = (image[axis] - 1 + padding[axis]) / stride[axis];
            let before = reach.saturating_sub(padding[axis]) / stride[axis];
            [before, (last + 1).saturating_sub(output[axis])]
        })
    }
}
