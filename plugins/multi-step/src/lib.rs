//! Multiplies the rate by `gamma` at each milestone, with an optional warm-up.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    milestones: Vec<Span>,
    gamma: Option<f64>,
    #[serde(default)]
    warmup: WarmUp,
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
        let gamma = gamma.unwrap_or(0.1);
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
