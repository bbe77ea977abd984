//! Lays the factors out as tiles read them best.
//!
//! A packed block of rows holds its panels one after another, each with its rows contiguous, and
//! padded with zeros to the width that a tile reads.

use std::ops::Range;

use pulp::Arch;

use super::tile::{TILE_ROWS, WIDEST, panel_width, read_width};
use super::transpose::transpose;
use super::{COLUMNS, DEPTH, Grid, Operand, ROWS};
use crate::aligned::LINE;
use crate::dispatcher::{Dispatcher, prefetch_lines, vectorised};

/// The rows of a packed left factor that lie side by side: those of one tile.
pub(super) const LEFT_GROUP: usize = TILE_ROWS;

/// How many rows ahead of the one that is packed are asked for.
const AHEAD: usize = 8;

/// How the columns of a right factor are cut into panels.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    arch: Arch,
    columns: usize,
    /// The width of each but the last.
    width: usize,
    /// The rows in a block. It decides the bits of a result, so the instruction set has no say.
    pub depth: usize,
}

/// One panel's columns.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub width: usize,
    pub padded_width: usize,
}

impl Panels {
    pub fn new(arch: Arch, rows: usize, columns: usize) -> Self {
        let depth = rows.div_ceil(rows.div_ceil(DEPTH));
        Self { arch, columns, width: panel_width(arch), depth }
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
        let next = |start: &usize| Some(start + self.width).filter(|&next| next < columns.end);
        std::iter::successors(Some(columns.start), next).map(|start| self.span(start))
    }

    /// The stride of the rows, if packing them would not pay: they need no padding, and either lie
    /// as close as in a panel, or are few and are met by one task's rows of the left factor.
    pub fn stride_in_place(&self, grid: &Grid, left_rows: usize) -> Option<isize> {
        let whole = grid.columns.is_contiguous() && self.padded_columns() == self.columns;
        let stride = grid.rows.stride().filter(|_| whole)?;
        let small = grid.rows.len() * stride.unsigned_abs() <= DEPTH * COLUMNS;
        (stride.unsigned_abs() <= WIDEST || (small && left_rows <= ROWS)).then_some(stride)
    }

    /// Packs each matrix of the batch, block by block.
    pub fn pack_whole(&self, dispatcher: &Dispatcher, right: &Operand, packed: &mut [f32]) {
        let (depth, padded) = (right.grid.rows.len(), self.padded_columns());
        let pack_block = |nth: usize, first: usize, block: &mut [f32]| {
            let rows = first..first + block.len() / padded;
            for (part, start) in block.chunks_mut(rows.len() * COLUMNS).zip((0..).step_by(COLUMNS))
            {
                self.pack(right, nth, &rows, &(start..self.columns.min(start + COLUMNS)), part);
            }
        };
        if packed.len() == depth * padded {
            dispatcher.chunks(packed, self.depth * padded, &|start, block| {
                pack_block(0, start / padded, block)
            });
        } else {
            dispatcher.chunks(packed, depth * padded, &|start, matrix| {
                for (block, first) in
                    matrix.chunks_mut(self.depth * padded).zip((0..).step_by(self.depth))
                {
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
        assert!(grid.fits(nth + 1, values.len()) && rows.end <= grid.rows.len());
        assert!(columns.end <= grid.columns.len());
        let (origin, rows) =
            (grid.origin(nth), grid.rows.offsets(rows.start, rows.len(), &mut table));
        let panel_start = |span: &Span| (span.start - columns.start) * rows.len();
        let last = self.span((columns.end - 1) / self.width * self.width);
        let (whole_panels, last_panel) = packed.split_at_mut(panel_start(&last));
        if last.width < last.padded_width {
            last_panel[..rows.len() * last.padded_width].fill(0.0);
        }

        if grid.columns.is_contiguous() {
            let (width, panel_len) = (self.width, self.width * rows.len());
            // Row by row, so that the source is read in long runs.
            return vectorised(
                self.arch,
                #[inline(always)]
                || {
                    for (at, &row) in rows.iter().enumerate() {
                        if let Some(&ahead) = rows.get(at + AHEAD) {
                            let start = origin.wrapping_add_signed(ahead) + columns.start;
                            prefetch_lines(values.as_ptr().wrapping_add(start), columns.len());
                        }
                        let mut from = &values[origin.wrapping_add_signed(row)..][columns.clone()];
                        let mut to = at * width;
                        while from.len() > last.width {
                            copy_short(&from[..width], &mut whole_panels[to..][..width]);
                            (from, to) = (&from[width..], to + panel_len);
                        }
                        copy_short(from, &mut last_panel[at * last.padded_width..][..last.width]);
                    }
                },
            );
        }
        let mut table = [0; WIDEST];
        for span in self.spans(columns) {
            let offsets = grid.columns.offsets(span.start, span.width, &mut table);
            let panel = &mut packed[panel_start(&span)..][..rows.len() * span.padded_width];
            if grid.rows.is_contiguous() {
                let from = values.as_ptr().wrapping_add(origin).wrapping_offset(rows[0]);
                let to = (panel.as_mut_ptr(), |row: usize| (row * span.padded_width) as isize);
                vectorised(
                    self.arch,
                    // SAFETY: the factor fits its buffer, and the panel holds these rows of it.
                    #[inline(always)]
                    || unsafe { transpose(self.arch, (from, offsets), to, rows.len()) },
                );
                continue;
            }
            for (to, &row) in panel.chunks_exact_mut(span.padded_width).zip(rows) {
                for (to, &column) in to.iter_mut().zip(offsets) {
                    *to = values[origin.wrapping_add_signed(row + column)];
                }
            }
        }
    }
}

/// Copies a block of a left factor that is transposed, whose tiles would else use a sliver of each
/// line that they read, and few sets of the cache.
#[inline(always)]
pub(super) fn pack_left(
    values: &[f32],
    origin: usize,
    rows: &[isize],
    depth: &[isize],
    packed: &mut [f32],
) {
    let (groups, rest) = rows.as_chunks::<LEFT_GROUP>();
    let mut are_runs = [false; ROWS / LEFT_GROUP];
    for (is_run, group) in are_runs.iter_mut().zip(groups) {
        *is_run = group.iter().zip(group[0]..).all(|(&row, next)| row == next);
    }
    let (packed, stride) = (packed.as_chunks_mut::<LEFT_GROUP>().0, left_group_stride(depth.len()));
    for (at, &column) in depth.iter().enumerate() {
        let place = |row: isize| origin.wrapping_add_signed(row + column);
        if let Some(&ahead) = depth.get(at + AHEAD) {
            let start = values.as_ptr().wrapping_add(origin.wrapping_add_signed(rows[0] + ahead));
            prefetch_lines(start, rows.len());
        }
        for (nth, (group, &is_run)) in groups.iter().zip(&are_runs).enumerate() {
            let to = &mut packed[nth * stride + at];
            if is_run {
                to.copy_from_slice(&values[place(group[0])..][..LEFT_GROUP]);
            } else {
                to.iter_mut().zip(group).for_each(|(to, &row)| *to = values[place(row)]);
            }
        }
        for (nth, &row) in rest.iter().enumerate() {
            packed[groups.len() * stride + at][nth] = values[place(row)];
        }
    }
}

/// In groups' widths. It is no power of two, so that the groups fall in different sets of the cache.
pub(super) const fn left_group_stride(depth: usize) -> usize {
    (depth.div_ceil(2) | 1) * 2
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
