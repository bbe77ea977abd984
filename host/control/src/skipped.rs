//! The samples that are skipped because they fail.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

pub const TRAINING_SET: usize = 0;
pub const EVALUATION_SET: usize = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BadSample {
    pub set: usize,
    pub index: u64,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SkippedSamples {
    /// Every sample that was ever skipped, once, in order.
    pub samples: Vec<BadSample>,
    /// The dataset and index of those that leave a hole now.
    pub holes: HashSet<(usize, u64)>,
}

impl SkippedSamples {
    /// For a dataset that has been replaced.
    pub fn forget(&mut self, set: usize) {
        self.samples.retain(|sample| sample.set != set);
        self.holes.retain(|hole| hole.0 != set);
    }

    /// Says whether the sample is new to the list.
    pub(crate) fn add(&mut self, sample: &BadSample) -> bool {
        let is_new = self.list(sample);
        self.holes.insert((sample.set, sample.index));
        is_new
    }

    /// As [`add`](Self::add), but it leaves a hole only once it has failed again.
    pub fn list(&mut self, sample: &BadSample) -> bool {
        let place = self.place_of(sample);
        match place {
            Some(at) => self.samples[at].index = sample.index,
            None => self.samples.push(sample.clone()),
        }
        place.is_none()
    }

    /// A sample not seen since a revision may have another index by now.
    pub(crate) fn place_of(&self, sample: &BadSample) -> Option<usize> {
        let has_moved = |it: &BadSample| {
            (it.set, &it.name) == (sample.set, &sample.name)
                && !self.holes.contains(&(it.set, it.index))
        };
        let exact = self.samples.iter().position(|it| it == sample);
        exact.or_else(|| self.samples.iter().position(has_moved))
    }

    /// After a revision an index may mean another sample, so each bad one has to be found again.
    pub(crate) fn revise(&mut self) {
        self.holes.retain(|&(set, _)| set != TRAINING_SET);
    }
}

/// How many of a dataset's samples may be skipped.
pub fn allowance(share: f64, length: u64) -> usize {
    // The nudge keeps 0.29 of 100 from rounding down to 28.
    let count = (share * length as f64 * (1.0 + 1e-12)) as usize;
    count.max(usize::from(share > 0.0))
}
