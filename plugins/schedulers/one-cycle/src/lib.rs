//! PyTorch's `OneCycleLR`, with each group's learning rate as its `max_lr`. Momentum is not cycled.

use std::f64::consts::PI;

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The fraction of the schedule in which the learning rate rises to its peak.
    pct_start: f64,
    /// The peak learning rate divided by the initial one.
    div_factor: f64,
    /// The initial learning rate divided by the final one.
    final_div_factor: f64,
    /// The length of the schedule, the rise included. By default, the planned steps.
    length: Option<Span>,
}

impl Default for Config {
    fn default() -> Self {
        Self { pct_start: 0.3, div_factor: 25.0, final_div_factor: 1e4, length: None }
    }
}

struct OneCycle(Config, Vec<Group>);

impl Scheduler for OneCycle {
    type Config = Config;

    fn open(config: Config, groups: Vec<Group>) -> Result<Self> {
        let Config { pct_start, div_factor, final_div_factor, length } = config;
        let is_share = (0.0..=1.0).contains(&pct_start);
        ensure!(is_share, key = "pct_start", "{pct_start} is not in [0, 1]; write 30% as 0.3");
        for (key, divisor) in [("div_factor", div_factor), ("final_div_factor", final_div_factor)] {
            ensure!(divisor >= 1.0, key = key, "a divisor must be at least 1, not {divisor}");
        }
        let is_empty = length.is_some_and(Span::is_zero);
        ensure!(!is_empty, key = "length", "the length must be above 0");
        Ok(Self(config, groups))
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let Config { pct_start, div_factor, final_div_factor, length } = self.0;
        let steps = length.map_or(progress.planned_steps, |length| length.steps(progress)) as f64;
        let (step, peak) = (progress.step as f64, pct_start * steps - 1.0);
        let (first, last) = (1.0 / div_factor, 1.0 / div_factor / final_div_factor);
        let factor = if step < peak {
            ease(first, 1.0, step / peak)
        } else if step == peak {
            1.0
        } else {
            ease(1.0, last, ((step - peak) / (steps - 1.0 - peak)).min(1.0))
        };
        Ok(Decision::Rates(self.1.iter().map(|group| group.rate * factor).collect()))
    }
}

fn ease(from: f64, to: f64, done: f64) -> f64 {
    to + (from - to) * (1.0 + (PI * done).cos()) / 2.0
}

scheduler!(OneCycle);
