//! The speed of training, from the times of events. As in the summary, evaluation is left out.

use crate::event::{Event, Record};

/// Steps left out of the speed: they make the plans and touch the memory for the first time.
pub const WARM_UP_STEPS: u64 = 3;
/// The least seconds that one reading covers, since quick steps are logged in bursts.
const WINDOW: f64 = 0.05;

#[derive(Clone, Copy, Default)]
struct Work {
    samples: f64,
    seconds: f64,
}

impl Work {
    fn speed(self) -> Option<f64> {
        (self.seconds >= WINDOW).then(|| self.samples / self.seconds)
    }
}

#[derive(Default)]
pub struct Throughput {
    last_work: Option<f64>,
    steps: u64,
    window: Work,
    attempt: Work,
}

impl Throughput {
    /// Gives the samples per second whenever a step fills a window.
    pub fn note(&mut self, &Record { time, ref event }: &Record) -> Option<f64> {
        if event.begins_attempt() {
            *self = Self::default();
        }
        let since = event.is_work().then(|| self.last_work.replace(time))?;
        let Event::Step(step) = event else { return None };
        self.steps += 1;
        let seconds = (time - since.filter(|_| self.steps > WARM_UP_STEPS)?).max(0.0);
        let samples = step.samples as f64;
        for work in [&mut self.window, &mut self.attempt] {
            *work = Work { samples: work.samples + samples, seconds: work.seconds + seconds };
        }
        self.window.speed().inspect(|_| self.window = Work::default())
    }

    /// Since the last resume.
    pub fn samples_per_second(&self) -> Option<f64> {
        self.attempt.speed()
    }

    pub fn seconds_for(&self, steps: u64) -> Option<f64> {
        let timed = self.steps.checked_sub(WARM_UP_STEPS).filter(|timed| *timed > 0)?;
        Some(self.attempt.seconds / timed as f64 * steps as f64)
    }
}
