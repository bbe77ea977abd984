//! The sampler's keys.

use std::num::NonZeroU64;

use trainer_sdk::prelude::*;

use crate::strategy::Strategy;

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    #[default]
    Sample,
    Object,
}

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// What has a label: a sample, or each object in one.
    #[serde(default)]
    pub by: Unit,
    /// The number of labels in the first round, chosen at random. By object, it may be 0.
    #[schemars(example = 16)]
    pub initial: usize,
    /// The number of labels revealed in each later round.
    #[schemars(example = 8)]
    pub add: usize,
    /// The number of epochs from one round to the next.
    #[serde(default = "each_epoch")]
    pub every: NonZeroU64,
    /// The most labels to reveal in all. By default, there is no limit.
    pub budget: Option<usize>,
    /// How many samples are drawn at random to choose from: unlabelled ones to score in a round,
    /// or by object, any to train on in an epoch. By default, all of them.
    pub candidates: Option<usize>,
    /// The length of an epoch. By default, each labelled sample comes once, as do the candidates
    /// if labels are by object.
    pub samples: Option<u64>,
    /// What gets labels: those with the smallest gap between their two likeliest classes
    /// (`"margin"`), the highest entropy, or the lowest top probability (`"least-confident"`), or
    /// any at random.
    #[serde(default)]
    pub strategy: Strategy,
}

fn each_epoch() -> NonZeroU64 {
    NonZeroU64::MIN
}

impl Config {
    pub fn check(&self) -> Result<()> {
        let Self { initial, budget, samples, .. } = *self;
        ensure!(budget.is_none_or(|it| it >= initial), key = "budget", "it is less than `initial`");
        ensure!(samples != Some(0), key = "samples", "it must be at least 1");
        Ok(())
    }

    /// Whether a round comes before this epoch. `last` is the last round's epoch counted from 1, or
    /// 0 if there has been none.
    pub fn is_round(&self, epoch: &Epoch, last: u64) -> bool {
        last == 0 || (epoch.number + 1).saturating_sub(last) >= self.every.get()
    }
}
