//! One thread's block of a matmul's result.

use std::ops::Range;

use pulp::Arch;
use trainer_core::Result;

use super::pack::{LEFT_GROUP, Panels, left_group_stride, pack_left};
use super::tile::{Addend, Panel, WIDEST};
use super::transpose::transpose;
use super::{Bias, COLUMNS, DEPTH, Finished, Gemm, ROWS, Walk};
use crate::aligned::Aligned;
use crate::dispatcher::{Disjoint, vectorised};

/// Where tiles find the right factor.
pub(super) enum Right<'a> {
    InPlace {
        stride: isize,
    },
    Packed(&'a [f32]),
    /// Each task packs its own part.
    Unpacked,
}

/// A thread's own memory.
pub(super) struct Scratch {
    packed: Aligned,
    packed_left: Aligned,
    /// The task's block, if tiles cannot write it where it belongs.
    staged: Aligned,
    pub left_rows: [isize; ROWS],
    pub left_depth: [isize; DEPTH],
    pub output_rows: [isize; ROWS],
    output_columns: [isize; COLUMNS],
}

impl Scratch {
    pub fn new() -> Result<Self> {
        Ok(Self {
            packed: Aligned::zeros(DEPTH * COLUMNS)?,
            packed_left: Aligned::zeros(ROWS * left_group_stride(DEPTH))?,
            staged: Aligned::zeros(ROWS * COLUMNS)?,
            left_rows: [0; ROWS],
            left_depth: [0; DEPTH],
            output_rows: [0; ROWS],
            output_columns: [0; COLUMNS],
        })
    }
}

pub(super) struct Job<'a> {
    pub gemm: &'a Gemm<'a>,
    /// As in [`Panel`].
    pub leaves: usize,
    pub arch: Arch,
    pub panels: Panels,
    pub right: Right<'a>,
    /// The rows and columns of a task.
    pub block: [usize; 2],
    pub output: Disjoint<'a, f32>,
}

/// Some rows and columns of one matrix in the batch.
struct Block {
    nth: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Job<'_> {
    /// The blocks down and across one matrix.
    fn blocks(&self) -> [usize; 2] {
        let [rows, _, columns] = self.gemm.size();
        [rows.div_ceil(self.block[0]), columns.div_ceil(self.block[1])]
    }

    pub fn tasks(&self) -> usize {
        self.gemm.batch * self.blocks().iter().product::<usize>()
    }

    fn block_of(&self, task: usize) -> Block {
        let ([rows, _, columns], [down, across]) = (self.gemm.size(), self.blocks());
        let (row, column) = (task / across % down * self.block[0], task % across * self.block[1]);
        Block {
            nth: task / (down * across),
            rows: row..rows.min(row + self.block[0]),
            columns: column..columns.min(column + self.block[1]),
        }
    }

    /// What a task writes of a dense output, which may be transposed.
    pub fn rows_of(&self, task: usize) -> Finished {
        let (Block { nth, rows, columns }, grid) = (self.block_of(task), &self.gemm.output);
        let (runs, along, stride) = match grid.columns.is_contiguous() {
            true => (rows, columns, grid.rows.step() as usize),
            false => (columns, rows, grid.columns.step() as usize),
        };
        let start = grid.origin(nth) + runs.start * stride + along.start;
        match along.len() == stride {
            true => Finished { first: start..start + runs.len() * stride, count: 1, stride },
            false => Finished { first: start..start + along.len(), count: runs.len(), stride },
        }
    }

    /// # Safety
    ///
    /// The matmul must be sound, and no other thread may be running this task.
    pub unsafe fn run(&self, task: usize, scratch: &mut Scratch) {
        let (block, grid) = (self.block_of(task), &self.gemm.output);
        let (height, width) = (block.rows.len(), block.columns.len());
        let origin = self.output.as_ptr().wrapping_add(grid.origin(block.nth));
        if grid.columns.is_contiguous() && !matches!(self.gemm.bias, Some(Bias::Rows(_))) {
            grid.rows.offsets(block.rows.start, height, &mut scratch.output_rows);
            // SAFETY: the block lies in the output, and no other task's block meets it.
            return unsafe {
                self.multiply(&block, origin.wrapping_add(block.columns.start), scratch)
            };
        }

        for (nth, offset) in scratch.output_rows[..height].iter_mut().enumerate() {
            *offset = (nth * width) as isize;
        }
        let staged = &mut scratch.staged[..height * width];
        if let Some(Bias::Rows(bias)) = self.gemm.bias {
            let bias = &bias[block.nth * grid.rows.len() + block.rows.start..];
            staged.chunks_exact_mut(width).zip(bias).for_each(|(row, &bias)| row.fill(bias));
        }
        // SAFETY: the staged block holds these rows, and `multiply` does not use it otherwise.
        unsafe { self.multiply(&block, staged.as_mut_ptr(), scratch) };

        let columns = grid.columns.offsets(block.columns.start, width, &mut scratch.output_columns);
        if grid.rows.is_contiguous() {
            let staged = (scratch.staged.as_ptr(), &scratch.output_rows[..height]);
            let output = (origin.wrapping_add(block.rows.start), |column: usize| columns[column]);
            return vectorised(
                self.arch,
                // SAFETY: the staged block goes to the task's own block of the output.
                #[inline(always)]
                || unsafe { transpose(self.arch, staged, output, width) },
            );
        }
        let rows = grid.rows.offsets(block.rows.start, height, &mut scratch.output_rows);
        for (at, &column) in columns.iter().enumerate() {
            for (&row, staged) in rows.iter().zip(scratch.staged.chunks_exact(width)) {
                // SAFETY: this is an element of the task's own block of the output.
                unsafe { *origin.wrapping_offset(row + column) = staged[at] };
            }
        }
    }

    /// # Safety
    ///
    /// The matmul must be sound, and the block's rows at `output`, by `scratch.output_rows`, must
    /// be this thread's alone.
    unsafe fn multiply(&self, block: &Block, output: *mut f32, scratch: &mut Scratch) {
        let (Gemm { left, right, bias, .. }, Block { nth, rows, columns }) = (self.gemm, block);
        let ([_, depth, all_columns], padded) = (self.gemm.size(), self.panels.padded_columns());
        let is_transposed =
            left.grid.columns.step().unsigned_abs() > WIDEST && left.grid.rows.step() == 1;
        let packs_left = is_transposed && columns.len() > WIDEST / 2;

        for first in (0..depth).step_by(self.panels.depth) {
            let len = self.panels.depth.min(depth - first);
            let left_rows = left.grid.rows.offsets(rows.start, rows.len(), &mut scratch.left_rows);
            let left_depth = left.grid.columns.offsets(first, len, &mut scratch.left_depth);
            let mut left_start = left.values.as_ptr().wrapping_add(left.grid.origin(*nth));
            if packs_left {
                let (origin, packed) = (left.grid.origin(*nth), &mut scratch.packed_left[..]);
                vectorised(
                    self.arch,
                    #[inline(always)]
                    || pack_left(left.values, origin, left_rows, left_depth, packed),
                );
                let group = (LEFT_GROUP * left_group_stride(len)) as isize;
                let packed_rows = Walk::new([(ROWS / LEFT_GROUP, group), (LEFT_GROUP, 1)]);
                packed_rows.offsets(0, rows.len(), &mut scratch.left_rows);
                Walk::new([(len, LEFT_GROUP as isize)]).offsets(0, len, &mut scratch.left_depth);
                left_start = packed.as_ptr();
            }
            if let Right::Unpacked = self.right {
                self.panels.pack(right, *nth, &(first..first + len), columns, &mut scratch.packed);
            }
            for span in self.panels.spans(columns) {
                let (panel, right_stride) = match self.right {
                    Right::InPlace { stride } => {
                        let start = right.grid.origin(*nth) + span.start;
                        (
                            right
                                .values
                                .as_ptr()
                                .wrapping_add(start)
                                .wrapping_offset(first as isize * stride),
                            stride,
                        )
                    }
                    Right::Packed(packed) => {
                        let start = (nth * depth + first) * padded + span.start * len;
                        (
                            packed[start..][..len * span.padded_width].as_ptr(),
                            span.padded_width as isize,
                        )
                    }
                    Right::Unpacked => {
                        let start = (span.start - columns.start) * len;
                        (
                            scratch.packed[start..][..len * span.padded_width].as_ptr(),
                            span.padded_width as isize,
                        )
                    }
                };
                let addend = match (first, bias) {
                    (0, None) => Addend::Nothing,
                    (0, Some(Bias::Columns(bias))) => {
                        Addend::Bias(&bias[nth * all_columns + span.start..])
                    }
                    _ => Addend::Output,
                };
                let panel = Panel {
                    left: left_start,
                    left_rows: &scratch.left_rows[..rows.len()],
                    left_depth: &scratch.left_depth[..len],
                    leaves: self.leaves,
                    right: panel,
                    right_stride,
                    output: output.wrapping_add(span.start - columns.start),
                    output_rows: &scratch.output_rows[..rows.len()],
                    width: span.width,
                    addend,
                };
                // SAFETY: the factors fit their buffers, the right one's rows are padded to the
                // read width or need no padding, and the caller vouches for the output.
                unsafe { panel.multiply(self.arch) };
            }
        }
    }
}
