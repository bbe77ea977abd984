//! The weight's gradient: for each place of a tile, the output's gradient by the pixels, summed over
//! the tiles, and transformed back to taps.
//!
//! Many tiles come in rounds, whose sums are kept. Few are all made first, and then each part of the
//! sums lives only in its thread's cache.

use std::ops::Range;

use pulp::Arch;
use trainer_core::Result;

use super::matrices::{Back, Outputs, Pixels, SIDE, Taps};
use super::square::{Spaced, transform};
use super::tiles::{Planes, Tiling};
use crate::aligned::LINE;
use crate::dispatcher::{Disjoint, Dispatcher, prefetch_lines};
use crate::gemm::{Bias, Gemm, Grid, Operand, SingleThread};
use crate::kernels::Workspace;

/// The most tiles that are summed in registers.
const BLOCK: usize = 64;
/// The most filters in a matmul.
const FILTERS: usize = 64;
/// The floats of transformed tiles in a round, unless the sums have more.
const ROUND: usize = 1 << 20;

pub(super) struct WeightGradient<'a> {
    pub tiles: usize,
    pub input: Tiling,
    pub output: Tiling,
    pub images: &'a [f32],
    pub gradient: &'a [f32],
}

/// How the work is cut: the tiles into blocks, and the sums into parts, each of a group of filters
/// and a panel of channels.
#[derive(Clone, Copy)]
struct Cut {
    tiles: usize,
    /// Of a block, one after the other.
    pixels: Planes,
    slopes: Planes,
    /// Of a part.
    sums: Planes,
}

impl WeightGradient<'_> {
    pub fn run<const M: usize, const R: usize>(
        &self,
        dispatcher: &Dispatcher,
        Workspace { multiplier, shared, own, .. }: &mut Workspace,
        result: &mut [f32],
    ) -> Result<()> {
        let (side, widest) = (M + R - 1, self.input.channels.max(self.output.channels));
        let cut = Cut::new(self, dispatcher.arch, side);
        let (blocks, each, parts, sums) = (cut.blocks(), cut.block_len(), cut.parts(), cut.sums);
        let is_one_round = blocks * each <= ROUND.max(parts * sums.len());
        let (round, kept) = match is_one_round {
            true => (blocks, 0),
            false => ((ROUND / each).max(dispatcher.pool.threads()), parts * sums.len()),
        };
        let (zeros, rest) = shared.at_least(widest + kept + round * each)?.split_at_mut(widest);
        let (kept, made) = rest.split_at_mut(kept);
        zeros.fill(0.0);

        for first in (0..blocks).step_by(round) {
            self.read::<M, R>(dispatcher, cut, first..blocks.min(first + round), zeros, made);
            let kept = Disjoint::new(&mut *kept);
            dispatcher.pool.run(if is_one_round { 0 } else { side * parts }, &|task, thread| {
                let (row, part) = (task / parts, task % parts);
                let start = part * sums.len() + row * side * sums.plane();
                // SAFETY: each row of places of each part belongs to one task.
                let into = unsafe { kept.part(start..start + side * sums.plane()) };
                let single_thread = multiplier.single_thread(dispatcher, thread);
                cut.multiply(
                    single_thread,
                    part,
                    row * side..(row + 1) * side,
                    (first, made),
                    into,
                );
            });
        }
        let result = Disjoint::new(result);
        dispatcher.with_scratch(parts, (own, sums.len()), &|part, thread, mine| {
            if is_one_round {
                let single_thread = multiplier.single_thread(dispatcher, thread);
                cut.multiply(single_thread, part, 0..side * side, (0, made), mine);
            }
            let whole = if is_one_round { mine } else { &kept[part * sums.len()..] };
            // SAFETY: each part belongs to one task.
            unsafe { cut.write::<M, R>(dispatcher.arch, part, whole, &result) };
        })
    }

    /// Transforms the pixels and the gradient of some blocks.
    fn read<const M: usize, const R: usize>(
        &self,
        dispatcher: &Dispatcher,
        cut: Cut,
        blocks: Range<usize>,
        zeros: &[f32],
        made: &mut [f32],
    ) {
        let (made, arch) = (Disjoint::new(made), dispatcher.arch);
        dispatcher.pool.run(2 * blocks.len(), &|task, _| {
            let (start, tiles) =
                (task / 2 * cut.block_len(), cut.tiles_of(blocks.start + task / 2));
            // SAFETY: each half of each block belongs to one task.
            let half =
                |start, planes: Planes| (planes, unsafe { made.part(start..start + planes.len()) });
            if task % 2 == 0 {
                let into = half(start, cut.pixels);
                self.input.read::<Pixels<M, R>>(arch, (self.images, zeros), tiles, into);
            } else {
                let into = half(start + cut.pixels.len(), cut.slopes);
                self.output.read::<Outputs<M, R>>(arch, (self.gradient, zeros), tiles, into);
            }
        });
    }
}

impl Cut {
    fn new(
        &WeightGradient { tiles, input, output, .. }: &WeightGradient,
        arch: Arch,
        side: usize,
    ) -> Self {
        let block = tiles.div_ceil(tiles.div_ceil(BLOCK));
        let [pixels, slopes] =
            [input, output].map(|it| Planes::new(arch, side, block, it.channels));
        let rows = FILTERS.min(1 << output.channels.trailing_zeros());
        Self { tiles, pixels, slopes, sums: Planes { rows, channels: pixels.width, ..pixels } }
    }

    fn blocks(self) -> usize {
        self.tiles.div_ceil(self.pixels.rows)
    }

    fn tiles_of(self, block: usize) -> Range<usize> {
        block * self.pixels.rows..self.tiles.min((block + 1) * self.pixels.rows)
    }

    fn block_len(self) -> usize {
        self.pixels.len() + self.slopes.len()
    }

    fn parts(self) -> usize {
        self.slopes.channels / self.sums.rows * self.pixels.panels()
    }

    fn group_and_panel(self, part: usize) -> (usize, usize) {
        (part / self.pixels.panels(), part % self.pixels.panels())
    }

    /// Adds the blocks in `made`, from number `first` on, to some places of a part's sums.
    fn multiply(
        self,
        mut single_thread: SingleThread,
        part: usize,
        places: Range<usize>,
        (first, made): (usize, &[f32]),
        into: &mut [f32],
    ) {
        let (Self { pixels, slopes, sums, .. }, (group, panel)) =
            (self, self.group_and_panel(part));
        let wide = sums.rows / slopes.width;
        let operand = |values, grid: Grid| Operand {
            values,
            grid: Grid { offset: grid.origin(places.start), ..grid },
        };
        for (made, block) in made.chunks_exact(self.block_len()).zip(first..self.blocks()) {
            let (count, (right, left)) = (self.tiles_of(block).len(), made.split_at(pixels.len()));
            let gemm = Gemm {
                batch: places.len(),
                left: operand(left, slopes.grid(count, group * wide..(group + 1) * wide))
                    .transposed(),
                right: operand(right, pixels.grid(count, panel..panel + 1)),
                output: sums.grid(sums.rows, 0..1),
                bias: (block > 0).then_some(Bias::Output),
            };
            single_thread.run_panels(&gemm, into);
        }
    }

    /// Transforms a part's sums back to taps.
    ///
    /// # Safety
    ///
    /// No other thread may be writing this part.
    unsafe fn write<const M: usize, const R: usize>(
        self,
        arch: Arch,
        part: usize,
        whole: &[f32],
        result: &Disjoint<f32>,
    ) {
        let (Self { pixels, sums, .. }, (group, panel)) = (self, self.group_and_panel(part));
        let (mut taps, filter_len) = ([[0.0; LINE]; SIDE * SIDE], pixels.channels * R * R);
        for row in 0..sums.rows {
            for channel in (0..sums.width).step_by(LINE) {
                let from = sums.places(whole, row, channel);
                let to = Spaced { start: taps.as_mut_ptr().cast(), side: R, stride: LINE };
                // SAFETY: `places` checks its bounds, and `taps` has R by R lines.
                unsafe { transform::<Back<Taps<M, R>>>(arch, from, to, None) };
                let start =
                    (group * sums.rows + row) * filter_len + (panel * sums.width + channel) * R * R;
                // SAFETY: these channels of this filter are in no other part.
                let kernels = unsafe { result.part(start..start + LINE * R * R) };
                prefetch_lines(kernels.as_ptr().wrapping_add(2 * filter_len), kernels.len());
                for (lane, kernel) in kernels.chunks_exact_mut(R * R).enumerate() {
                    kernel.iter_mut().zip(&taps).for_each(|(value, tap)| *value = tap[lane]);
                }
            }
        }
    }
}
