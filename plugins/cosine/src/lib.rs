//! After an optional warm-up, the rate falls to `min_lr` along half a cosine, and stays there.

use std::f64::consts::PI;

use trainer_sdk::prelude::*;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    min_lr: f64,
    /// From the start of the run, so it includes the warm-up.
    length: Option<Span>,
    warmup: WarmUp,
}

struct Cosine {
    config: Config,
    groups: Vec<Group>,
}

impl Scheduler for Cosine {
    type Config = Config;

    fn open(config: Config, groups: Vec<Group>) -> Result<Self> {
        let Config { min_lr, length, .. } = config;
        let highest = groups.iter().map(|group| group.rate).fold(0.0, f64::max);
        let in_range = (0.0..=highest).contains(&min_lr);
        ensure!(in_range, key = "min_lr", "{min_lr} is not between 0 and the full rate, {highest}");
        let empty = matches!(length, Some(Span::Steps(0) | Span::Epochs(0.0)));
        ensure!(!empty, key = "length", "the length must be above 0");
        Ok(Self { config, groups })
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        let Config { min_lr, length, warmup } = self.config;
        let start = warmup.0.steps(progress);
        let end = length.map_or(progress.planned_steps, |length| length.steps(progress));
        let done = progress.step.saturating_sub(start) as f64;
        let share = (done / end.saturating_sub(start).max(1) as f64).min(1.0);
        let height = (1.0 + (PI * share).cos()) / 2.0;
        let rates = self.groups.iter().map(|group| min_lr + (group.rate - min_lr) * height);
        Ok(warmup.apply(progress, rates))
    }
}

scheduler!(Cosine);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, json, progress};

    use super::*;

    #[test]
    fn rises_then_falls_then_stays() -> Result<()> {
        let table = json!({"warmup": 2, "min_lr": 0.2, "length": "1 epoch"});
        let mut cosine =
            Cosine::open(config(&table)?, vec![Group { name: "all".into(), rate: 1.0 }])?;
        let expected = [0.5, 1.0, 1.0, 0.882_842_712, 0.6, 0.317_157_288, 0.2, 0.2];
        for (step, expected) in (0..).zip(expected) {
            let Decision::Rates(rates) = cosine.decide(&progress(step, 6, 100))? else {
                bail!("it stopped at step {step}");
            };
            assert!((rates[0] - expected).abs() < 1e-8, "step {step}: {rates:?}");
        }
        Ok(())
    }
}
