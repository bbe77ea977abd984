//! Folds of lines.
//!
//! Long sums are taken in levels of fixed length. That bounds the rounding error, and leaves the
//! order the same whatever the width of a vector or the number of threads.

use std::array;
use std::hint::black_box;

use trainer_graph::{Fold, Lines};

use super::elementwise::{maximum, minimum};
use crate::aligned::LINE;
use crate::dispatcher::{Dispatcher, task_len};
use crate::gemm::MOST_LEAVES;

/// How many numbers a lane folds before it hands its result to the next level.
const STRETCH: usize = 128;
/// The neighbouring lines that are folded together in registers.
pub(super) const COLUMNS: usize = 4 * LINE;

/// Folds `term` over the elements of rows of one length.
#[inline(always)]
fn fold_of<const N: usize>(
    rows: [&[f32]; N],
    term: impl Fn([f32; N]) -> f32,
    start: f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (len, mut total) = (rows[0].len(), [start; LINE]);
    let lines = rows.map(|row| row[..len].as_chunks::<LINE>().0);
    for first in (0..len / LINE).step_by(STRETCH) {
        let mut lanes = [start; LINE];
        for at in first..(len / LINE).min(first + STRETCH) {
            let line = lines.map(|lines| &lines[at]);
            for lane in 0..LINE {
                lanes[lane] = join(lanes[lane], term(line.map(|line| line[lane])));
            }
        }
        for lane in 0..LINE {
            total[lane] = join(total[lane], lanes[lane]);
        }
    }
    // Else the compiler cuts the loop above into the odd pieces that the one below takes.
    let mut total = black_box(total);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            total[lane] = join(total[lane], total[lane + half]);
        }
    }
    let mut result = total[0];
    for at in len - len % LINE..len {
        result = join(result, term(rows.map(|row| row[at])));
    }
    result
}

#[inline(always)]
pub(super) fn sum_of<const N: usize>(rows: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    fold_of(rows, term, 0.0, |a, b| a + b)
}

#[inline(always)]
pub(super) fn sum(line: &[f32]) -> f32 {
    sum_of([line], |[x]| x)
}

#[inline(always)]
pub(super) fn largest(line: &[f32]) -> f32 {
    fold_of([line], |[x]| x, f32::NEG_INFINITY, maximum)
}

#[inline(always)]
pub(super) fn fold_line(fold: Fold, line: &[f32]) -> f32 {
    match fold {
        Fold::Sum => sum(line),
        Fold::Max => largest(line),
        Fold::Min => fold_of([line], |[x]| x, f32::INFINITY, minimum),
    }
}

/// Joins each of `terms` to its place in `into`.
#[inline(always)]
pub(super) fn join(fold: Fold, into: &mut [f32], terms: &[f32]) {
    let pairs = into.iter_mut().zip(terms);
    match fold {
        Fold::Sum => pairs.for_each(|(sum, term)| *sum += term),
        Fold::Max => pairs.for_each(|(most, &term)| *most = maximum(*most, term)),
        Fold::Min => pairs.for_each(|(least, &term)| *least = minimum(*least, term)),
    }
}

/// The last level of a fold, whose `lines` hold the results of its parts.
pub(super) fn finish(
    dispatcher: &Dispatcher,
    fold: Fold,
    lines: Lines,
    parts: &[f32],
    output: &mut [f32],
) {
    let Lines { length, inner, .. } = lines;
    dispatcher.vector_chunks(
        output,
        task_len(COLUMNS, COLUMNS * length),
        #[inline(always)]
        |mut start, mut rest| {
            while !rest.is_empty() {
                let (columns, after) =
                    rest.split_at_mut(rest.len().min(COLUMNS).min(inner - start % inner));
                let rows = parts[start / inner * length * inner + start % inner..]
                    .chunks(inner)
                    .take(length);
                // There may be very many, so they are added in double precision.
                let mut sums = [0f64; COLUMNS];
                for (nth, row) in rows.enumerate() {
                    match fold {
                        Fold::Sum => sums[..columns.len()]
                            .iter_mut()
                            .zip(row)
                            .for_each(|(sum, &it)| *sum += f64::from(it)),
                        _ if nth == 0 => columns.copy_from_slice(&row[..columns.len()]),
                        _ => join(fold, columns, row),
                    }
                }
                if fold == Fold::Sum {
                    columns.iter_mut().zip(sums).for_each(|(column, sum)| *column = sum as f32);
                }
                (start, rest) = (start + columns.len(), after);
            }
        },
    );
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
                part.copy_from_slice(&add_pairs(&mut sums[..leaves])[..part.len()]);
            }
        },
    );
}

/// The sum of a power of two of rows, in a binary tree.
#[inline(always)]
pub(super) fn add_pairs(sums: &mut [[f32; COLUMNS]]) -> &[f32; COLUMNS] {
    for pairs in (0..sums.len().ilog2()).rev().map(|level| 1 << level) {
        for pair in 0..pairs {
            sums[pair] = array::from_fn(|at| sums[2 * pair][at] + sums[2 * pair + 1][at]);
        }
    }
    &sums[0]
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
