//! The forward pass, which with the weight turned about is the input's gradient too.
//!
//! The smaller of the two transformed factors is made whole beforehand. A task makes its own part
//! of the other, and uses it up while it is in the cache.

use std::ops::Range;

use pulp::Arch;
use trainer_core::Result;

use super::matrices::{Outputs, Pixels, SIDE, Taps};
use super::square::{Spaced, transform};
use super::tiles::{Planes, Tiling};
use crate::aligned::LINE;
use crate::dispatcher::{Disjoint, Dispatcher, prefetch};
use crate::gemm::{Gemm, Operand, SingleThread};
use crate::kernels::Workspace;

/// The most tiles that are multiplied together.
const BLOCK: usize = 36;
/// The most filters whose products a task holds at once.
const FILTERS: usize = 64;

pub(super) struct Filtering<'a> {
    pub tiles: usize,
    pub input: Tiling,
    pub output: Tiling,
    pub images: &'a [f32],
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    /// The weight's filters are the input's channels, and its taps run backward.
    pub is_turned: bool,
}

impl Filtering<'_> {
    pub fn run<const M: usize, const R: usize>(
        &self,
        dispatcher: &Dispatcher,
        Workspace { multiplier, shared, own, .. }: &mut Workspace,
        output: &mut [f32],
    ) -> Result<()> {
        let (&Self { tiles, input, .. }, arch, side) = (self, dispatcher.arch, M + R - 1);
        let (channels, filters) = (input.channels, self.output.channels);
        let block = tiles.div_ceil(tiles.div_ceil(BLOCK)).next_multiple_of(2);
        let tiles_of = |nth: usize| nth * block..tiles.min((nth + 1) * block);
        let (blocks, pixels) = (tiles.div_ceil(block), Planes::new(arch, side, block, channels));
        let taps = Planes::new(arch, side, channels, filters);
        let is_by_tiles = tiles > filters;
        let together =
            if is_by_tiles { FILTERS.min(1 << filters.trailing_zeros()) } else { taps.width };
        let (taps, products) = (
            Planes { channels: together, ..taps },
            Planes { channels: together, rows: block, ..taps },
        );
        let groups = filters / together;

        let (ahead, each, other) = if is_by_tiles {
            (groups, taps.len(), pixels.len())
        } else {
            (blocks, pixels.len(), taps.len())
        };
        let (zeros, made) = shared.at_least(channels + ahead * each)?.split_at_mut(channels);
        zeros.fill(0.0);
        let read = |nth, memory: &mut [f32]| {
            input.read::<Pixels<M, R>>(arch, (self.images, zeros), tiles_of(nth), (pixels, memory));
        };
        let panel = Planes { channels: taps.width, ..taps };
        if is_by_tiles {
            dispatcher.chunks(made, panel.len(), &|start, memory| {
                self.transform_weight::<M, R>(
                    arch,
                    start / panel.len() * panel.width,
                    panel,
                    memory,
                );
            });
        } else {
            dispatcher.chunks(made, each, &|start, memory| read(start / each, memory));
        }

        let (output, scratch) = (Disjoint::new(output), (own, other + products.len() + together));
        let tasks = if is_by_tiles { blocks } else { groups };
        dispatcher.with_scratch(tasks, scratch, &|task, thread, memory| {
            let (mine, rest) = memory.split_at_mut(other);
            let (sums, spare) = rest.split_at_mut(products.len());
            match is_by_tiles {
                true => read(task, mine),
                false => self.transform_weight::<M, R>(arch, task * together, taps, mine),
            }
            let mut single_thread = multiplier.single_thread(dispatcher, thread);
            for (nth, made) in made.chunks_exact(each).enumerate() {
                let (block, group, left, right) =
                    if is_by_tiles { (task, nth, &*mine, made) } else { (nth, task, made, &*mine) };
                multiply(
                    &mut single_thread,
                    tiles_of(block),
                    [(pixels, left), (taps, right)],
                    (products, sums),
                );
                let place = (tiles_of(block), group * together);
                // SAFETY: each pair of a block and a group belongs to one task.
                unsafe {
                    self.output.write::<Outputs<M, R>>(
                        arch,
                        (products, sums),
                        place,
                        self.bias,
                        (&output, spare),
                    );
                }
            }
        })
    }

    /// Of the filters from `first` on.
    fn transform_weight<const M: usize, const R: usize>(
        &self,
        arch: Arch,
        first: usize,
        planes: Planes,
        memory: &mut [f32],
    ) {
        let (channels, filters) = (self.input.channels, self.output.channels);
        let [next_channel, next_filter] = if self.is_turned { [filters, 1] } else { [1, channels] };
        let (memory, mut taps) = (&raw mut *memory, [[0.0; LINE]; SIDE * SIDE]);
        for filter in (0..planes.channels).step_by(LINE) {
            for channel in 0..channels {
                for lane in 0..LINE {
                    let kernel = channel * next_channel + (first + filter + lane) * next_filter;
                    let kernel = &self.weight[kernel * R * R..][..R * R];
                    let ahead = if self.is_turned { 4 * next_channel * R * R } else { 4 * LINE };
                    prefetch(kernel.as_ptr().wrapping_add(ahead));
                    for (tap, &value) in taps.iter_mut().zip(kernel) {
                        tap[lane] = value;
                    }
                }
                let start = taps
                    .as_mut_ptr()
                    .wrapping_add(if self.is_turned { R * R - 1 } else { 0 })
                    .cast();
                let stride = if self.is_turned { LINE.wrapping_neg() } else { LINE };
                let (from, to) =
                    (Spaced { start, side: R, stride }, planes.places(memory, channel, filter));
                // SAFETY: `taps` has R by R lines, `places` checks its bounds, and the planes are ours.
                unsafe { transform::<Taps<M, R>>(arch, from, to, None) };
            }
        }
    }
}

fn multiply(
    single_thread: &mut SingleThread,
    tiles: Range<usize>,
    [(pixels, left), (taps, right)]: [(Planes, &[f32]); 2],
    (products, sums): (Planes, &mut [f32]),
) {
    for panel in 0..taps.panels() {
        let gemm = Gemm {
            batch: taps.side * taps.side,
            left: Operand { values: left, grid: pixels.grid(tiles.len(), 0..pixels.panels()) },
            right: Operand { values: right, grid: taps.grid(taps.rows, panel..panel + 1) },
            output: products.grid(tiles.len(), panel..panel + 1),
            bias: None,
        };
        single_thread.run_panels(&gemm, sums);
    }
}
