//! Softmax and log-softmax.

use trainer_graph::Lines;

use super::elementwise::maximum;
use super::reduce::{largest, sum};
use crate::dispatcher::{Dispatcher, task_len};
use crate::math::exp;

/// Lines that lie side by side are taken this many at a time.
const COLUMNS: usize = 256;

pub(super) fn softmax(
    dispatcher: &Dispatcher,
    log: bool,
    lines: Lines,
    x: &[f32],
    output: &mut [f32],
) {
    let (inner, matrix) = (lines.inner, lines.length * lines.inner);
    dispatcher.vector_chunks(
        output,
        task_len(matrix, 2 * matrix),
        #[inline(always)]
        |start, chunk| {
            for (y, x) in chunk.chunks_exact_mut(matrix).zip(x[start..].chunks_exact(matrix)) {
                if inner > 1 {
                    for first in (0..inner).step_by(COLUMNS) {
                        of_columns(
                            log,
                            &x[first..],
                            inner,
                            COLUMNS.min(inner - first),
                            &mut y[first..],
                        );
                    }
                    continue;
                }
                let top = largest(x);
                for (y, x) in y.iter_mut().zip(x) {
                    *y = exp(x - top);
                }
                let total = sum(y);
                let logarithm = if log { libm::logf(total) } else { 0.0 };
                for (y, x) in y.iter_mut().zip(x) {
                    *y = if log { x - top - logarithm } else { *y / total };
                }
            }
        },
    );
}

/// Of the first `width` columns of rows that start `stride` apart.
#[inline(always)]
fn of_columns(log: bool, x: &[f32], stride: usize, width: usize, y: &mut [f32]) {
    let (tops, totals) = (&mut [f32::NEG_INFINITY; COLUMNS][..width], &mut [0.0; COLUMNS][..width]);
    for row in x.chunks(stride) {
        for (top, &x) in tops.iter_mut().zip(row) {
            *top = maximum(*top, x);
        }
    }
    for (y, x) in y.chunks_mut(stride).zip(x.chunks(stride)) {
        for ((y, x), (top, total)) in y.iter_mut().zip(x).zip(tops.iter().zip(&mut *totals)) {
            *y = exp(x - top);
            *total += f64::from(*y);
        }
    }
    let divisors = &mut [0.0; COLUMNS][..width];
    for (divisor, &total) in divisors.iter_mut().zip(&*totals) {
        *divisor = if log { libm::logf(total as f32) } else { total as f32 };
    }
    for (y, x) in y.chunks_mut(stride).zip(x.chunks(stride)) {
        for ((y, x), (top, divisor)) in y.iter_mut().zip(x).zip(tops.iter().zip(&*divisors)) {
            *y = if log { x - top - divisor } else { *y / divisor };
        }
    }
}
