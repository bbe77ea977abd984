//! Images as tiles, and transformed values as the factors of matmuls.

use std::ops::Range;

use pulp::Arch;

use super::matrices::{Back, SIDE, Transform};
use super::square::{Listed, Spaced, transform};
use crate::aligned::LINE;
use crate::dispatcher::{Disjoint, prefetch};
use crate::gemm::{Grid, Walk, panel_width};

/// For each place of a tile, a matrix whose columns are channels. A panel's planes lie together.
#[derive(Clone, Copy)]
pub(super) struct Planes {
    pub side: usize,
    pub rows: usize,
    pub channels: usize,
    /// The channels of a panel.
    pub width: usize,
}

impl Planes {
    pub fn new(arch: Arch, side: usize, rows: usize, channels: usize) -> Self {
        let width = panel_width(arch).min(1 << channels.trailing_zeros()).max(LINE);
        Self { side, rows, channels, width }
    }

    /// An odd number of lines, so that a tile's places fall in different sets of the cache.
    pub fn plane(&self) -> usize {
        ((self.rows * self.width / LINE) | 1) * LINE
    }

    pub fn panel(&self) -> usize {
        self.side * self.side * self.plane()
    }

    pub fn panels(&self) -> usize {
        self.channels / self.width
    }

    pub fn len(&self) -> usize {
        self.panels() * self.panel()
    }

    /// The first `rows` by some panels' channels, with the places as the batch.
    pub fn grid(&self, rows: usize, panels: Range<usize>) -> Grid {
        Grid {
            offset: panels.start * self.panel(),
            batch_stride: self.plane(),
            rows: Walk::new([(rows, self.width as isize)]),
            columns: Walk::new([(panels.len(), self.panel() as isize), (self.width, 1)]),
        }
    }

    /// The line of a row that starts at `channel`, in `memory` of [`len`](Self::len).
    pub fn places(&self, memory: *const [f32], row: usize, channel: usize) -> Spaced {
        assert!(row < self.rows && channel + LINE <= self.channels && memory.len() >= self.len());
        let panel = channel >> self.width.trailing_zeros();
        let offset = panel * self.panel() + row * self.width + (channel & (self.width - 1));
        let start = memory.cast::<f32>().cast_mut().wrapping_add(offset);
        Spaced { start, side: self.side, stride: self.plane() }
    }
}

/// Images under a lattice of tiles.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub size: [usize; 2],
    pub channels: usize,
    /// The tiles down and across an image, the pixels from one to the next, and those of the first
    /// that lie before the image.
    pub count: [usize; 2],
    pub step: usize,
    pub margin: [usize; 2],
}

impl Tiling {
    /// The address of each of a tile's pixels, or `outside` for those that are.
    fn pixels(
        &self,
        images: *const [f32],
        tile: usize,
        side: usize,
        outside: *mut f32,
    ) -> [[*mut f32; SIDE]; SIDE] {
        let ([height, width], [down, across]) = (self.size, self.count);
        let (image, top, left) = (tile / (down * across), tile / across % down, tile % across);
        assert!((image + 1) * height * width * self.channels <= images.len());
        let mut table = [[outside; SIDE]; SIDE];
        for (row, y) in table[..side].iter_mut().zip(top * self.step..) {
            for (place, x) in row[..side].iter_mut().zip(left * self.step..) {
                let [y, x] = [y.wrapping_sub(self.margin[0]), x.wrapping_sub(self.margin[1])];
                if y < height && x < width {
                    let offset = ((image * height + y) * width + x) * self.channels;
                    *place = images.cast::<f32>().cast_mut().wrapping_add(offset);
                }
            }
        }
        table
    }

    /// Transforms tiles into the rows of `planes`. `zeros` has one for each channel.
    pub fn read<T: Transform>(
        &self,
        arch: Arch,
        (images, zeros): (&[f32], &[f32]),
        tiles: Range<usize>,
        (planes, memory): (Planes, &mut [f32]),
    ) {
        assert!(zeros.len() >= self.channels && planes.side == T::TO);
        let memory = &raw mut *memory;
        for (row, tile) in tiles.enumerate() {
            let pixels = self.pixels(images, tile, T::FROM, zeros.as_ptr().cast_mut());
            for channel in (0..self.channels).step_by(LINE) {
                // The CPU does not prefetch a walk along so many rows.
                for pixels in &pixels[..T::FROM] {
                    for pixel in &pixels[T::FROM - self.step..T::FROM] {
                        prefetch(pixel.wrapping_add(self.step * self.channels + channel));
                    }
                }
                let to = planes.places(memory, row, channel);
                // SAFETY: `pixels` and `places` have checked their bounds, and the planes are ours.
                unsafe { transform::<T>(arch, Listed(&pixels, channel), to, None) };
            }
        }
    }

    /// Transforms the rows of `planes` back, into the channels of tiles from `first` on. What falls
    /// outside the images goes to `spare`, which has room for the planes' channels.
    ///
    /// # Safety
    ///
    /// No other thread may be at those channels of those tiles.
    pub unsafe fn write<T: Transform>(
        &self,
        arch: Arch,
        (planes, memory): (Planes, &[f32]),
        (tiles, first): (Range<usize>, usize),
        bias: Option<&[f32]>,
        (images, spare): (&Disjoint<f32>, &mut [f32]),
    ) {
        assert!(first + planes.channels <= self.channels && spare.len() >= planes.channels);
        assert!(planes.side == T::TO && self.step == T::FROM);
        for (row, tile) in tiles.enumerate() {
            let pixels =
                self.pixels(images.as_raw(), tile, T::FROM, spare.as_mut_ptr().wrapping_sub(first));
            for channel in (0..planes.channels).step_by(LINE) {
                let (from, to) =
                    (planes.places(memory, row, channel), Listed(&pixels, first + channel));
                let bias = bias.and_then(|bias| bias[first + channel..].first_chunk());
                // SAFETY: `pixels` and `places` have checked their bounds, and tiles do not overlap.
                unsafe { transform::<Back<T>>(arch, from, to, bias) };
            }
        }
    }
}
