//! The weight's gradient: for each place of a tile, the output's gradient by the pixels, summed over
//! the tiles, and transformed back to taps.
//!
//! Either the tiles come in rounds, or the filters do, so that what waits between the stages is small.

use trainer_core::Result;

use super::matrices::{Back, Outputs, Pixels, SIDE, Taps};
use super::square::{Spaced, transform};
use super::tiles::{Planes, Tiling};
use crate::aligned::LINE;
use crate::gemm::{Bias, Gemm, Grid, Operand};
use crate::kernels::Workspace;
use crate::processor::{Disjoint, Processor, prefetch_lines};

/// The most tiles that are summed in registers.
const BLOCK: usize = 64;
/// The most filters in a product.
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

impl WeightGradient<'_> {
    pub fn run<const M: usize, const R: usize>(
        &self,
        processor: &Processor,
        Workspace { multiplier, shared, own }: &mut Workspace,
        result: &mut [f32],
    ) -> Result<()> {
        let (&Self { tiles, input, output, .. }, arch, side) = (self, processor.arch, M + R - 1);
        let (channels, filters, places) = (input.channels, output.channels, side * side);
        let block = tiles.div_ceil(tiles.div_ceil(BLOCK));
        let tiles_of = |nth: usize| nth * block..tiles.min((nth + 1) * block);
        let [pixels, slopes] = [channels, filters].map(|it| Planes::new(arch, side, block, it));
        let (blocks, each) = (tiles.div_ceil(block), pixels.len() + slopes.len());
        let together = FILTERS.min(1 << filters.trailing_zeros());
        let sums = Planes { rows: together, channels: pixels.width, ..pixels };
        let parts = filters / together * pixels.panels();

        let is_one_round = blocks * each <= ROUND.max(parts * sums.len());
        let round =
            if is_one_round { blocks } else { (ROUND / each).max(processor.pool.threads()) };
        let (widest, kept) =
            (channels.max(filters), if is_one_round { 0 } else { parts * sums.len() });
        let (zeros, rest) = shared.at_least(widest + kept + round * each)?.split_at_mut(widest);
        let (kept, made) = rest.split_at_mut(kept);
        zeros.fill(0.0);

        // Part `p` is of a group of filters and a panel of channels.
        let multiply = |thread,
                        part: usize,
                        places: std::ops::Range<usize>,
                        first,
                        made: &[f32],
                        into: &mut [f32]| {
            let (group, panel) = (part / pixels.panels(), part % pixels.panels());
            let (mut solo, wide) = (multiplier.solo(processor, thread), together / slopes.width);
            let from = |grid: Grid| Grid { offset: grid.origin(places.start), ..grid };
            for (made, nth) in made.chunks_exact(each).zip(first..blocks) {
                let (count, (right, left)) = (tiles_of(nth).len(), made.split_at(pixels.len()));
                let gemm = Gemm {
                    batch: places.len(),
                    left: Operand {
                        values: left,
                        grid: from(slopes.grid(count, group * wide..(group + 1) * wide)),
                    }
                    .transposed(),
                    right: Operand {
                        values: right,
                        grid: from(pixels.grid(count, panel..panel + 1)),
                    },
                    output: sums.grid(together, 0..1),
                    bias: (nth > 0).then_some(Bias::Output),
                };
                solo.run_panels(&gemm, into);
            }
        };
        for first in (0..blocks).step_by(round) {
            let made = Disjoint::new(&mut *made);
            processor.pool.run(2 * round.min(blocks - first), &|task, _| {
                let (start, tiles) = (task / 2 * each, tiles_of(first + task / 2));
                // SAFETY: each half of each block belongs to one task.
                let half = |range| unsafe { made.part(range) };
                if task % 2 == 0 {
                    let memory = half(start..start + pixels.len());
                    input.read::<Pixels<M, R>>(arch, (self.images, zeros), tiles, (pixels, memory));
                } else {
                    let memory = half(start + pixels.len()..start + each);
                    output.read::<Outputs<M, R>>(
                        arch,
                        (self.gradient, zeros),
                        tiles,
                        (slopes, memory),
                    );
                }
            });
            if !is_one_round {
                // SAFETY: the tasks that wrote it have ended.
                let (made, kept) =
                    (&*unsafe { made.part(0..round * each) }, Disjoint::new(&mut *kept));
                processor.pool.run(side * parts, &|task, thread| {
                    let (row, part) = (task / parts, task % parts);
                    let start = part * sums.len() + row * side * sums.plane();
                    // SAFETY: each row of places of each part belongs to one task.
                    let into = unsafe { kept.part(start..start + side * sums.plane()) };
                    multiply(thread, part, row * side..(row + 1) * side, first, made, into);
                });
            }
        }

        let result = Disjoint::new(result);
        processor.with_scratch(parts, (own, sums.len()), &|part, thread, mine| {
            if is_one_round {
                multiply(thread, part, 0..places, 0, made, mine);
            }
            let whole = if is_one_round { mine } else { &kept[part * sums.len()..] };
            let (group, panel) = (part / pixels.panels(), part % pixels.panels());
            let mut taps = [[0.0; LINE]; SIDE * SIDE];
            for (row, channel) in
                (0..together).flat_map(|row| (0..sums.width).step_by(LINE).map(move |it| (row, it)))
            {
                let to = Spaced { start: taps.as_mut_ptr().cast(), side: R, stride: LINE };
                // SAFETY: `places` checks its bounds, and `taps` has R by R lines.
                unsafe {
                    transform::<Back<Taps<M, R>>>(arch, sums.places(whole, row, channel), to, None)
                };
                let start =
                    ((group * together + row) * channels + panel * sums.width + channel) * R * R;
                // SAFETY: these channels of this filter are in no other part.
                let kernels = unsafe { result.part(start..start + LINE * R * R) };
                prefetch_lines(kernels.as_ptr().wrapping_add(2 * channels * R * R), kernels.len());
                for (lane, kernel) in kernels.chunks_exact_mut(R * R).enumerate() {
                    kernel.iter_mut().zip(&taps).for_each(|(value, tap)| *value = tap[lane]);
                }
            }
        })
    }
}
