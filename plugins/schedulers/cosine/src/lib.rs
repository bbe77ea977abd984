//! After an optional warm-up, the learning rate decays to `min_lr` along half a cosine, and stays
//! there.

use std::f64::consts::PI;

use trainer_sdk::prelude::*;
use trainer_sdk::schedule::Fall;

struct Cosine(Fall, Vec<Group>);

impl Scheduler for Cosine {
    type Config = Fall;

    fn open(fall: Fall, groups: Vec<Group>) -> Result<Self> {
        fall.check(&groups).map(|()| Self(fall, groups))
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        Ok(self.0.decide(progress, &self.1, |done| (1.0 + (PI * done).cos()) / 2.0))
    }
}

scheduler!(Cosine);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, json, progress};

    use super::*;

    #[test]
    fn the_learning_rate_warms_up_then_decays_to_min_lr() -> Result<()> {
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
