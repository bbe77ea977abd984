//! Multiplies the rate by `gamma` at regular intervals, with an optional warm-up.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    every: Span,
    gamma: Option<f64>,
    #[serde(default)]
    warmup: WarmUp,
}

struct Step {
    every: Span,
    gamma: f64,
    warmup: WarmUp,
    groups: Vec<Group>,
}

impl Scheduler for Step {
    type Config = Config;

    fn open(Config { every, gamma, warmup }: Config, groups: Vec<Group>) -> Result<Self> {
        let gamma = gamma.unwrap_or(0.1);
        ensure!(gamma > 0.0 && gamma <= 1.0, key = "gamma", "{gamma} is not in (0, 1]");
        ensure!(!every.is_zero(), key = "every", "the interval must be above 0");
        Ok(Self { every, gamma, warmup, groups })
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let drops = match self.every {
            // Counted in epochs, since those may differ in length.
            Span::Epochs(epochs) if epochs.fract() == 0.0 => progress.epoch / epochs as u64,
            every => progress.step / every.steps(progress).max(1),
        };
        let factor = self.gamma.powf(drops as f64);
        Ok(self.warmup.apply(progress, self.groups.iter().map(|group| group.rate * factor)))
    }
}

scheduler!(Step);
