//! Kernels that work along lines.
//!
//! Long sums are taken in two levels of fixed length. That bounds the rounding error, and leaves
//! the order the same whatever the width of a vector.

use trainer_graph::{Fold, Lines};

use super::elementwise::{maximum, minimum};
use crate::aligned::LINE;
use crate::processor::{Processor, task_len};

/// How many numbers a lane folds before it hands its result to the second level.
const STRETCH: usize = 128;
/// The fewest neighbouring lines that a task takes, so that it reads rows in long runs.
const COLUMNS: usize = 4 * LINE;

pub(super) fn reduce(
    processor: &Processor,
    fold: Fold,
    lines: Lines,
    x: &[f32],
    output: &mut [f32],
) {
    match fold {
        Fold::Sum => Folder { start: 0.0, join: |a, b| a + b }.run(processor, lines, x, output),
        Fold::Max => {
            Folder { start: f32::NEG_INFINITY, join: maximum }.run(processor, lines, x, output)
        }
        Fold::Min => {
            Folder { start: f32::INFINITY, join: minimum }.run(processor, lines, x, output)
        }
    }
}

struct Folder<F> {
    start: f32,
    join: F,
}

impl<F: Fn(f32, f32) -> f32 + Sync> Folder<F> {
    fn run(&self, processor: &Processor, lines: Lines, x: &[f32], output: &mut [f32]) {
        let Lines { length, inner, .. } = lines;
        let unit = inner.min(COLUMNS);
        processor.vector_chunks(
            output,
            task_len(unit, unit * length),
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
                    let (outer, column) = (start / inner, start % inner);
                    let (part, rest) = chunk.split_at_mut(chunk.len().min(inner - column));
                    let matrix = &x[outer * length * inner..][..length * inner];
                    self.columns(&matrix[column..], inner, part);
                    (start, chunk) = (start + part.len(), rest);
                }
            },
        );
    }

    #[inline(always)]
    fn contiguous(&self, line: &[f32]) -> f32 {
        let (whole, tail) = line.split_at(line.len() - line.len() % LINE);
        let mut result = self.start;
        if !whole.is_empty() {
            let mut lanes = [self.start; LINE];
            for rows in whole.chunks(STRETCH * LINE) {
                self.stretch(rows, LINE, &mut lanes);
            }
            result = lanes.into_iter().fold(result, &self.join);
        }
        tail.iter().copied().fold(result, &self.join)
    }

    /// Folds the first columns of rows that start `stride` apart.
    #[inline(always)]
    fn columns(&self, rows: &[f32], stride: usize, output: &mut [f32]) {
        output.fill(self.start);
        let (vectors, tail) = output.as_chunks_mut::<LINE>();
        for rows in rows.chunks(STRETCH * stride) {
            for (at, lanes) in vectors.iter_mut().enumerate() {
                self.stretch(&rows[at * LINE..], stride, lanes);
            }
            for (at, lane) in tail.iter_mut().enumerate() {
                self.stretch(
                    &rows[vectors.len() * LINE + at..],
                    stride,
                    std::array::from_mut(lane),
                );
            }
        }
    }

    #[inline(always)]
    fn stretch<const N: usize>(&self, rows: &[f32], stride: usize, into: &mut [f32; N]) {
        let (mut lanes, mut at) = ([self.start; N], 0);
        while let Some(row) = rows.get(at..at + N) {
            for lane in 0..N {
                lanes[lane] = (self.join)(lanes[lane], row[lane]);
            }
            at += stride;
        }
        for lane in 0..N {
            into[lane] = (self.join)(into[lane], lanes[lane]);
        }
    }
}

pub(super) fn argmax(processor: &Processor, lines: Lines, x: &[f32], output: &mut [i64]) {
    let Lines { length, inner, .. } = lines;
    processor.chunks(output, task_len(1, length), &|start, chunk| {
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

pub(super) fn softmax(
    processor: &Processor,
    log: bool,
    lines: Lines,
    x: &[f32],
    output: &mut [f32],
) {
    let (inner, matrix) = (lines.inner, lines.length * lines.inner);
    processor.chunks(output, task_len(matrix, 8 * matrix), &|start, chunk| {
        for (y, x) in chunk.chunks_exact_mut(matrix).zip(x[start..].chunks_exact(matrix)) {
            for column in 0..inner {
                softmax_line(log, &x[column..], inner, &mut y[column..]);
            }
        }
    });
}

fn softmax_line(log: bool, x: &[f32], stride: usize, y: &mut [f32]) {
    let places = (0..x.len()).step_by(stride);
    let largest = places.clone().map(|at| x[at]).fold(f32::NEG_INFINITY, maximum);
    let mut sum = 0.0;
    for at in places.clone() {
        y[at] = libm::expf(x[at] - largest);
        sum += f64::from(y[at]);
    }
    if log {
        let logarithm = libm::logf(sum as f32);
        places.for_each(|at| y[at] = x[at] - largest - logarithm);
    } else {
        places.for_each(|at| y[at] /= sum as f32);
    }
}
