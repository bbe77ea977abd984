//! After an optional warm-up, the learning rate decays linearly to `min_lr`, and stays there.

use trainer_sdk::prelude::*;
use trainer_sdk::schedule::Fall;

struct Linear(Fall, Vec<Group>);

impl Scheduler for Linear {
    type Config = Fall;

    fn open(fall: Fall, groups: Vec<Group>) -> Result<Self> {
        fall.check(&groups).map(|()| Self(fall, groups))
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        Ok(self.0.decide(progress, &self.1, |done| 1.0 - done))
    }
}

scheduler!(Linear);
