//! The samples that are left out because they fail.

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
pub struct SetAside {
    /// Every sample that was ever set aside, once, in order.
    pub samples: Vec<BadSample>,
    /// The dataset and index of those that leave a hole now.
    pub holes: HashSet<(usize, u64)>,
}

impl SetAside {
    /// Says whether the sample is new to the list.
    pub(crate) fn add(&mut self, sample: &BadSample) -> bool {
        self.holes.insert((sample.set, sample.index));
        let is_new = !self.samples.contains(sample);
        self.samples.extend(is_new.then(|| sample.clone()));
        is_new
    }

    /// After a revision an index may mean another sample, so each bad one has to be met again.
    pub(crate) fn revise(&mut self) {
        self.holes.retain(|&(set, _)| set != TRAINING_SET);
    }
}

/// How many of a dataset's samples may be set aside.
pub fn allowance(share: f64, length: u64) -> usize {
    // The nudge keeps 0.29 of 100 from rounding down to 28.
    let count = (share * length as f64 * (1.0 + 1e-12)) as usize;
    count.max(usize::from(share > 0.0))
}
