//! Lays the right factor out in panels.
//!
//! A packed block of rows holds its panels one after another, each with its rows contiguous, and
//! padded with zeros to the width that a tile reads.

use std::ops::Range;

use pulp::Arch;

use super::tile::{WIDEST, panel_width, read_width};
use super::{COLUMNS, DEPTH, Grid, Operand};
use crate::aligned::LINE;
use crate::processor::Processor;

/// How the columns of a right factor are cut into panels.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    arch: Arch,
    columns: usize,
    /// The width of each but the last.
    width: usize,
}

/// One panel's columns.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub width: usize,
    pub padded_width: usize,
}

impl Panels {
    pub fn new(arch: Arch, columns: usize) -> Self {
        Self { arch, columns, width: panel_width(arch) }
    }

    pub fn padded_columns(&self) -> usize {
        let last = self.span((self.columns - 1) / self.width * self.width);
        last.start + last.padded_width
    }

    #[inline(always)]
    fn span(&self, start: usize) -> Span {
        let width = self.width.min(self.columns - start);
        Span { start, width, padded_width: read_width(width, self.width) }
    }

    /// The panels of these columns, which start where a panel does.
    #[inline(always)]
    pub fn spans(&self, columns: &Range<usize>) -> impl Iterator<Item = Span> {
        columns.clone().step_by(self.width).map(|start| self.span(start))
    }

    /// The stride of the rows, if tiles can read them as well where they lie: they need no
    /// padding, and are too close to fight over the cache's sets.
    pub fn stride_in_place(&self, grid: &Grid) -> Option<isize> {
        let whole = grid.columns.is_contiguous() && self.padded_columns() == self.columns;
        grid.rows.stride().filter(|stride| whole && stride.unsigned_abs() <= WIDEST)
    }

    /// Packs each matrix of the batch, in blocks of [`DEPTH`] rows.
    pub fn pack_whole(&self, processor: &Processor, right: &Operand, packed: &mut [f32]) {
        let (depth, padded) = (right.grid.rows.len(), self.padded_columns());
        let pack_block = |nth: usize, first: usize, block: &mut [f32]| {
            let rows = first..first + block.len() / padded;
            for (part, start) in block.chunks_mut(rows.len() * COLUMNS).zip((0..).step_by(COLUMNS))
            {
                self.pack(right, nth, &rows, &(start..self.columns.min(start + COLUMNS)), part);
            }
        };
        if packed.len() == depth * padded {
            processor.chunks(packed, DEPTH * padded, &|start, block| {
                pack_block(0, start / padded, block)
            });
        } else {
            processor.chunks(packed, depth * padded, &|start, matrix| {
                for (block, first) in matrix.chunks_mut(DEPTH * padded).zip((0..).step_by(DEPTH)) {
                    pack_block(start / (depth * padded), first, block);
                }
            });
        }
    }

    /// Packs at most [`DEPTH`] rows and [`COLUMNS`] columns of one matrix.
    pub fn pack(
        &self,
        right: &Operand,
        nth: usize,
        rows: &Range<usize>,
        columns: &Range<usize>,
        packed: &mut [f32],
    ) {
        let (Operand { values, grid }, mut table) = (right, [0; DEPTH]);
        let (origin, rows) =
            (grid.origin(nth), grid.rows.offsets(rows.start, rows.len(), &mut table));
        let panel_start = |span: &Span| (span.start - columns.start) * rows.len();
        if let Some(last) = self.spans(columns).last().filter(|span| span.width < span.padded_width)
        {
            packed[panel_start(&last)..][..rows.len() * last.padded_width].fill(0.0);
        }

        if grid.columns.is_contiguous() {
            // Row by row, so that the source is read in long runs.
            return self.arch.dispatch(
                #[inline(always)]
                || {
                    for (at, &row) in rows.iter().enumerate() {
                        let row = &values[origin.wrapping_add_signed(row)..];
                        for span in self.spans(columns) {
                            let to = &mut packed[panel_start(&span) + at * span.padded_width..];
                            copy_short(&row[span.start..][..span.width], &mut to[..span.width]);
                        }
                    }
                },
            );
        }
        let mut table = [0; WIDEST];
        for span in self.spans(columns) {
            let offsets = grid.columns.offsets(span.start, span.width, &mut table);
            let panel = packed[panel_start(&span)..].chunks_exact_mut(span.padded_width);
            for (to, &row) in panel.zip(rows) {
                for (to, &column) in to.iter_mut().zip(offsets) {
                    *to = values[origin.wrapping_add_signed(row + column)];
                }
            }
        }
    }
}

/// Copies a few vectors without the call that `copy_from_slice` would make.
#[inline(always)]
fn copy_short(from: &[f32], to: &mut [f32]) {
    match (from.len(), to.len()) {
        (WIDEST, WIDEST) => to[..WIDEST].copy_from_slice(&from[..WIDEST]),
        (LINE, LINE) => to[..LINE].copy_from_slice(&from[..LINE]),
        _ => to.copy_from_slice(from),
    }
}
