//! Cross-entropy of logits, a row at a time while that is in the cache.

use trainer_core::Result;
use trainer_graph::Logits;

use super::lookup::check;
use super::reduce::{largest, sum, sum_of};
use crate::dispatcher::{Disjoint, Dispatcher, task_len};
use crate::math::decay;

/// What a row's logits give before any exponential is taken.
struct Row {
    top: f32,
    winner: i64,
    /// Less the top: the target's logit, and the sum of all.
    shifted: [f32; 2],
    classes: f32,
}

impl Row {
    #[inline(always)]
    fn of(logits: &[f32], target: i64) -> Self {
        const SPAN: usize = 256;
        let (mut top, mut first) = (f32::NEG_INFINITY, 0);
        for (span, start) in logits.chunks(SPAN).zip((0..).step_by(SPAN)) {
            let most = largest(span);
            if most > top || most.is_nan() && !top.is_nan() {
                (top, first) = (most, start);
            }
        }
        let winner =
            first + logits[first..].iter().take_while(|&&it| it != top && !it.is_nan()).count();
        let shifted = [logits[target as usize] - top, sum_of([logits], |[x]| x - top)];
        Self { top, winner: winner as i64, shifted, classes: logits.len() as f32 }
    }

    /// `total` is the sum of the exponentials.
    #[inline(always)]
    fn log_probabilities(&self, total: f32) -> [f32; 2] {
        let logarithm = libm::logf(total);
        [self.shifted[0] - logarithm, self.shifted[1] - self.classes * logarithm]
    }
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    Logits { width, classes, .. }: Logits,
    (logits, targets): (&[f32], &[i64]),
    (pairs, winners): (&mut [[f32; 2]], &mut [i64]),
) -> Result<()> {
    check(targets, classes)?;
    let winners = Disjoint::new(winners);
    dispatcher.vector_chunks(
        pairs,
        task_len(1, width),
        #[inline(always)]
        |first, pairs| {
            for (pair, nth) in pairs.iter_mut().zip(first..) {
                let logits = &logits[nth * width..][..classes];
                let row = Row::of(logits, targets[nth]);
                *pair = row.log_probabilities(sum_of(
                    [logits],
                    #[inline(always)]
                    |[x]| decay(x - row.top),
                ));
                // SAFETY: each row is run once.
                unsafe { winners.part(nth..nth + 1)[0] = row.winner };
            }
        },
    );
    Ok(())
}

pub(super) fn gradient(
    dispatcher: &Dispatcher,
    Logits { width, classes, .. }: Logits,
    (targets, given): (&[i64], &[[f32; 2]]),
    (logits, pairs, winners): (&mut [f32], &mut [[f32; 2]], &mut [i64]),
) -> Result<()> {
    check(targets, classes)?;
    let (pairs, winners) = (Disjoint::new(pairs), Disjoint::new(winners));
    dispatcher.vector_chunks(
        logits,
        task_len(width, width),
        #[inline(always)]
        |start, chunk| {
            for (logits, nth) in chunk.chunks_exact_mut(width).zip(start / width..) {
                let ((logits, padding), [of_target, of_all]) =
                    (logits.split_at_mut(classes), given[nth]);
                let row = Row::of(logits, targets[nth]);
                for x in &mut *logits {
                    *x = decay(*x - row.top);
                }
                let total = sum(logits);
                let share = (of_target + row.classes * of_all) / total;
                for x in &mut *logits {
                    *x = of_all - *x * share;
                }
                logits[targets[nth] as usize] += of_target;
                padding.fill(0.0);
                // SAFETY: each row is run once.
                unsafe {
                    pairs.part(nth..nth + 1)[0] = row.log_probabilities(total);
                    winners.part(nth..nth + 1)[0] = row.winner;
                }
            }
        },
    );
    Ok(())
}
