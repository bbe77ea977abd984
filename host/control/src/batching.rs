//! How a batch is split into micro-batches, and how those are assigned to ranks.

use std::ops::Range;
use std::sync::Arc;

use trainer_core::Objective;

use crate::{MicroBatch, Work};

#[derive(Clone, Copy, Debug)]
pub struct Batching {
    pub batch: usize,
    /// The most samples in a micro-batch.
    pub micro_batch: usize,
}

impl Batching {
    /// Micro-batches in a full batch.
    pub fn leaves(&self) -> usize {
        self.batch.div_ceil(self.micro_batch)
    }

    /// A loss of the whole batch gets it in one piece.
    #[must_use]
    pub fn as_seen_by(self, objective: &Objective) -> Self {
        if objective.is_whole_batch() { Self { micro_batch: self.batch, ..self } } else { self }
    }

    /// Of the micro-batches of a full batch.
    pub fn sizes(&self) -> Arc<[usize]> {
        self.over(self.batch as u64).map(|it| (it.end - it.start) as usize).collect()
    }

    /// The positions in each micro-batch of a pass over so many samples.
    pub fn over(self, length: u64) -> impl Iterator<Item = Range<u64>> {
        (0..length).step_by(self.batch).flat_map(move |first| {
            let size = (length - first).min(self.batch as u64) as usize;
            let leaves = size.div_ceil(self.micro_batch);
            let start = move |leaf| first + edge(size, leaves, leaf) as u64;
            (0..leaves).map(move |leaf| start(leaf)..start(leaf + 1))
        })
    }

    /// The split does not depend on the ranks; only the assignment does.
    pub fn cut(&self, position: u64, places: &[Option<u64>]) -> Vec<MicroBatch> {
        let leaves = places.len().div_ceil(self.micro_batch);
        let micro_batch = |leaf| {
            let [start, end] = [leaf, leaf + 1].map(|leaf| edge(places.len(), leaves, leaf));
            let places = places[start..end].to_vec();
            MicroBatch { leaf, position: position + start as u64, places }
        };
        (0..leaves).map(micro_batch).collect()
    }
}

/// Whether one sample may change another's loss.
pub fn couples_samples(objective: &Objective) -> bool {
    objective.coupled || objective.is_whole_batch()
}

impl Work {
    /// Gives each member a range of the batch's micro-batches.
    pub(crate) fn in_ranges(mut self, members: usize) -> Vec<Self> {
        let mut all = std::mem::take(&mut self.micro_batches).into_iter();
        let own = |pair: &[usize]| Self {
            micro_batches: all.by_ref().take(pair[1] - pair[0]).collect(),
            ..self.clone()
        };
        self.edges(members).windows(2).map(own).collect()
    }

    /// Gives micro-batch `n` to member `n % members`, so that those which are computed at one time are
    /// neighbours in the summation tree.
    pub(crate) fn in_turn(mut self, members: usize) -> Vec<Self> {
        let all = std::mem::take(&mut self.micro_batches);
        let mut parts = vec![self; members];
        all.into_iter().for_each(|it| parts[it.leaf % members].micro_batches.push(it));
        parts
    }

    /// Where they are given in ranges, member `m` holds micro-batches `edges[m]..edges[m + 1]`.
    pub fn edges(&self, members: usize) -> Vec<usize> {
        let busy_before = |member| member - self.idle.partition_point(|&idle| idle < member);
        (0..=members)
            .map(|member| edge(self.leaves, busy_before(members), busy_before(member)))
            .collect()
    }
}

/// Where part `nth` starts, when `total` is split as by `torch.tensor_split`: longer parts first.
fn edge(total: usize, parts: usize, nth: usize) -> usize {
    nth * (total / parts) + nth.min(total % parts)
}
