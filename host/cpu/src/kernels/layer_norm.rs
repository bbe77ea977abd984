//! Layer norm, RMS norm and their gradients, a row at a time while that is in the first-level cache.

use trainer_graph::Rows;

use super::reduce::{sum, sum_of};
use crate::dispatcher::{Disjoint, Dispatcher, prefetch_lines, task_len};

/// What takes a row to a deviation of 1, and for layer norm to a mean of 0.
#[derive(Clone, Copy)]
struct Standard {
    mean: f32,
    sharpness: f32,
}

impl Standard {
    #[inline(always)]
    fn of(rows: Rows, x: &[f32]) -> Self {
        prefetch_lines(x.as_ptr().wrapping_add(2 * x.len()), x.len());
        let mean = if rows.centred { sum(x) / x.len() as f32 } else { 0.0 };
        let variance = sum_of([x], |[x]| (x - mean) * (x - mean)) / x.len() as f32;
        Self { mean, sharpness: (variance + rows.epsilon.get()).sqrt().recip() }
    }

    #[inline(always)]
    fn apply(self, x: f32) -> f32 {
        (x - self.mean) * self.sharpness
    }
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    rows: Rows,
    [x, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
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
                for ((y, &x), weight) in y.iter_mut().zip(x).zip(weight) {
                    *y = standard.apply(x) * weight;
                }
                y.iter_mut().zip(bias.unwrap_or_default()).for_each(|(y, bias)| *y += bias);
            }
        },
    );
}

pub(super) fn gradient(
    dispatcher: &Dispatcher,
    rows: Rows,
    [given, x, weight]: [&[f32]; 3],
    addend: Option<&[f32]>,
    [output, sums]: [&mut [f32]; 2],
) {
    let (width, sums) = (rows.width, Disjoint::new(sums));
    dispatcher.vector_chunks(
        output,
        Rows::GROUP * width,
        #[inline(always)]
        |start, chunk| {
            let first = start / Rows::GROUP * 2;
            // SAFETY: each group of rows is run once, and has its own two rows of sums.
            let sums = unsafe { sums.part(first..first + 2 * width) };
            sums.fill(0.0);
            let (of_weight, of_bias) = sums.split_at_mut(width);
            for (slopes, at) in chunk.chunks_exact_mut(width).zip((start..).step_by(width)) {
                let (given, x) = (&given[at..][..width], &x[at..][..width]);
                prefetch_lines(given.as_ptr().wrapping_add(2 * width), width);
                let standard = Standard::of(rows, x);
                for ((of_weight, of_bias), (given, &x)) in
                    of_weight.iter_mut().zip(&mut *of_bias).zip(given.iter().zip(x))
                {
                    *of_weight += given * standard.apply(x);
                    *of_bias += given;
                }
                for (slope, (given, weight)) in slopes.iter_mut().zip(given.iter().zip(weight)) {
                    *slope = given * weight;
                }
                let level = if rows.centred { sum(slopes) / width as f32 } else { 0.0 };
                let tilt = sum_of([slopes, x], |[it, x]| it * standard.apply(x)) / width as f32;
                for (slope, &x) in slopes.iter_mut().zip(x) {
                    *slope = (*slope - (standard.apply(x) * tilt + level)) * standard.sharpness;
                }
                let addend = addend.map_or(&[][..], |all| &all[at..]);
                slopes.iter_mut().zip(addend).for_each(|(slope, addend)| *slope += addend);
            }
        },
    );
}
