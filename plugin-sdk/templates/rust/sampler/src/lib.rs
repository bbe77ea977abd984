//! Each epoch takes a stretch of the set in order, from a random place, wrapping round.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Stretch {
    /// The fraction of the set that an epoch takes, in (0, 1].
    share: f64,
}

impl Default for Stretch {
    fn default() -> Self {
        Self { share: 1.0 }
    }
}

impl Sampler for Stretch {
    type Config = Self;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        let share = config.share;
        ensure!(share > 0.0 && share <= 1.0, key = "share", "{share} is not in (0, 1]");
        Ok(config)
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        let length = (self.share * epoch.dataset_length as f64).ceil() as u64;
        Ok(Request::Begin(EpochPlan { length, distinct: true, observe: Vec::new() }))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        // The start follows from the epoch's key, so there is no state to save.
        let start = epoch.key.stream().below(epoch.dataset_length);
        Ok((start + position) % epoch.dataset_length)
    }
}

sampler!(Stretch);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, epoch, json};

    use super::*;

    #[test]
    fn an_epoch_takes_its_share_in_order() -> Result<()> {
        let data = classification_data(&[4], 2);
        let mut sampler = Stretch::open(config(&json!({ "share": 0.9 }))?, &data)?;
        let epoch = epoch(0, 100);
        assert!(matches!(sampler.prepare(&epoch)?, Request::Begin(plan) if plan.length == 90));
        let start = sampler.index(&epoch, 0)?;
        for position in 1..90 {
            assert_eq!(sampler.index(&epoch, position)?, (start + position) % 100);
        }
        Ok(())
    }
}
