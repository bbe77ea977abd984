//! Layer norm and its gradients, a row at a time while that is in the first-level cache.

use trainer_graph::Rows;

use super::reduce::sum;
use crate::aligned::LINE;
use crate::dispatcher::{Dispatcher, prefetch_lines, task_len};

/// How many numbers a lane adds up before it hands its sum to the next level.
const STRETCH: usize = 128;

/// The sum of `term` over the elements of rows of one length.
#[inline(always)]
fn sum_of<const N: usize>(rows: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    let (len, mut total) = (rows[0].len(), [0.0; LINE]);
    let lines = rows.map(|row| row[..len].as_chunks::<LINE>().0);
    for first in (0..len / LINE).step_by(STRETCH) {
        let mut lanes = [0.0; LINE];
        for at in first..(len / LINE).min(first + STRETCH) {
            let line = lines.map(|lines| &lines[at]);
            for lane in 0..LINE {
                lanes[lane] += term(line.map(|line| line[lane]));
            }
        }
        total.iter_mut().zip(lanes).for_each(|(total, lane)| *total += lane);
    }
    (len - len % LINE..len).fold(sum(&total), |total, at| total + term(rows.map(|row| row[at])))
}

/// What takes a row to a mean of 0 and a deviation of 1.
#[derive(Clone, Copy)]
struct Standard {
    mean: f32,
    sharpness: f32,
}

impl Standard {
    #[inline(always)]
    fn of(rows: Rows, x: &[f32]) -> Self {
        prefetch_lines(x.as_ptr().wrapping_add(2 * x.len()), x.len());
        let mean = sum(x) / x.len() as f32;
        let variance = sum_of([x], |[x]| (x - mean) * (x - mean)) / x.len() as f32;
        Self { mean, sharpness: (variance + rows.epsilon()).sqrt().recip() }
    }

    #[inline(always)]
    fn apply(self, x: f32) -> f32 {
        (x - self.mean) * self.sharpness
    }
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    rows: Rows,
    [x, weight, bias]: [&[f32]; 3],
    output: &mut [f32],
) {
    let width = rows.width;
    dispatcher.vector_chunks(
        output,
        task_len(width, width),
        #[inline(always)]
        |start, chunk| {
            for (y, x) in chunk.chunks_exact_mut(width).zip(x[start..].chunks_exact(width)) {
                let standard = Standard::of(rows, x);
                for ((y, &x), (weight, bias)) in y.iter_mut().zip(x).zip(weight.iter().zip(bias)) {
                    *y = standard.apply(x) * weight + bias;
                }
            }
        },
    );
}

pub(super) fn gradient(
    dispatcher: &Dispatcher,
    rows: Rows,
    [given, x, weight]: [&[f32]; 3],
    output: &mut [f32],
) {
    let width = rows.width;
    dispatcher.vector_chunks(
        output,
        task_len(width, width),
        #[inline(always)]
        |start, chunk| {
            let inputs = given[start..].chunks_exact(width).zip(x[start..].chunks_exact(width));
            for (slopes, (given, x)) in chunk.chunks_exact_mut(width).zip(inputs) {
                let standard = Standard::of(rows, x);
                for (slope, (given, weight)) in slopes.iter_mut().zip(given.iter().zip(weight)) {
                    *slope = given * weight;
                }
                let level = sum(slopes) / width as f32;
                let tilt = sum_of([slopes, x], |[it, x]| it * standard.apply(x)) / width as f32;
                for (slope, &x) in slopes.iter_mut().zip(x) {
                    *slope = (*slope - (standard.apply(x) * tilt + level)) * standard.sharpness;
                }
            }
        },
    );
}

pub(super) fn weight_gradient(
    dispatcher: &Dispatcher,
    rows: Rows,
    [given, x]: [&[f32]; 2],
    output: &mut [f32],
) {
    let (width, group) = (rows.width, Rows::GROUP * rows.width);
    dispatcher.vector_chunks(
        output,
        task_len(width, group),
        #[inline(always)]
        |start, chunk| {
            let [given, x] = [given, x].map(|all| all[start * Rows::GROUP..].chunks(group));
            for (sums, (given, x)) in chunk.chunks_exact_mut(width).zip(given.zip(x)) {
                sums.fill(0.0);
                for (given, x) in given.chunks_exact(width).zip(x.chunks_exact(width)) {
                    let standard = Standard::of(rows, x);
                    for (sum, (given, &x)) in sums.iter_mut().zip(given.iter().zip(x)) {
                        *sum += given * standard.apply(x);
                    }
                }
            }
        },
    );
}
