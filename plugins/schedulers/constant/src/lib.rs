//! Keeps each group's learning rate as the config gives it, after an optional warm-up.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    #[serde(default)]
    warmup: WarmUp,
}

struct Constant {
    warmup: WarmUp,
    groups: Vec<Group>,
}

impl Scheduler for Constant {
    type Config = Config;

    fn open(config: Config, groups: Vec<Group>) -> Result<Self> {
        Ok(Self { warmup: config.warmup, groups })
    }

    fn decide(&mut self, progress: &Progress) -> Result<Decision> {
        Ok(self.warmup.apply(progress, self.groups.iter().map(|group| group.rate)))
    }
}

scheduler!(Constant);
