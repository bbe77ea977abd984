//! One thread's block of a matmul's result.

use std::ops::Range;

use pulp::Arch;
use trainer_core::Result;

use super::pack::{LEFT_GROUP, Panels, left_group_stride, pack_left};
use super::tile::{AMX_ROWS, Addend, Panel, ROW_GROUP, TILE_ROWS, WIDEST};
use super::transpose::transpose;
use super::{Bias, COLUMNS, DEPTH, Finished, Gemm, Output, ROWS, STAGED_ROWS, Walk};
use crate::aligned::Aligned;
use crate::bf16;
use crate::dispatcher::{Bf16Instructions, Disjoint, vectorised};

/// The rows of a tall task that meet the right factor at a time.
const BAND: usize = 4 * ROW_GROUP;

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
    pub staged: Aligned,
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
            staged: Aligned::zeros(STAGED_ROWS * COLUMNS)?,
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
    /// The depth is cut in this many. Each has an output of its own, and those lie end to end.
    pub parts: usize,
    /// What multiplies the factors, if each of their elements is a pair of bfloat16.
    pub pairs: Option<Bf16Instructions>,
    pub arch: Arch,
    pub panels: Panels,
    pub right: Right<'a>,
    /// The rows and columns of a task.
    pub block: [usize; 2],
    pub output: &'a Output<'a>,
}

/// Some rows and columns of one matrix in the batch, in one part's output.
#[derive(Clone)]
pub(super) struct Block {
    pub nth: usize,
    pub part: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

pub(super) fn tile_rows(pairs: Option<Bf16Instructions>) -> usize {
    if pairs == Some(Bf16Instructions::Amx) { AMX_ROWS } else { TILE_ROWS }
}

impl Job<'_> {
    /// The blocks down and across one matrix.
    fn blocks(&self) -> [usize; 2] {
        let [rows, _, columns] = self.gemm.size();
        [rows.div_ceil(self.block[0]), columns.div_ceil(self.block[1])]
    }

    pub fn tasks(&self) -> usize {
        self.parts * self.gemm.batch * self.blocks().iter().product::<usize>()
    }

    pub fn block_of(&self, task: usize) -> Block {
        let ([rows, _, columns], [down, across]) = (self.gemm.size(), self.blocks());
        let (row, column) = (task / across % down * self.block[0], task % across * self.block[1]);
        let matrix = task / (down * across);
        Block {
            nth: matrix % self.gemm.batch,
            part: matrix / self.gemm.batch,
            rows: row..rows.min(row + self.block[0]),
            columns: column..columns.min(column + self.block[1]),
        }
    }

    /// Where a block lies in a dense output, which may be transposed.
    fn finished(&self, Block { nth, rows, columns, .. }: Block) -> Finished {
        let grid = &self.gemm.output;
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

    /// Each block of the right factor is met by all the task's rows while it is in the cache, a band
    /// of them at a time.
    ///
    /// # Safety
    ///
    /// The matmul must be sound, and no other thread may be running this task.
    pub unsafe fn run(&self, task: usize, scratch: &mut Scratch, then: Option<&dyn Fn(Finished)>) {
        let (block, depth, step) = (self.block_of(task), self.gemm.size()[1], self.panels.depth);
        let [start, end] = [block.part, block.part + 1]
            .map(|part| depth.min(part * depth.div_ceil(step) / self.parts * step));
        let height = block.rows.len();
        let is_staged = self.gemm.is_staged() || matches!(self.output, Output::Narrow(_));
        let band = match height {
            ..=ROWS => height,
            _ => height.div_ceil(height.div_ceil(BAND)).next_multiple_of(tile_rows(self.pairs)),
        };

        for first in (start..end).step_by(step) {
            let depth = first..end.min(first + step);
            if let Right::Unpacked = self.right {
                let right = &self.gemm.right;
                self.panels.pack(right, block.nth, &depth, &block.columns, &mut scratch.packed);
            }
            for top in block.rows.clone().step_by(band) {
                let band = Block { rows: top..block.rows.end.min(top + band), ..block.clone() };
                // Bands that are finished at once take turns in one place, which stays in the cache.
                let at = if end - start > step {
                    (top - block.rows.start) * block.columns.len()
                } else {
                    0
                };
                let output = match is_staged {
                    true => self.staged(&band, (at, first == start), scratch),
                    false => self.in_output(&band, scratch),
                };
                // SAFETY: the band lies in the task's own block of the output, or in its scratch.
                unsafe { self.multiply(&band, (&depth, first == start), output, scratch) };
                if depth.end == end {
                    // SAFETY: as above.
                    is_staged.then(|| unsafe { self.unstage(&band, at, scratch) });
                    then.inspect(|then| then(self.finished(band)));
                }
            }
        }
    }

    fn origin(&self, block: &Block) -> *mut f32 {
        let Output::Floats(output) = self.output else { unreachable!("a narrow result is staged") };
        let part = block.part * (self.output.len() / self.parts);
        output.as_ptr().wrapping_add(part + self.gemm.output.origin(block.nth))
    }

    /// Where a block starts. It leaves the offsets of the rows in `scratch`.
    fn in_output(&self, block: &Block, scratch: &mut Scratch) -> *mut f32 {
        let rows = &self.gemm.output.rows;
        rows.offsets(block.rows.start, block.rows.len(), &mut scratch.output_rows);
        self.origin(block).wrapping_add(block.columns.start)
    }

    /// As [`in_output`](Self::in_output), for the block's stand-in, which lies `at` that place.
    pub fn staged(
        &self,
        block: &Block,
        (at, is_first): (usize, bool),
        scratch: &mut Scratch,
    ) -> *mut f32 {
        let (height, width) = (block.rows.len(), block.columns.len());
        Walk::new([(height, width as isize)]).offsets(0, height, &mut scratch.output_rows);
        let staged = &mut scratch.staged[at..][..height * width];
        if let (Some(Bias::Rows(bias)), true) = (self.gemm.bias, is_first) {
            let bias = &bias[block.nth * self.gemm.output.rows.len() + block.rows.start..];
            staged.chunks_exact_mut(width).zip(bias).for_each(|(row, &bias)| row.fill(bias));
        }
        staged.as_mut_ptr()
    }

    /// Moves a [`staged`](Self::staged) block to where it belongs.
    ///
    /// # Safety
    ///
    /// The matmul must be sound, and the block this thread's alone.
    pub unsafe fn unstage(&self, block: &Block, at: usize, scratch: &mut Scratch) {
        if let Output::Narrow(output) = self.output {
            // SAFETY: the caller vouches for the block.
            return unsafe { self.narrow(block, &scratch.staged[at..], output) };
        }
        assert_eq!(at, 0, "only a narrow result is staged in bands");
        let (grid, origin) = (&self.gemm.output, self.origin(block));
        let (height, width) = (block.rows.len(), block.columns.len());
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
        let staged = || rows.iter().zip(scratch.staged.chunks_exact(width));
        if grid.columns.is_contiguous() {
            // SAFETY: these are the rows of the task's own block of the output.
            return staged().for_each(|(&row, staged)| unsafe {
                origin.wrapping_offset(row + columns[0]).copy_from(staged.as_ptr(), width);
            });
        }
        for (at, &column) in columns.iter().enumerate() {
            for (&row, staged) in staged() {
                // SAFETY: this is an element of the task's own block of the output.
                unsafe { *origin.wrapping_offset(row + column) = staged[at] };
            }
        }
    }

    /// # Safety
    ///
    /// As for [`unstage`](Self::unstage).
    unsafe fn narrow(&self, block: &Block, staged: &[f32], output: &Disjoint<u16>) {
        let (grid, width) = (&self.gemm.output, block.columns.len());
        let (mut rows, mut columns) = ([0; ROWS], [0; COLUMNS]);
        let rows = grid.rows.offsets(block.rows.start, block.rows.len(), &mut rows);
        let columns = grid.columns.offsets(block.columns.start, width, &mut columns);
        let run = |offset: isize, len: usize| {
            let start = grid.origin(block.nth).wrapping_add_signed(offset);
            // SAFETY: it lies in the task's own block of the output.
            unsafe { output.part(start..start + len) }
        };
        vectorised(
            self.arch,
            #[inline(always)]
            || {
                if grid.columns.is_contiguous() {
                    for (row, sums) in rows.iter().zip(staged.chunks(width)) {
                        bf16::convert(sums, run(row + columns[0], width), bf16::narrow);
                    }
                    return;
                }
                for (at, column) in columns.iter().enumerate() {
                    for (row, sums) in rows.iter().zip(staged.chunks(width)) {
                        run(row + column, 1)[0] = bf16::narrow(sums[at]);
                    }
                }
            },
        );
    }

    /// Where a block of the left factor starts, by the offsets that it leaves in `scratch`.
    fn left(&self, block: &Block, depth: &Range<usize>, scratch: &mut Scratch) -> *const f32 {
        let (left, rows, len) = (&self.gemm.left, &block.rows, depth.len());
        let left_rows = left.grid.rows.offsets(rows.start, rows.len(), &mut scratch.left_rows);
        let left_depth = left.grid.columns.offsets(depth.start, len, &mut scratch.left_depth);
        let (origin, packed) = (left.grid.origin(block.nth), &mut scratch.packed_left[..]);
        if !self.gemm.is_left_transposed() || block.columns.len() <= WIDEST / 2 {
            return left.values.as_ptr().wrapping_add(origin);
        }
        vectorised(
            self.arch,
            #[inline(always)]
            || pack_left(left.values, origin, left_rows, left_depth, packed),
        );
        let group = (LEFT_GROUP * left_group_stride(len)) as isize;
        let packed_rows = Walk::new([(ROWS / LEFT_GROUP, group), (LEFT_GROUP, 1)]);
        packed_rows.offsets(0, rows.len(), &mut scratch.left_rows);
        Walk::new([(len, LEFT_GROUP as isize)]).offsets(0, len, &mut scratch.left_depth);
        packed.as_ptr()
    }

    /// # Safety
    ///
    /// The matmul must be sound, and the block's rows at `output`, by `scratch.output_rows`, must
    /// be this thread's alone.
    unsafe fn multiply(
        &self,
        block: &Block,
        (depth, is_first): (&Range<usize>, bool),
        output: *mut f32,
        scratch: &mut Scratch,
    ) {
        let (rows, len) = (&block.rows, depth.len());
        #[cfg(target_arch = "x86_64")]
        if self.pairs == Some(Bf16Instructions::Amx) {
            let (left, origin) = (&self.gemm.left, self.gemm.left.grid.origin(block.nth));
            let left_rows = left.grid.rows.offsets(rows.start, rows.len(), &mut scratch.left_rows);
            let left_depth = left.grid.columns.offsets(depth.start, len, &mut scratch.left_depth);
            // SAFETY: AMX was detected.
            let tiles = unsafe { super::amx::Tiles::new(len) };
            return vectorised(
                self.arch,
                #[inline(always)]
                || {
                    for (left_rows, output_rows) in left_rows
                        .chunks(AMX_ROWS)
                        .zip(scratch.output_rows[..rows.len()].chunks(AMX_ROWS))
                    {
                        tiles.pack(
                            self.arch,
                            (left, origin),
                            [left_rows, left_depth],
                            &mut scratch.packed_left,
                        );
                        let (strip, tables) =
                            (scratch.packed_left.as_ptr(), [left_rows, left_depth, output_rows]);
                        for panel in self.panels(
                            block,
                            (depth, is_first),
                            (strip, &scratch.packed, output),
                            tables,
                        ) {
                            // SAFETY: as below.
                            unsafe { tiles.multiply(&panel) };
                        }
                    }
                },
            );
        }
        let left = self.left(block, depth, scratch);
        let tables = [
            &scratch.left_rows[..rows.len()],
            &scratch.left_depth[..len],
            &scratch.output_rows[..rows.len()],
        ];
        for panel in self.panels(block, (depth, is_first), (left, &scratch.packed, output), tables)
        {
            // SAFETY: the factors fit their buffers, the right one's rows are padded to the read
            // width or need no padding, and the caller vouches for the output.
            unsafe {
                if self.pairs.is_some() {
                    panel.multiply_pairs(self.arch)
                } else {
                    panel.multiply(self.arch)
                }
            };
        }
    }

    /// Across a block. `own` is the task's part of the right factor, if it has packed one.
    #[inline(always)]
    fn panels<'p>(
        &'p self,
        &Block { nth, ref columns, .. }: &'p Block,
        (depth, is_first): (&'p Range<usize>, bool),
        (left, own, output): (*const f32, &'p [f32], *mut f32),
        [left_rows, left_depth, output_rows]: [&'p [isize]; 3],
    ) -> impl Iterator<Item = Panel<'p>> {
        let (Gemm { right, bias, .. }, [_, all_depth, all_columns]) = (self.gemm, self.gemm.size());
        let (len, padded) = (depth.len(), self.panels.padded_columns());
        self.panels.spans(columns).map(move |span| {
            let packed = |all: &[f32], start: usize| {
                (all[start..][..len * span.padded_width].as_ptr(), span.padded_width as isize)
            };
            let (right, right_stride) = match self.right {
                Right::InPlace { stride } => {
                    let top = right.values.as_ptr().wrapping_add(right.grid.origin(nth));
                    (
                        top.wrapping_offset(span.start as isize + depth.start as isize * stride),
                        stride,
                    )
                }
                Right::Packed(all) => {
                    packed(all, (nth * all_depth + depth.start) * padded + span.start * len)
                }
                Right::Unpacked => packed(own, (span.start - columns.start) * len),
            };
            let addend = match (is_first, bias) {
                (true, None) => Addend::Nothing,
                (true, Some(Bias::Columns(bias))) => {
                    Addend::Bias(&bias[nth * all_columns + span.start..])
                }
                _ => Addend::Output,
            };
            let (leaves, width, output) =
                (self.leaves, span.width, output.wrapping_add(span.start - columns.start));
            Panel {
                left,
                left_rows,
                left_depth,
                leaves,
                right,
                right_stride,
                output,
                output_rows,
                width,
                addend,
            }
        })
    }
}
