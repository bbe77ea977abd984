//! The one matmul behind dense layers and convolutions.
//!
//! The left factor is read through tables of offsets, where it lies unless it is transposed. The
//! right one is read in narrow panels of contiguous rows, and is packed into those unless it lies
//! that way already. Each element of the result adds up blocks of products, in order, whose length
//! follows from the shapes; how the work is cut into tasks and tiles leaves no trace in it.

mod grid;
mod pack;
mod task;
mod tile;
mod transpose;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pulp::Arch;
use trainer_core::Result;

pub(crate) use self::grid::{Grid, Walk};
use self::pack::Panels;
use self::task::{Job, Right, Scratch};
pub(crate) use self::tile::panel_width;
use self::tile::{Addend, Panel, ROW_GROUP, TILE_ROWS};
use crate::aligned::Aligned;
use crate::dispatcher::{Disjoint, Dispatcher};

/// The most products that are summed in registers at a time.
pub(crate) const DEPTH: usize = 256;
/// The most parts of the depth that are added up in a tree.
pub(crate) const MOST_LEAVES: usize = 8;
/// The most rows and columns of the result in a task.
const ROWS: usize = 11 * ROW_GROUP;
const COLUMNS: usize = 512;
/// The multiply-adds that are worth a task of their own.
const TASK_WORK: usize = 1 << 18;
/// A larger right factor is never packed whole.
const MOST_PACKED: usize = 1 << 22;
/// A right factor of this size stays near the cores.
const CACHED: usize = 1 << 18;
/// With no more rows than this, the right factor is read too seldom to pack it ahead.
const FEW_ROWS: usize = 2 * ROW_GROUP;

#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub values: &'a [f32],
    pub grid: Grid,
}

impl Operand<'_> {
    pub fn transposed(self) -> Self {
        Self { grid: self.grid.transposed(), ..self }
    }
}

/// A number for each row or each column of each matrix in the batch, or for each element.
#[derive(Clone, Copy)]
pub(crate) enum Bias<'a> {
    Rows(&'a [f32]),
    Columns(&'a [f32]),
    /// What the output holds. Its rows must be contiguous.
    Output,
}

/// `output = left * right + bias`, for each of a batch.
pub(crate) struct Gemm<'a> {
    pub batch: usize,
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub output: Grid,
    pub bias: Option<Bias<'a>>,
}

impl Gemm<'_> {
    /// The same result, computed as the transpose of the matmul of the transposes.
    pub fn transposed(self) -> Self {
        let bias = self.bias.map(|bias| match bias {
            Bias::Rows(bias) => Bias::Columns(bias),
            Bias::Columns(bias) => Bias::Rows(bias),
            Bias::Output => Bias::Output,
        });
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { batch: self.batch, left, right, output: self.output.transposed(), bias }
    }

    /// Rows, depth and columns.
    fn size(&self) -> [usize; 3] {
        [self.output.rows.len(), self.left.grid.columns.len(), self.output.columns.len()]
    }

    /// All that the unchecked reads and the parallel writes rely on.
    fn is_sound(&self, output_len: usize) -> bool {
        let Self { batch, left, right, output, .. } = *self;
        self.size() == [left.grid.rows.len(), right.grid.rows.len(), right.grid.columns.len()]
            && left.grid.fits(batch, left.values.len())
            && right.grid.fits(batch, right.values.len())
            && output.fits(batch, output_len)
            && output.is_nested(batch)
            && (output.columns.is_contiguous() || !matches!(self.bias, Some(Bias::Output)))
    }

    /// The rows and columns of a task, if the tasks need not pack the right factor themselves.
    fn block(&self, threads: usize) -> [usize; 2] {
        let [rows, depth, columns] = self.size();
        let (across, width) = (self.batch * columns.div_ceil(COLUMNS), columns.min(COLUMNS));
        // A task that streams a large matrix follows few rows of it at once, for the prefetcher.
        let streams_left = self.left.grid.columns.is_contiguous() && width <= 32 && depth > DEPTH;
        // Long rows fall in few sets of the cache, so fewer stay there.
        let has_long_rows = self.left.grid.rows.step().unsigned_abs() > DEPTH;
        let most = match streams_left || depth <= 64 {
            true => ROW_GROUP,
            false if has_long_rows && depth * columns <= CACHED => 2 * ROW_GROUP,
            false => 8 * ROW_GROUP,
        };
        let for_threads = if threads > 1 { (2 * threads).div_ceil(across) } else { 1 };
        let down = rows.div_ceil(most).next_multiple_of(for_threads);
        let least = TASK_WORK.div_ceil(depth * width);
        [rows.div_ceil(down).max(least).next_multiple_of(TILE_ROWS).min(ROWS), COLUMNS]
    }

    /// The rows and columns of a task that packs what it needs of the right factor.
    fn packing_block(&self, threads: usize) -> [usize; 2] {
        let [rows, depth, columns] = self.size();
        let least = TASK_WORK.div_ceil(rows * depth);
        // Both packed factors are to stay in the second-level cache.
        let most = if rows > FEW_ROWS { COLUMNS / 2 } else { COLUMNS };
        let across = columns.div_ceil(most).next_multiple_of(threads.div_ceil(self.batch));
        let wanted = columns.div_ceil(across).max(least);
        [ROWS, wanted.min(COLUMNS).next_multiple_of(tile::WIDEST)]
    }
}

/// Multiplies on one thread, inside a task of a larger kernel.
pub(crate) struct SingleThread<'a> {
    pub arch: Arch,
    scratch: MutexGuard<'a, Scratch>,
}

impl SingleThread<'_> {
    pub fn run(&mut self, gemm: &Gemm, output: &mut [f32]) {
        assert!(gemm.is_sound(output.len()), "a matmul does not fit its buffers");
        let [rows, depth, columns] = gemm.size();
        let panels = Panels::new(self.arch, depth, columns);
        let stride = panels.stride_in_place(&gemm.right.grid, rows);
        let right = stride.map_or(Right::Unpacked, |stride| Right::InPlace { stride });
        let (arch, block, output) = (self.arch, [ROWS, COLUMNS], Disjoint::new(output));
        let job = Job { gemm, leaves: 1, arch, panels, right, block, output };
        for task in 0..job.tasks() {
            // SAFETY: the matmul is sound, and this thread alone runs its tasks.
            unsafe { job.run(task, &mut self.scratch) };
        }
    }

    /// As [`run`](Self::run), with less work between the matrices of the batch. The right factor
    /// must be whole panels, the output's rows contiguous, and any bias the output itself.
    pub fn run_panels(&mut self, gemm: &Gemm, output: &mut [f32]) {
        let ([rows, depth, columns], Gemm { left, right, .. }) = (gemm.size(), gemm);
        let width = columns.min(panel_width(self.arch));
        let is_whole = right.grid.columns.is_contiguous()
            && columns.is_multiple_of(tile::read_width(width, panel_width(self.arch)));
        let right_stride = right.grid.rows.stride().filter(|_| is_whole).expect("whole panels");
        assert!(gemm.is_sound(output.len()) && gemm.output.columns.is_contiguous());
        let Scratch { left_rows, left_depth, output_rows, .. } = &mut *self.scratch;
        let left_rows = left.grid.rows.offsets(0, rows, left_rows);
        let output_rows = gemm.output.rows.offsets(0, rows, output_rows);
        for first in (0..depth).step_by(DEPTH) {
            let left_depth = left.grid.columns.offsets(first, DEPTH.min(depth - first), left_depth);
            let adds = first > 0 || gemm.bias.is_some();
            let starts = |nth| (0..columns).step_by(width).map(move |start| (nth, start));
            for (nth, start) in (0..gemm.batch).flat_map(starts) {
                let panel = Panel {
                    left: left.values.as_ptr().wrapping_add(left.grid.origin(nth)),
                    left_rows,
                    left_depth,
                    leaves: 1,
                    right: right
                        .values
                        .as_ptr()
                        .wrapping_add(right.grid.origin(nth) + start)
                        .wrapping_offset(first as isize * right_stride),
                    right_stride,
                    output: output.as_mut_ptr().wrapping_add(gemm.output.origin(nth) + start),
                    output_rows,
                    width,
                    addend: if adds { Addend::Output } else { Addend::Nothing },
                };
                // SAFETY: the matmul is sound, the panel needs no padding, and the output is ours.
                unsafe { panel.multiply(self.arch) };
            }
        }
    }
}

/// Some equally long runs of the output, each `stride` after the last.
#[derive(Clone)]
pub(crate) struct Finished {
    pub first: Range<usize>,
    pub count: usize,
    pub stride: usize,
}

/// Takes a thread's number, and a block that it has just finished, of an output that is dense.
pub(crate) type Epilogue<'a> = &'a (dyn Fn(usize, Finished) + Sync);

/// The memory that matmuls need.
pub(crate) struct Multiplier {
    packed: Aligned,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
}

impl Multiplier {
    pub fn new(dispatcher: &Dispatcher) -> Result<Self> {
        let scratch = (0..dispatcher.pool.threads()).map(|_| Scratch::new().map(Mutex::new));
        Ok(Self { packed: Aligned::default(), scratch: scratch.collect::<Result<_>>()? })
    }

    pub fn single_thread(&self, dispatcher: &Dispatcher, thread: usize) -> SingleThread<'_> {
        let scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
        SingleThread { arch: dispatcher.arch, scratch }
    }

    pub fn run(&mut self, dispatcher: &Dispatcher, gemm: &Gemm, output: &mut [f32]) -> Result<()> {
        self.run_in_tree(dispatcher, gemm, 1, Disjoint::new(output), None)
    }

    /// The sum, in a binary tree, of the matmuls of `leaves` equal parts of the depth. If there are
    /// several, all of the depth is one block.
    pub fn run_in_tree(
        &mut self,
        dispatcher: &Dispatcher,
        gemm: &Gemm,
        leaves: usize,
        output: Disjoint<f32>,
        epilogue: Option<Epilogue>,
    ) -> Result<()> {
        assert!(gemm.is_sound(output.as_raw().len()), "a matmul does not fit its buffers");
        let ([rows, depth, columns], threads) = (gemm.size(), dispatcher.pool.threads());
        assert!(leaves.is_power_of_two() && leaves <= MOST_LEAVES && depth.is_multiple_of(leaves));
        assert!(leaves == 1 || depth <= DEPTH);
        let panels = Panels::new(dispatcher.arch, depth, columns);
        let packed_len = gemm.batch * depth * panels.padded_columns();
        // Where one task covers all the rows, it packs its part only once, and into its own cache.
        let is_shared = rows > ROWS || (packed_len <= CACHED && columns < threads * tile::WIDEST);

        let (right, block) = if let Some(stride) = panels.stride_in_place(&gemm.right.grid, rows) {
            (Right::InPlace { stride }, gemm.block(threads))
        } else if rows > FEW_ROWS && is_shared && packed_len <= MOST_PACKED {
            let packed = self.packed.at_least(packed_len)?;
            panels.pack_whole(dispatcher, &gemm.right, packed);
            (Right::Packed(packed), gemm.block(threads))
        } else {
            (Right::Unpacked, gemm.packing_block(threads))
        };
        let job = Job { gemm, leaves, arch: dispatcher.arch, panels, right, block, output };
        dispatcher.pool.run(job.tasks(), &|task, thread| {
            let mut scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the matmul is sound, and the pool runs each task once.
            unsafe { job.run(task, &mut scratch) };
            epilogue.inspect(|epilogue| epilogue(thread, job.rows_of(task)));
        });
        Ok(())
    }
}
