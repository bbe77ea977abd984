//! The three passes of a convolution, and their sizes.

use trainer_graph::{Convolution, Windows};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward,
    InputGradient,
    WeightGradient,
}

/// The three tensors of any pass, one of which it makes from the other two.
pub(crate) const IMAGES: usize = 0;

pub(crate) const WEIGHT: usize = 1;

pub(crate) const OUTPUT: usize = 2;

impl Pass {
    /// Which tensor it makes, and which are its inputs, in order.
    pub(crate) fn roles(self) -> [usize; 3] {
        match self {
            Self::Forward => [OUTPUT, IMAGES, WEIGHT],
            Self::InputGradient => [IMAGES, OUTPUT, WEIGHT],
            Self::WeightGradient => [WEIGHT, OUTPUT, IMAGES],
        }
    }
}

/// The sizes that follow from a convolution's.
pub(crate) struct Extents {
    pub windows: usize,
    pub taps: usize,
    /// Of each tensor.
    pub counts: [usize; 3],
}

impl Extents {
    pub fn new(conv: &Convolution) -> Self {
        let Windows { batch, channels, image, output, size, .. } = conv.windows;
        let (windows, taps) = (batch * output[0] * output[1], size[0] * size[1]);
        let weights = conv.filters * channels / conv.groups * taps;
        Self {
            windows,
            taps,
            counts: [batch * image[0] * image[1] * channels, weights, windows * conv.filters],
        }
    }
}

/// Of any one pass.
pub(crate) fn flops(conv: &Convolution) -> usize {
    let Extents { windows, counts, .. } = Extents::new(conv);
    2 * windows * counts[WEIGHT]
}
