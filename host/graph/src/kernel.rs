//! All that a device has to implement.
//!
//! Kernels read and write flat buffers and carry their own geometry, so a reshape is nothing.
//! Images lie channels-last, `[batch, height, width, channels]`; weights lie as PyTorch has them.

use trainer_core::op::{Binary, Compare, Distribution, Pool, Unary};

use crate::{Axis, View};

/// A function from input buffers to one output buffer, all of which it writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// The view of the input.
    Copy(View),
    /// The first input in this view of the output, and the second, a scalar, everywhere else.
    Place(View),
    /// Each input has this many rows, which are joined end to end.
    Concat {
        rows: usize,
    },

    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Of a condition, the value where it holds, and the value where it does not.
    Select,
    Cast,
    /// Of the output's gradient and the output.
    ReluGradient,
    Gelu {
        approximate: bool,
    },
    /// Of the output's gradient and the input.
    GeluGradient {
        approximate: bool,
    },
    /// Element `i` is number `i` of `key.at(stream)`.
    Random {
        distribution: Distribution,
        stream: u64,
    },

    Reduce(Fold, Lines),
    Argmax(Lines),
    Softmax {
        log: bool,
        lines: Lines,
    },

    /// Of the input, the weight and the bias.
    LayerNorm(Rows),
    /// The input's, of the output's gradient, the input and the weight.
    LayerNormGradient(Rows),
    /// Of the output's gradient and the input. It gives a row for each [`Rows::GROUP`] of theirs,
    /// and those add up to the weight's gradient.
    LayerNormWeightGradient(Rows),

    /// Of values and indices. An index that is out of range is an error.
    Gather(Lookup),
    /// The gradient of `Gather`, of the output's gradient and the indices.
    ScatterAdd(Lookup),

    /// Of the two operands, and optionally a bias for each column.
    Matmul(Matmul),
    /// Of queries, keys and values.
    Attention(Heads),
    /// Of the output's gradient, queries, keys and values. It gives their three gradients, end to
    /// end, and computes the scores again.
    AttentionGradient(Heads),
    /// Of the images, the weight, and optionally a bias.
    Conv(Convolution),
    /// Of the output's gradient and the weight. It is the transposed convolution too.
    ConvInputGradient(Convolution),
    /// Of the output's gradient and the images.
    ConvWeightGradient(Convolution),
    Pool(Pool, Windows),
    /// Of the output's gradient, the images and the output. A window's first maximum wins.
    MaxPoolGradient(Windows),
    /// Of the output's gradient.
    AveragePoolGradient(Windows),
}

impl Kernel {
    /// Whether element `i` of its output follows from elements `i` of its inputs alone.
    pub(crate) fn is_elementwise(&self) -> bool {
        use Kernel::*;
        self.broadcasts()
            || matches!(self, Unary(_) | Cast | Gelu { .. } | GeluGradient { .. } | Random { .. })
    }

    /// Whether its inputs may be shorter than its output; see [`Buffer::run`](crate::Buffer::run).
    pub(crate) fn broadcasts(&self) -> bool {
        matches!(self, Self::Binary(_) | Self::Compare(_) | Self::Select | Self::ReluGradient)
    }

    /// The floats that a device may need outside the arena: for a padded copy of an input, or for
    /// some rows of attention's scores.
    pub fn scratch_floats(&self) -> usize {
        match self {
            Self::Conv(conv) | Self::ConvWeightGradient(conv) => {
                let Windows { batch, image, channels, padding, .. } = conv.windows;
                padded_floats(batch, image, channels, padding.map(|each| [each; 2]))
            }
            Self::ConvInputGradient(conv) => {
                let Windows { batch, output, .. } = conv.windows;
                padded_floats(batch, output, conv.filters, conv.gradient_margins())
            }
            Self::Attention(heads) | Self::AttentionGradient(heads) => {
                2 * heads.queries.clamp(32, 64) * heads.keys
            }
            _ => 0,
        }
    }
}

fn padded_floats(
    batch: usize,
    image: [usize; 2],
    channels: usize,
    margins: [[usize; 2]; 2],
) -> usize {
    if margins == [[0; 2]; 2] {
        return 0;
    }
    let [height, width] = [0, 1].map(|axis| margins[axis][0] + image[axis] + margins[axis][1]);
    [height, width, channels].into_iter().fold(batch, usize::saturating_mul)
}

/// How a reduction joins two numbers. NaN wins a maximum and a minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Sum,
    Max,
    Min,
}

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

    /// Repeats a number for each line all along that line.
    pub(crate) fn spread(self) -> View {
        let Self { outer, length, inner } = self;
        View::new(0, [Axis::new(outer, inner), Axis::new(length, 0), Axis::new(inner, 1)])
    }
}

/// `count` rows of `width`, each of which is normalized by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub count: usize,
    pub width: usize,
    /// The bits of a float, which could not be hashed.
    epsilon: u32,
}

impl Rows {
    pub const GROUP: usize = 16;

    pub(crate) fn new(count: usize, width: usize, epsilon: f32) -> Self {
        Self { count, width, epsilon: epsilon.to_bits() }
    }

    pub fn epsilon(self) -> f32 {
        f32::from_bits(self.epsilon)
    }

    pub fn groups(self) -> usize {
        self.count.div_ceil(Self::GROUP)
    }
}

/// `picks` elements out of each line: `[outer, picks, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub lines: Lines,
    pub picks: usize,
    /// All lines share `picks` indices. Otherwise there is an index for each element picked.
    pub shared: bool,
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
}

/// `count` attention heads, each with queries `[queries, width]`, and keys and values `[keys, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub count: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    /// Query `i` sees keys `0..=i`.
    pub causal: bool,
}

impl Heads {
    /// The factor of every score.
    pub fn scale(self) -> f32 {
        (self.width as f64).sqrt().recip() as f32
    }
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
