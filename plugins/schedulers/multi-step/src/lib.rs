//! Multiplies the learning rate by `gamma` at each milestone, with an optional warm-up.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The steps or epochs after which the learning rate drops.
    #[schemars(example = vec!["2 epochs", "4 epochs"])]
    milestones: Vec<Span>,
    /// The factor of each drop, above 0. One above 1 raises the learning rate.
    #[serde(default = "a_tenth")]
    gamma: f64,
    #[serde(default)]
    warmup: WarmUp,
}

fn a_tenth() -> f64 {
    0.1
}

struct MultiStep {
    milestones: Vec<Span>,
    gamma: f64,
    warmup: WarmUp,
    groups: Vec<Group>,
}

impl Scheduler for MultiStep {
    type Config = Config;

    fn open(Config { milestones, gamma, warmup }: Config, groups: Vec<Group>) -> Result<Self> {
        ensure!(gamma > 0.0, key = "gamma", "gamma must be above 0, not {gamma}");
        Ok(Self { milestones, gamma, warmup, groups })
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let passed = self.milestones.iter().filter(|milestone| milestone.is_over(progress));
        let factor: f64 = passed.map(|_| self.gamma).product();
        Ok(self.warmup.apply(progress, self.groups.iter().map(|group| group.rate * factor)))
    }
}

scheduler!(MultiStep);
