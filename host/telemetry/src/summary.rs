//! The summary, as events add to it.

use std::time::{Duration, Instant};

use trainer_checkpoint::{Record, Summary};
use trainer_control::{Notice, TrainState};
use trainer_core::Evaluation;

use crate::throughput::WARM_UP_STEPS;

pub struct SummaryBuilder {
    pub summary: Summary,
    steps_taken: u64,
    last_work: Instant,
    timed: Duration,
    timed_samples: usize,
}

impl SummaryBuilder {
    pub fn new(ranks: usize, train_state: &TrainState) -> Self {
        let summary = Summary {
            steps: train_state.cursor.step,
            micro_batches: vec![0; ranks],
            skipped_samples: train_state
                .skipped_samples
                .samples
                .iter()
                .map(|it| it.name.clone())
                .collect(),
            skipped_steps: train_state.skipped_steps.clone(),
            ..Summary::default()
        };
        let (last_work, timed) = (Instant::now(), Duration::ZERO);
        Self { summary, steps_taken: 0, last_work, timed, timed_samples: 0 }
    }

    /// Time spent recovering counts against the step that it held up.
    pub fn add(&mut self, event: &Notice) {
        let summary = &mut self.summary;
        match event {
            Notice::Step(step) => {
                summary.steps = step.step;
                for &(rank, count) in &step.computed {
                    let counts = &mut summary.micro_batches;
                    counts.resize(counts.len().max(rank + 1), 0);
                    counts[rank] += count as u64;
                }
                self.steps_taken += 1;
                if self.steps_taken > WARM_UP_STEPS {
                    self.timed += self.last_work.elapsed();
                    self.timed_samples += step.samples;
                    summary.samples_per_second =
                        Some(self.timed_samples as f64 / self.timed.as_secs_f64());
                }
            }
            Notice::Evaluated { evaluation, samples, skipped, .. } => {
                summary.eval =
                    Some(with_evaluation(Record::default(), evaluation, *samples, *skipped));
            }
            Notice::Scored { .. } | Notice::Revised { .. } => {}
            Notice::RolledBack { step } => return summary.steps = *step,
            _ => return,
        }
        self.last_work = Instant::now();
    }
}

pub fn with_evaluation(
    record: Record,
    evaluation: &Evaluation,
    samples: u64,
    skipped: u64,
) -> Record {
    record.with("samples", samples).with("skipped", skipped).with_figures(&evaluation.figures)
}
