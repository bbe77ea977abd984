//! In a set that is rescanned, samples may get other numbers. The labelled ones are known by their
//! hashes, and looked for again before each round.

use std::collections::{HashMap, HashSet};

use trainer_sdk::prelude::*;

use crate::samples::Choice;

#[derive(Default, Serialize, Deserialize)]
pub struct Following {
    /// The epochs before which they have been looked for.
    rounds: u64,
    /// While hashes are read: each sample's so far, and whether all are asked for.
    search: Option<(Vec<(u64, i64)>, bool)>,
    /// Labels of samples that are gone. They still count toward the budget.
    pub lost: usize,
    /// The dataset has yet to be told of the new numbers.
    pub has_moved: bool,
}

impl Following {
    /// What to read next, until `labelled` has every sample's hash and present number.
    pub fn request(&mut self, epoch: &Epoch, labelled: &mut Vec<Choice>) -> Option<Request> {
        let indices: Vec<_> = match self.search.take() {
            None => {
                let is_new_round =
                    std::mem::replace(&mut self.rounds, epoch.number + 1) <= epoch.number;
                let wanted = labelled.iter().filter(|it| is_new_round || it.is_new);
                let wanted: Vec<_> = wanted.map(|it| it.index).collect();
                if wanted.iter().any(|&index| index >= epoch.dataset_length) {
                    return Some(self.read_all(epoch));
                }
                wanted
            }
            Some((found, false)) => {
                let (found, mut has_moved) = (HashMap::<_, _>::from_iter(found), false);
                for choice in labelled {
                    // One that cannot be read now keeps its number.
                    let hash = found.get(&choice.index).copied();
                    choice.is_new = false;
                    has_moved |= hash.is_some_and(|hash| *choice.hash.get_or_insert(hash) != hash);
                }
                return has_moved.then(|| self.read_all(epoch));
            }
            Some((found, true)) => {
                self.renumber(labelled, found);
                return None;
            }
        };
        (!indices.is_empty()).then(|| self.read(indices, false))
    }

    /// Says whether the observation was one of its own.
    pub fn observe(&mut self, seen: &Observation) -> Result<bool> {
        let Some((found, _)) = &mut self.search else { return Ok(false) };
        let hashes = find(&seen.tensors, Field::SAMPLE_HASH)?.values::<i64>()?;
        found.extend(seen.indices.iter().copied().zip(hashes.iter().copied()));
        Ok(true)
    }

    fn read_all(&mut self, epoch: &Epoch) -> Request {
        self.read((0..epoch.dataset_length).collect(), true)
    }

    fn read(&mut self, indices: Vec<u64>, is_all: bool) -> Request {
        self.search = Some((Vec::new(), is_all));
        Request::Read(Scoring { indices, tensors: vec![Field::SAMPLE_HASH.into()] })
    }

    /// Of samples that are alike, one that is where it was stays there.
    fn renumber(&mut self, labelled: &mut Vec<Choice>, found: Vec<(u64, i64)>) {
        let former: HashSet<_> =
            labelled.iter().filter_map(|it| Some((it.index, it.hash?))).collect();
        let (unmoved, others): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|it| former.contains(it));
        let (unmoved, mut free) = (HashSet::<_>::from_iter(unmoved), HashMap::<_, Vec<_>>::new());
        others
            .into_iter()
            .rev()
            .for_each(|(index, hash)| free.entry(hash).or_default().push(index));
        let before = labelled.len();
        labelled.retain_mut(|choice| {
            let Some(hash) = choice.hash else { return false };
            let stays = unmoved.contains(&(choice.index, hash)).then_some(choice.index);
            stays.or_else(|| free.get_mut(&hash)?.pop()).map(|index| choice.index = index).is_some()
        });
        (self.lost, self.has_moved) = (self.lost + before - labelled.len(), true);
    }
}
