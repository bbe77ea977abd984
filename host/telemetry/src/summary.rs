//! `summary.json`, as events add to it.

use std::time::{Duration, Instant};

use trainer_checkpoint::{EvalSummary, Summary};
use trainer_control::TrainState;

use crate::event::{Eval, Event};
use crate::throughput::WARM_UP_STEPS;

pub struct SummaryBuilder {
    pub summary: Summary,
    steps_taken: u64,
    last_work: Instant,
    timed: Duration,
    timed_samples: usize,
}

impl SummaryBuilder {
    pub fn new(ranks: usize, start: &TrainState) -> Self {
        let skipped = start.skipped_samples.samples.iter();
        let summary = Summary {
            steps: start.cursor.step,
            micro_batches: vec![0; ranks],
            skipped_samples: skipped.map(|it| it.name.clone()).collect(),
            skipped_steps: start.skipped_steps.clone(),
            ..Summary::default()
        };
        let (last_work, timed) = (Instant::now(), Duration::ZERO);
        Self { summary, steps_taken: 0, last_work, timed, timed_samples: 0 }
    }

    /// Time spent recovering counts against the step that it held up.
    pub fn add(&mut self, event: &Event) {
        let summary = &mut self.summary;
        match event {
            Event::Step(step) => {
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
            &Event::Eval(Eval { samples, skipped, ref metrics, .. }) => {
                summary.eval = Some(EvalSummary { samples, skipped, metrics: metrics.clone() });
            }
            Event::RolledBack { step } => summary.steps = *step,
            _ => {}
        }
        if event.is_work() {
            self.last_work = Instant::now();
        }
    }
}
