//! Labels by object. Every box is trained on, with its class or without, so training itself shows
//! which ones the model is least sure of.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::mem;

use trainer_sdk::prelude::*;
use trainer_vision::annotations::ObjectMask;
use trainer_vision::boxes::{OBJECT_IDS, OBJECT_LOGITS, classes};

use crate::config::Config;
use crate::strategy::{Strategy, keep_most_uncertain};

/// A sample's index, and an object's id within it.
type Id = (u64, i64);

#[derive(Serialize, Deserialize)]
struct Choice {
    id: Id,
    epoch: u64,
    /// `None` if it was chosen at random.
    doubt: Option<f32>,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    chosen: Vec<Choice>,
    /// The epoch of the last round, counted from 1.
    last_round: u64,
    /// The objects of the last epoch, in the order they came, each with the model's doubt.
    seen: Vec<(f32, Id)>,
    /// The set has been read for its objects, since no epoch has shown them yet.
    is_read: bool,
    /// The dataset has been told what to hide.
    is_masked: bool,
}

pub struct ByObject {
    config: Config,
    state: State,
    /// The samples that have a label, in order.
    labelled: Vec<u64>,
}

impl ByObject {
    fn set_state(&mut self, state: State) {
        let samples = BTreeSet::from_iter(state.chosen.iter().map(|choice| choice.id.0));
        (self.state, self.labelled) = (state, samples.into_iter().collect());
    }

    fn candidates(&self, length: u64) -> u64 {
        self.config.candidates.map_or(length, |it| length.min(it as u64))
    }

    fn length(&self, epoch: &Epoch) -> u64 {
        let usual = self.candidates(epoch.dataset_length) + self.labelled.len() as u64;
        self.config.samples.unwrap_or(usual)
    }

    /// How many labels to reveal before this epoch, and how to choose them.
    fn round(&self, epoch: &Epoch) -> (usize, Strategy) {
        let (Config { initial, add, budget, strategy, .. }, state) = (&self.config, &self.state);
        let left = budget.unwrap_or(usize::MAX).saturating_sub(state.chosen.len());
        match state.last_round {
            0 if *initial > 0 => (*initial, Strategy::Random),
            last if epoch.number > 0 && self.config.is_round(epoch, last) => {
                (left.min(*add), *strategy)
            }
            _ => (0, *strategy),
        }
    }

    /// An object that came several times counts as it was last seen.
    fn choose(&self, epoch: &Epoch, count: usize, strategy: Strategy) -> Vec<Choice> {
        let mut hidden = BTreeMap::new();
        hidden.extend(self.state.seen.iter().map(|&(doubt, id)| (id, doubt)));
        self.state.chosen.iter().for_each(|choice| _ = hidden.remove(&choice.id));
        let (key, is_random) = (epoch.key.named("objects"), strategy == Strategy::Random);
        let rank = |(id @ (index, object), doubt): (Id, f32)| {
            (if is_random { key.at(index).uniform(object as u64) } else { doubt }, id)
        };
        let mut ranked = hidden.into_iter().map(rank).collect();
        keep_most_uncertain(&mut ranked, count);
        let choice = |(doubt, id)| Choice {
            id,
            epoch: epoch.number + 1,
            doubt: (!is_random).then_some(doubt),
        };
        ranked.into_iter().map(choice).collect()
    }

    fn show_labels(&mut self) -> Result<Request> {
        let mut list = String::from("index,object,epoch,doubt\n");
        for Choice { id: (index, object), epoch, doubt } in &self.state.chosen {
            let doubt = doubt.map(|doubt| doubt.to_string()).unwrap_or_default();
            writeln!(list, "{index},{object},{epoch},{doubt}")?;
        }
        host::keep("labelled.csv", list.as_bytes())?;
        self.state.is_masked = true;
        let (labelled, objects) = self.state.chosen.iter().map(|choice| choice.id).unzip();
        ObjectMask { labelled, objects }.request()
    }
}

impl Sampler for ByObject {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        ensure!(
            data.field(OBJECT_IDS).is_ok(),
            key = "by",
            "the samples have no `{OBJECT_IDS}`, as the coco and frames datasets give them"
        );
        ensure!(
            data.field(Field::SAMPLE_HASH).is_err(),
            key = "by",
            "objects cannot be followed through a set that changes; leave out `rescan`"
        );
        ensure!(classes(data)? > 1, "there is only one class");
        ensure!(config.candidates != Some(0), key = "candidates", "it must be at least 1");
        let this = Self { config, state: State::default(), labelled: Vec::new() };
        let candidates = this.candidates(data.length);
        ensure!(
            this.config.samples.is_none_or(|it| it >= candidates),
            key = "samples",
            "an epoch has {candidates} candidates; raise this, or lower `candidates`"
        );
        Ok(this)
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        let (count, strategy) = self.round(epoch);
        if count > 0 && epoch.number == 0 && !mem::replace(&mut self.state.is_read, true) {
            let indices = (0..epoch.dataset_length).collect();
            return Ok(Request::Read(Scoring { indices, tensors: vec![OBJECT_IDS.into()] }));
        }
        if count > 0 {
            let (new, mut state) =
                (self.choose(epoch, count, strategy), mem::take(&mut self.state));
            state.chosen.extend(new);
            state.last_round = epoch.number + 1;
            let (held, number) = (state.chosen.len(), state.last_round);
            host::info(format!("{held} objects are labelled for epoch {number}"));
            self.set_state(state);
        }
        self.state.seen = Vec::new();
        if count > 0 || !self.state.is_masked {
            return self.show_labels();
        }
        // Even where no round follows: a run may go on from this one with other keys, and a loss
        // without these logits would take a box without a class for background.
        let observe = vec![OBJECT_IDS.into(), OBJECT_LOGITS.into()];
        Ok(Request::Begin(EpochPlan { length: self.length(epoch), distinct: false, observe }))
    }

    /// The candidates, shuffled among rounds of the samples that have a label.
    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let (key, all, held) = (epoch.key, epoch.dataset_length, self.labelled.len() as u64);
        let place = key.permute(self.length(epoch), position);
        Ok(match place.checked_sub(self.candidates(all)) {
            Some(nth) if held > 0 => {
                self.labelled[key.at(nth / held).permute(held, nth % held) as usize]
            }
            _ => key.named("pool").permute(all, place % all),
        })
    }

    fn observe(&mut self, Observation { indices, tensors }: Observation) -> Result<()> {
        let ids = find(&tensors, OBJECT_IDS)?.values::<i64>()?;
        let doubts = match find(&tensors, OBJECT_LOGITS) {
            Ok(logits) => {
                let classes = match logits.shape[..] {
                    [samples, objects, classes @ (2..)] if samples * objects == ids.len() => {
                        classes
                    }
                    _ => bail!(
                        "`{OBJECT_LOGITS}` is {:?}, not a score for each object and class",
                        logits.shape
                    ),
                };
                logits
                    .values()?
                    .chunks(classes)
                    .map(|it| self.config.strategy.uncertainty(it))
                    .collect()
            }
            // The set is being read, before any training.
            Err(_) => vec![0.0; ids.len()],
        };
        let each = ids.len() / indices.len().max(1);
        let owners = indices.into_iter().flat_map(|index| std::iter::repeat_n(index, each));
        let objects = doubts.into_iter().zip(owners.zip(ids.iter().copied()));
        self.state.seen.extend(objects.filter(|(doubt, (_, id))| *id >= 0 && doubt.is_finite()));
        Ok(())
    }

    fn save(&self) -> Result<Vec<u8>> {
        state::save(&self.state)
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        state::restore(state).map(|state| self.set_state(state))
    }
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, epoch, json};
    use trainer_vision::annotations;

    use super::*;

    /// Each sample has two objects and padding. The lower an object's number, the closer its scores.
    fn observation(index: u64) -> Result<Observation> {
        let logits = (0..3).flat_map(|object| [0.0, (2 * index + object) as f32 / 20.0]);
        let tensors = vec![
            (OBJECT_IDS.into(), Tensor::new([1, 3], vec![0i64, 1, -1])?),
            (OBJECT_LOGITS.into(), Tensor::new([1, 3, 2], logits.collect())?),
        ];
        Ok(Observation { indices: vec![index], tensors })
    }

    #[test]
    fn every_other_epoch_labels_the_objects_that_training_found_most_uncertain() -> Result<()> {
        let table = json!({"by": "object", "initial": 5, "add": 4, "every": 2, "budget": 11});
        let data =
            Description { length: 30, fields: annotations::fields(&["a".into(), "b".into()]) };
        let (mut active, mut held) = (ByObject::open(config(&table)?, &data)?, Vec::new());
        for epoch in (0..7).map(|number| epoch(number, 30)) {
            let plan = loop {
                match active.prepare(&epoch)? {
                    Request::Begin(plan) => break plan,
                    Request::Read(Scoring { indices, .. }) => {
                        indices.into_iter().try_for_each(|it| active.observe(observation(it)?))?
                    }
                    Request::Revise(_) => {}
                    Request::Score(_) => bail!("it asked for a second pass"),
                }
            };
            let mut order =
                (0..plan.length).map(|at| active.index(&epoch, at)).collect::<Result<Vec<_>>>()?;
            order.iter().try_for_each(|&index| active.observe(observation(index)?))?;
            let mut wanted = Vec::from_iter((0..30).chain(active.labelled.clone()));
            [&mut order, &mut wanted].into_iter().for_each(|it| it.sort_unstable());
            assert_eq!(order, wanted);
            held.push(active.state.chosen.len());
        }
        assert_eq!(held, [5, 5, 9, 9, 11, 11, 11]);
        let chosen =
            Vec::from_iter(active.state.chosen.iter().map(|it| 2 * it.id.0 + it.id.1 as u64));
        let lowest = Vec::from_iter((0..).filter(|it| !chosen[..5].contains(it)).take(6));
        assert_eq!(chosen[5..], lowest);
        Ok(())
    }
}
