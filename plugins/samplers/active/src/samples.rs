//! Labels by sample. In each round, unlabelled samples are scored, and those that the model is
//! least sure of get their labels. Only labelled ones are trained on.

use std::collections::HashSet;
use std::fmt::Write;

use trainer_data::Mask;
use trainer_data::survey::classes;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::OBJECT_IDS;

use crate::config::Config;
use crate::following::Following;
use crate::strategy::{Strategy, keep_most_uncertain};

#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub index: u64,
    epoch: u64,
    /// `None` if it was chosen at random.
    doubt: Option<f32>,
    /// In a set that is rescanned: the sample's hash, and whether that has yet to be read.
    pub hash: Option<i64>,
    #[serde(default)]
    pub is_new: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    labelled: Vec<Choice>,
    /// The epoch of the last round, counted from 1.
    rounds: u64,
    /// While a scoring pass is under way, the most uncertain so far.
    scored: Option<Vec<(f32, u64)>>,
    #[serde(default)]
    following: Following,
}

pub struct BySample {
    config: Config,
    state: State,
    is_rescanned: bool,
}

impl BySample {
    /// So many of the unlabelled samples, at random.
    fn draw(&self, epoch: &Epoch, count: usize) -> Vec<u64> {
        let (key, length) = (epoch.key.named("pool"), epoch.dataset_length);
        let labelled: HashSet<_> = self.state.labelled.iter().map(|choice| choice.index).collect();
        (0..length)
            .map(|at| key.permute(length, at))
            .filter(|index| !labelled.contains(index))
            .take(count)
            .collect()
    }

    /// How many labels this round may add.
    fn allowance(&self, epoch: &Epoch) -> usize {
        let (Config { initial, add, budget, .. }, held) = (&self.config, self.state.labelled.len());
        let budget = budget.unwrap_or(usize::MAX).saturating_sub(self.state.following.lost);
        let budget = epoch.dataset_length.min(budget as u64) as usize;
        budget.saturating_sub(held).min(if held == 0 { *initial } else { *add })
    }

    fn reveal(
        &mut self,
        epoch: &Epoch,
        chosen: impl Iterator<Item = (Option<f32>, u64)>,
    ) -> Result<Request> {
        let State { labelled, rounds, .. } = &mut self.state;
        labelled.extend(chosen.map(|(doubt, index)| Choice {
            index,
            epoch: epoch.number + 1,
            doubt,
            hash: None,
            is_new: self.is_rescanned,
        }));
        *rounds = epoch.number + 1;
        host::info(format!("{} samples are labelled for epoch {rounds}", labelled.len()));
        self.show_labels()
    }

    fn show_labels(&self) -> Result<Request> {
        let (labelled, mut list) = (&self.state.labelled, String::from("index,epoch,doubt\n"));
        for Choice { index, epoch, doubt, .. } in labelled {
            writeln!(
                list,
                "{index},{epoch},{}",
                doubt.map(|doubt| doubt.to_string()).unwrap_or_default()
            )?;
        }
        host::keep("labelled.csv", list.as_bytes())?;
        Mask { labelled: labelled.iter().map(|choice| choice.index).collect() }.request()
    }
}

impl Sampler for BySample {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { initial, add, candidates, .. } = config;
        ensure!(
            data.field("target").is_ok() || data.field(OBJECT_IDS).is_err(),
            key = "by",
            "the samples have a class for each box; set by = \"object\""
        );
        ensure!(classes(data)?.len() > 1, "there is only one class");
        ensure!(initial > 0, key = "initial", "it must be at least 1");
        ensure!(candidates.is_none_or(|it| it >= add), key = "candidates", "it is less than `add`");
        let is_rescanned = data.field(Field::SAMPLE_HASH).is_ok();
        Ok(Self { config, state: State::default(), is_rescanned })
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        let State { following, labelled, .. } = &mut self.state;
        if self.is_rescanned
            && let Some(request) = following.request(epoch, labelled)
        {
            return Ok(request);
        }
        if std::mem::take(&mut following.has_moved) {
            return self.show_labels();
        }
        let (count, held) = (self.allowance(epoch), self.state.labelled.len() as u64);
        if !self.config.is_round(epoch, self.state.rounds) || count == 0 {
            let length = self.config.samples.unwrap_or(held);
            return Ok(Request::Begin(EpochPlan {
                length,
                distinct: length <= held,
                observe: Vec::new(),
            }));
        }
        if held == 0 || self.config.strategy == Strategy::Random {
            return self
                .reveal(epoch, self.draw(epoch, count).into_iter().map(|index| (None, index)));
        }
        if let Some(mut scored) = self.state.scored.take() {
            keep_most_uncertain(&mut scored, count);
            return self
                .reveal(epoch, scored.into_iter().map(|(doubt, index)| (Some(doubt), index)));
        }
        self.state.scored = Some(Vec::new());
        let indices = self.draw(epoch, self.config.candidates.unwrap_or(usize::MAX));
        Ok(Request::Score(Scoring { indices, tensors: vec!["output".into()] }))
    }

    /// An epoch that is longer than the labelled set goes through it again, in another order.
    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let held = self.state.labelled.len() as u64;
        ensure!(held > 0, "no sample is labelled yet");
        Ok(self.state.labelled
            [epoch.key.at(position / held).permute(held, position % held) as usize]
            .index)
    }

    fn observe(&mut self, seen: Observation) -> Result<()> {
        if self.state.following.observe(&seen)? {
            return Ok(());
        }
        let output = find(&seen.tensors, "output")?;
        let [_, classes @ (2..)] = output.shape[..] else {
            bail!("`output` is {:?}, not a score for each class", output.shape)
        };
        let doubts =
            output.values()?.chunks(classes).map(|scores| self.config.strategy.uncertainty(scores));
        let scored = self.state.scored.get_or_insert_default();
        scored.extend(doubts.zip(seen.indices).filter(|(doubt, _)| doubt.is_finite()));
        if scored.len() / 2 > self.config.add {
            keep_most_uncertain(scored, self.config.add);
        }
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(&self.state)
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        state::restore(state).map(|state| self.state = state)
    }
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, json, take_kept};

    use super::*;

    #[test]
    fn the_most_uncertain_samples_are_labelled_until_the_budget_is_spent() -> Result<()> {
        for strategy in ["margin", "entropy", "least-confident"] {
            let table = json!({"initial": 5, "add": 4, "budget": 11, "strategy": strategy});
            let mut active = BySample::open(config(&table)?, &classification_data(&[1], 2))?;
            let mut lengths = Vec::new();
            for number in 0..4 {
                let epoch = Epoch { number, dataset_length: 100, batch: 8, key: Key(number) };
                lengths.push(loop {
                    match active.prepare(&epoch)? {
                        Request::Begin(plan) => break plan.length,
                        // The lower its index, the closer a sample's two scores.
                        Request::Score(Scoring { indices, .. }) => {
                            indices.into_iter().try_for_each(|index| {
                                let output = Tensor::new([1, 2], vec![0.0, index as f32 / 20.0])?;
                                active.observe(Observation {
                                    indices: vec![index],
                                    tensors: vec![("output".into(), output)],
                                })
                            })?
                        }
                        _ => {}
                    }
                });
            }
            assert_eq!(lengths, [5, 9, 11, 11]);
            let chosen: Vec<_> = active.state.labelled.iter().map(|choice| choice.index).collect();
            let lowest: Vec<_> =
                (0..).filter(|index| !chosen[..5].contains(index)).take(6).collect();
            assert_eq!(chosen[5..], lowest);
            assert_eq!(String::from_utf8(take_kept().pop().unwrap().1)?.lines().count(), 12);
        }
        Ok(())
    }
}
