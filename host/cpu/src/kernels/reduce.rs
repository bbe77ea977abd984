//! Kernels that fold lines.
//!
//! Long sums are taken in levels of fixed length. That bounds the rounding error, and leaves the
//! order the same whatever the width of a vector or the number of threads.

use std::array;
use std::hint::black_box;

use trainer_core::Result;
use trainer_graph::{Fold, Lines};

use super::elementwise::{maximum, minimum};
use crate::aligned::{Aligned, LINE};
use crate::dispatcher::{Dispatcher, task_len};
use crate::gemm::MOST_LEAVES;

/// How many numbers a lane folds before it hands its result to the next level.
const STRETCH: usize = 128;
/// The neighbouring lines that are folded together in registers.
const COLUMNS: usize = 4 * LINE;

pub(super) fn reduce(
    dispatcher: &Dispatcher,
    scratch: &mut Aligned,
    fold: Fold,
    lines: Lines,
    x: &[f32],
    output: &mut [f32],
) -> Result<()> {
    let stretches = if lines.inner > 1 { lines.length.div_ceil(STRETCH) } else { 1 };
    let run = |lines, stretch, x: &[f32], output: &mut [f32]| match fold {
        Fold::Sum => Folder(0.0, |a, b| a + b).run(dispatcher, lines, stretch, x, output),
        Fold::Max => Folder(f32::NEG_INFINITY, maximum).run(dispatcher, lines, stretch, x, output),
        Fold::Min => Folder(f32::INFINITY, minimum).run(dispatcher, lines, stretch, x, output),
    };
    if stretches == 1 {
        run(lines, lines.length, x, output);
    } else {
        let partial = scratch.at_least(stretches * output.len())?;
        run(lines, STRETCH, x, partial);
        run(Lines { length: stretches, ..lines }, stretches, partial, output);
    }
    Ok(())
}

#[inline(always)]
pub(super) fn sum(line: &[f32]) -> f32 {
    Folder(0.0, |a, b| a + b).contiguous(line)
}

#[inline(always)]
pub(super) fn largest(line: &[f32]) -> f32 {
    Folder(f32::NEG_INFINITY, maximum).contiguous(line)
}

/// What a fold starts from, and how it joins two numbers.
struct Folder<F>(f32, F);

impl<F: Fn(f32, f32) -> f32 + Sync> Folder<F> {
    /// Folds each `stretch` of each line, which must be all of a contiguous one.
    fn run(
        &self,
        dispatcher: &Dispatcher,
        lines: Lines,
        stretch: usize,
        x: &[f32],
        output: &mut [f32],
    ) {
        let Lines { length, inner, .. } = lines;
        let (unit, stretches) = (inner.min(16 * COLUMNS), length.div_ceil(stretch));
        dispatcher.vector_chunks(
            output,
            task_len(unit, unit * stretch),
            #[inline(always)]
            |mut start, mut chunk| {
                if inner == 1 {
                    for (y, line) in chunk.iter_mut().zip(x[start * length..].chunks_exact(length))
                    {
                        *y = self.contiguous(line);
                    }
                    return;
                }
                while !chunk.is_empty() {
                    let (nth, column) = (start / inner, start % inner);
                    let (outer, first) = (nth / stretches, nth % stretches * stretch);
                    let (part, rest) = chunk.split_at_mut(chunk.len().min(inner - column));
                    let rows = &x[(outer * length + first) * inner..]
                        [..stretch.min(length - first) * inner];
                    self.columns(&rows[column..], inner, part);
                    (start, chunk) = (start + part.len(), rest);
                }
            },
        );
    }

    #[inline(always)]
    fn contiguous(&self, line: &[f32]) -> f32 {
        let (whole, tail) = line.split_at(line.len() - line.len() % LINE);
        let mut lanes = [self.0; LINE];
        for rows in whole.chunks(STRETCH * LINE) {
            self.join_rows(rows, LINE, &mut lanes);
        }
        // Else the compiler cuts the loop above into the odd pieces that the one below takes.
        let mut lanes = black_box(lanes);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = self.1(lanes[lane], lanes[lane + half]);
            }
        }
        let mut result = lanes[0];
        for &value in tail {
            result = self.1(result, value);
        }
        result
    }

    /// Folds the first columns of rows that start `stride` apart, a few rows at a time, so that the
    /// CPU prefetches the reads.
    #[inline(always)]
    fn columns(&self, rows: &[f32], stride: usize, output: &mut [f32]) {
        output.fill(self.0);
        let (wide, rest) = output.as_chunks_mut::<COLUMNS>();
        let (narrow, tail) = rest.as_chunks_mut::<4>();
        for rows in rows.chunks(8 * stride) {
            let rows = self.join_columns(rows, stride, wide);
            let rows = self.join_columns(rows, stride, narrow);
            self.join_columns(rows, stride, tail.as_chunks_mut::<1>().0);
        }
    }

    /// Gives the rows from the next column on.
    #[inline(always)]
    fn join_columns<'a, const N: usize>(
        &self,
        rows: &'a [f32],
        stride: usize,
        into: &mut [[f32; N]],
    ) -> &'a [f32] {
        for (nth, lanes) in into.iter_mut().enumerate() {
            self.join_rows(&rows[nth * N..], stride, lanes);
        }
        &rows[into.len() * N..]
    }

    #[inline(always)]
    fn join_rows<const N: usize>(&self, rows: &[f32], stride: usize, into: &mut [f32; N]) {
        let (mut lanes, mut at) = ([self.0; N], 0);
        while let Some(row) = rows.get(at..at + N) {
            for lane in 0..N {
                lanes[lane] = self.1(lanes[lane], row[lane]);
            }
            at += stride;
        }
        for lane in 0..N {
            into[lane] = self.1(into[lane], lanes[lane]);
        }
    }
}

/// Adds up a power of two of summands, which lie end to end, in a binary tree.
pub(super) fn in_tree(dispatcher: &Dispatcher, summands: &[f32], output: &mut [f32]) {
    let (len, leaves) = (output.len(), summands.len() / output.len());
    dispatcher.vector_chunks(
        output,
        task_len(COLUMNS, COLUMNS * leaves),
        #[inline(always)]
        |start, chunk| {
            let mut sums = [[0.0; COLUMNS]; MOST_LEAVES];
            for (part, start) in chunk.chunks_mut(COLUMNS).zip((start..).step_by(COLUMNS)) {
                for (sum, summand) in sums.iter_mut().zip(summands.chunks_exact(len)) {
                    sum[..part.len()].copy_from_slice(&summand[start..][..part.len()]);
                }
                for pairs in (0..leaves.ilog2()).rev().map(|level| 1 << level) {
                    for pair in 0..pairs {
                        sums[pair] =
                            array::from_fn(|at| sums[2 * pair][at] + sums[2 * pair + 1][at]);
                    }
                }
                part.copy_from_slice(&sums[0][..part.len()]);
            }
        },
    );
}

pub(super) fn argmax(dispatcher: &Dispatcher, lines: Lines, x: &[f32], output: &mut [i64]) {
    let Lines { length, inner, .. } = lines;
    dispatcher.chunks(output, task_len(1, length), &|start, chunk| {
        for (winner, nth) in chunk.iter_mut().zip(start..) {
            let line = x[nth / inner * length * inner + nth % inner..].iter().step_by(inner);
            let mut best = f32::NEG_INFINITY;
            *winner = 0;
            for (&value, place) in line.zip(0..length as i64) {
                if value > best || (value.is_nan() && !best.is_nan()) {
                    (best, *winner) = (value, place);
                }
            }
        }
    });
}
