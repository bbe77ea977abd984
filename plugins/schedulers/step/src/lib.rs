//! Multiplies the learning rate by `gamma` at regular intervals, with an optional warm-up.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The steps or epochs between drops.
    #[schemars(example = &"2 epochs")]
    every: Span,
    /// The factor of each drop, above 0. One above 1 raises the learning rate.
    #[serde(default = "a_tenth")]
    gamma: f64,
    #[serde(default)]
    warmup: WarmUp,
}

fn a_tenth() -> f64 {
    0.1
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
        ensure!(gamma > 0.0, key = "gamma", "gamma must be above 0, not {gamma}");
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

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, json, progress};

    use super::*;

    #[test]
    fn takes_any_gamma_above_0() -> Result<()> {
        let open = |gamma: f64| {
            let groups = vec![Group { name: "all".into(), rate: 1.0 }];
            Step::open(config(&json!({"every": 2, "gamma": gamma}))?, groups)
        };
        assert_eq!(open(2.0)?.decide(&progress(4, 6, 100))?, Decision::Rates(vec![4.0]));
        assert_eq!(open(0.0).err().and_then(|error| error.key).as_deref(), Some("gamma"));
        Ok(())
    }
}
