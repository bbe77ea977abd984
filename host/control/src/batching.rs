//! How a batch is split into micro-batches, and how those are assigned to ranks.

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

    /// Each rank's work on a batch. The split does not depend on `ranks`; only the assignment does.
    pub fn assign(
        &self,
        epoch: u64,
        position: u64,
        places: &[Option<u64>],
        ranks: usize,
    ) -> Vec<Work> {
        let leaves = places.len().div_ceil(self.micro_batch);
        let micro_batch = |leaf| {
            let [start, end] = [leaf, leaf + 1].map(|leaf| edge(places.len(), leaves, leaf));
            let places = places[start..end].to_vec();
            MicroBatch { leaf, position: position + start as u64, places }
        };
        let work = |pair: &[usize]| {
            let micro_batches = (pair[0]..pair[1]).map(micro_batch).collect();
            Work { epoch, leaves, micro_batches }
        };
        edges(leaves, ranks).windows(2).map(work).collect()
    }
}

impl Work {
    /// Member `m` holds the batch's micro-batches `edges[m]..edges[m + 1]`.
    pub fn edges(&self, members: usize) -> Vec<usize> {
        edges(self.leaves, members)
    }
}

fn edges(leaves: usize, ranks: usize) -> Vec<usize> {
    (0..=ranks).map(|rank| edge(leaves, ranks, rank)).collect()
}

/// Where part `nth` starts, when `total` is split as by `torch.tensor_split`: longer parts first.
fn edge(total: usize, parts: usize, nth: usize) -> usize {
    nth * (total / parts) + nth.min(total % parts)
}
