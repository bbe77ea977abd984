//! All that a device has to implement.
//!
//! Kernels read and write flat buffers, and carry their own geometry. Images lie channels-last,
//! `[batch, height, width, channels]`. A kernel's activations are all float32 or all bfloat16.

mod attention;
mod chain;
mod describe;
mod geometry;

use trainer_core::op::Pool;

pub use self::attention::{Attention, Dropout, Mask, Strides};
pub use self::chain::{Chain, Fold, Function, Link, Operand, uniform};
pub use self::geometry::{
    Convolution, Lines, Logits, Lookup, Matmul, Ranking, Regions, Rows, Suppression, Windows,
};
use crate::View;

/// A function from input buffers to output buffers, all of which it writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Chain(Chain),
    /// The first input in this view of the output, and the second, a scalar, everywhere else.
    Place(View),
    /// Each input has this many rows, which are joined end to end.
    Concat {
        rows: usize,
    },

    /// Of float32.
    Argmax(Lines),
    /// Of float32. It gives indices.
    TopK(Ranking),
    /// Of float32.
    Softmax {
        log: bool,
        lines: Lines,
    },

    /// Of the input, a float32 weight, and optionally a float32 bias.
    LayerNorm(Rows),
    /// Of the output's gradient, the input, the weight, and optionally an addend for the result. It
    /// gives the input's gradient, and two float32 rows for each [`Rows::GROUP`] of rows, which add
    /// up to the gradients of the weight and the bias.
    LayerNormGradient(Rows),

    /// Of values and indices. An index that is out of range is an error.
    Gather(Lookup),
    /// Adds the gradient of `Gather` to its output, of a float32 gradient and the indices.
    ScatterAdd(Lookup),

    /// Of the two operands, and optionally a bias for each column. The result may be float32
    /// whatever they are.
    Matmul(Matmul),
    /// Of queries, keys, values and any mask. It gives the output, and a float32 for each query,
    /// in which the device may keep what it likes for the gradient.
    Attention(Attention),
    /// Of queries, keys and values, the two results of `Attention`, the output's gradient and any
    /// mask. It gives the three gradients, in one buffer or in three.
    AttentionGradient(Attention),
    /// Of logits and a class for each row. For each row it gives the class's log-probability with
    /// the sum of all of them, and the likeliest class.
    CrossEntropy(Logits),
    /// Of the classes, and the gradient of the pairs. Its first output holds the logits, which it
    /// turns into their gradient. The others are those of `CrossEntropy`.
    CrossEntropyGradient(Logits),

    /// Of the images, the weight, and optionally a float32 bias.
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

    /// Of the images, float32 boxes and their mask.
    RoiAlign(Regions),
    /// Of the output's gradient, the boxes and their mask.
    RoiAlignGradient(Regions),
    /// Of float32 boxes and their mask.
    Nms(Suppression),
}

impl Kernel {
    /// Whether it reads its first output before it writes it.
    pub fn updates_output(&self) -> bool {
        match self {
            Self::Matmul(product) => product.accumulates,
            other => matches!(other, Self::ScatterAdd(_) | Self::CrossEntropyGradient(_)),
        }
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
            Self::Attention(it) | Self::AttentionGradient(it) => {
                2 * (it.queries.clamp(32, 64) + it.width + it.value_width) * it.keys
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
