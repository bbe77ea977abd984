//! The one matmul behind dense layers and convolutions.
//!
//! The left factor is read through tables of offsets, where it lies unless it is transposed. The
//! right one is read in narrow panels of contiguous rows, and is packed into those unless it lies
//! that way already. Each element of the result adds up blocks of products, in order, whose length
//! follows from the shapes; how the work is cut into tasks and tiles leaves no trace in it.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
mod blocking;
mod grid;
mod multiplier;
mod pack;
mod product;
mod task;
mod tile;
mod transpose;

use std::ops::Range;
use std::sync::MutexGuard;

use pulp::Arch;

pub(crate) use self::grid::{Grid, Walk};
pub(crate) use self::multiplier::{Multiplier, parts};
use self::pack::Panels;
use self::task::{Job, Right, Scratch};
pub(crate) use self::tile::panel_width;
use self::tile::{Addend, Panel, ROW_GROUP};
use crate::dispatcher::{Disjoint, Dispatcher, TASK};

/// The most products that are summed in registers at a time.
pub(crate) const DEPTH: usize = 256;
/// The most parts of the depth that are added up in a tree.
pub(crate) const MOST_LEAVES: usize = 8;
/// The most rows and columns of the result that are worked on at a time.
const ROWS: usize = 11 * ROW_GROUP;
const COLUMNS: usize = 512;
/// The most rows of a task whose result is narrowed.
const STAGED_ROWS: usize = 4 * ROWS;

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

pub(crate) enum Output<'a> {
    Floats(Disjoint<'a, f32>),
    /// Sums are staged, and rounded to bfloat16 as they are finished.
    Narrow(Disjoint<'a, u16>),
}

impl<'a> From<&'a mut [f32]> for Output<'a> {
    fn from(floats: &'a mut [f32]) -> Self {
        Self::Floats(Disjoint::new(floats))
    }
}

impl Output<'_> {
    pub fn bytes(&self) -> *mut [u8] {
        let (start, width) = match self {
            Self::Floats(it) => (it.as_ptr().cast(), size_of::<f32>()),
            Self::Narrow(it) => (it.as_ptr().cast(), size_of::<u16>()),
        };
        std::ptr::slice_from_raw_parts_mut(start, self.len() * width)
    }

    pub fn clear(&mut self, dispatcher: &Dispatcher) {
        // SAFETY: all of it is borrowed mutably.
        let bytes = unsafe { &mut *self.bytes() };
        dispatcher.chunks(bytes, TASK * size_of::<f32>(), &|_, chunk| chunk.fill(0));
    }

    fn len(&self) -> usize {
        match self {
            Self::Floats(it) => it.as_raw().len(),
            Self::Narrow(it) => it.as_raw().len(),
        }
    }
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

    /// Whether tiles cannot write the result where it belongs.
    fn is_staged(&self) -> bool {
        !self.output.columns.is_contiguous() || matches!(self.bias, Some(Bias::Rows(_)))
    }

    fn is_left_transposed(&self) -> bool {
        let Grid { rows, columns, .. } = self.left.grid;
        columns.step().unsigned_abs() > tile::WIDEST && rows.step() == 1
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
        let (arch, block, output) = (self.arch, [ROWS, COLUMNS], &output.into());
        let job =
            Job { gemm, leaves: 1, parts: 1, pairs: None, arch, panels, right, block, output };
        for task in 0..job.tasks() {
            // SAFETY: the matmul is sound, and this thread alone runs its tasks.
            unsafe { job.run(task, &mut self.scratch, None) };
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
