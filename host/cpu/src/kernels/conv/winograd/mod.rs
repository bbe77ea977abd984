//! Convolution by Winograd's minimal filtering. Tiles of pixels and the kernel are each
//! transformed, so that a tile of outputs needs one multiplication for each place of the tile, and
//! not one for each tap of each output: a quarter as many for 3 by 3.

mod filtering;
mod matrices;
mod square;
mod tiles;
mod weight_gradient;

use trainer_core::Result;
use trainer_graph::{Convolution, Windows};

use self::filtering::Filtering;
use self::tiles::Tiling;
use self::weight_gradient::WeightGradient;
use super::Convolver;
use crate::aligned::LINE;

/// Outputs along a tile's side, and taps along the kernel's.
const SCHEMES: [[usize; 2]; 3] = [[4, 3], [3, 3], [2, 5]];

/// Calls a method with the scheme's two numbers as its constants.
macro_rules! with_scheme {
    ($scheme:expr, $work:ident.run($($argument:expr),*)) => {
        match $scheme {
            [4, 3] => $work.run::<4, 3>($($argument),*),
            [3, 3] => $work.run::<3, 3>($($argument),*),
            _ => $work.run::<2, 5>($($argument),*),
        }
    };
}

/// A convolution that is best done this way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Winograd([usize; 2]);

impl Winograd {
    /// The choice changes the bits, so it follows from the shapes alone.
    pub fn choose(conv: &Convolution) -> Option<Self> {
        let Windows { batch, channels, output, size, stride, padding, .. } = conv.windows;
        let is_plain = [stride, conv.dilation] == [[1; 2]; 2] && conv.groups == 1;
        let fits =
            |&[_, taps]: &[usize; 2]| size == [taps; 2] && padding.iter().all(|&it| it < taps);
        // In multiply-adds for each pair of a channel and a filter, with the transforms' share.
        let cost = |&[outputs, taps]: &[usize; 2]| {
            let tiles = batch * output[0].div_ceil(outputs) * output[1].div_ceil(outputs);
            let products = tiles * (outputs + taps - 1).pow(2);
            products + 16 * products / channels + 16 * products / conv.filters + 30 * taps * taps
        };
        let is_whole = channels.is_multiple_of(LINE) && conv.filters.is_multiple_of(LINE);
        let best =
            SCHEMES.into_iter().filter(|it| is_plain && is_whole && fits(it)).min_by_key(cost)?;
        (cost(&best) < batch * output[0] * output[1] * size[0] * size[1]).then_some(Self(best))
    }

    /// The number of tiles, and the tilings of the input and of the output.
    fn tile(
        self,
        batch: usize,
        sides: [([usize; 2], usize); 2],
        margin: [usize; 2],
    ) -> (usize, [Tiling; 2]) {
        let (step, [input, output]) = (self.0[0], sides);
        let count = output.0.map(|pixels| pixels.div_ceil(step));
        let tiling = |(size, channels), margin| Tiling { size, channels, count, step, margin };
        (batch * count[0] * count[1], [tiling(input, margin), tiling(output, [0; 2])])
    }

    fn tile_forward(self, conv: &Convolution) -> (usize, [Tiling; 2]) {
        let Windows { batch, channels, image, output, padding, .. } = conv.windows;
        self.tile(batch, [(image, channels), (output, conv.filters)], padding)
    }

    pub fn forward(
        self,
        on: Convolver,
        [images, weight]: [&[f32]; 2],
        bias: Option<&[f32]>,
        result: &mut [f32],
    ) -> Result<()> {
        let (tiles, [input, output]) = self.tile_forward(&on.conv);
        let work = Filtering { tiles, input, output, images, weight, bias, is_turned: false };
        with_scheme!(self.0, work.run(on.dispatcher, on.workspace, result))
    }

    pub fn input_gradient(
        self,
        on: Convolver,
        [images, weight]: [&[f32]; 2],
        result: &mut [f32],
    ) -> Result<()> {
        let Windows { batch, channels, image, output, padding, .. } = on.conv.windows;
        let margin = padding.map(|each| self.0[1] - 1 - each);
        let (tiles, [input, output]) =
            self.tile(batch, [(output, on.conv.filters), (image, channels)], margin);
        let work = Filtering { tiles, input, output, images, weight, bias: None, is_turned: true };
        with_scheme!(self.0, work.run(on.dispatcher, on.workspace, result))
    }

    pub fn weight_gradient(
        self,
        on: Convolver,
        [gradient, images]: [&[f32]; 2],
        result: &mut [f32],
    ) -> Result<()> {
        let (tiles, [input, output]) = self.tile_forward(&on.conv);
        let work = WeightGradient { tiles, input, output, images, gradient };
        with_scheme!(self.0, work.run(on.dispatcher, on.workspace, result))
    }
}
