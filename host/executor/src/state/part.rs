//! The part of a run's state that one device holds, and its digest.
//!
//! The variables are hashed as one run of bytes. Each parameter's moments and count of steps are hashed
//! apart and the hashes added, so the digests of any division into shards add up to that of the whole.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use trainer_base::watch::note_progress;
use trainer_control::StateDigest;
use trainer_graph::{Layout, StateLayout};
use xxhash_rust::xxh3::Xxh3Default;

use super::PIECE;

/// All ranges are of bytes in the whole state.
pub struct StatePart {
    layout: Arc<Layout>,
    /// What the device holds, in its order. The variables come first.
    held: Vec<Range<usize>>,
    /// What only other ranks hold.
    others: Vec<Range<usize>>,
    /// What it writes of a copy.
    pub written: Vec<Range<usize>>,
}

impl StatePart {
    pub fn whole(layout: &Arc<Layout>, state: &StateLayout) -> Self {
        Self::shard(layout, state, 0..layout.parameters().len(), true)
    }

    /// It writes what belongs to the parameters that it has `owned`, and one rank `writes_rest`.
    pub fn shard(
        layout: &Arc<Layout>,
        state: &StateLayout,
        owned: Range<usize>,
        writes_rest: bool,
    ) -> Self {
        let (count, weights) =
            (layout.parameters().len(), |nth| layout.gradient_edge(nth) * size_of::<f32>());
        let rest = writes_rest.then(|| weights(count)..state.variables_end());
        let own = std::iter::once(weights(owned.start)..weights(owned.end)).chain(rest);
        let mut written = Vec::from_iter(own.chain(state.optimizer_spans(owned.clone())));
        written.dedup_by(|next, span| {
            let are_neighbours = span.end == next.start;
            span.end = if are_neighbours { next.end } else { span.end };
            are_neighbours
        });
        let others = [0..owned.start, owned.end..count].map(|it| state.optimizer_spans(it));
        Self {
            layout: layout.clone(),
            held: std::iter::once(0..state.variables_end())
                .chain(state.optimizer_spans(owned))
                .collect(),
            others: others.into_iter().flatten().collect(),
            written,
        }
    }

    /// It takes what the device holds, and then what the others do.
    pub(super) fn digester(&self) -> Digester {
        let spans = self.held.iter().chain(&self.others).filter(|it| !it.is_empty());
        let (hash, sums, taken) = Default::default();
        Digester {
            spans: spans.cloned().collect(),
            variables_end: self.held[0].end,
            taken,
            hash,
            sums,
        }
    }

    /// `bytes` are the device's from `offset` on. Buffers and frozen values are left out: a mask may hold
    /// infinities.
    pub(super) fn is_finite(&self, offset: usize, bytes: &[u8]) -> bool {
        let weights = self.layout.gradient_edge(self.layout.parameters().len());
        let values =
            bytes.as_chunks().0.iter().take(weights.saturating_sub(offset / size_of::<f32>()));
        // No early exit, so that the loop is vectorized.
        values.fold(true, |all, &it| all & f32::from_le_bytes(it).is_finite())
    }
}

pub(super) struct Digester {
    /// Those still to come.
    spans: VecDeque<Range<usize>>,
    variables_end: usize,
    /// Of the first span.
    taken: usize,
    hash: Xxh3Default,
    /// Of the variables, and of the optimizer's state.
    sums: [u128; 2],
}

impl Digester {
    /// Where the next piece of at most so many bytes lies in the whole state. It is empty at the end.
    pub fn next_piece(&self, most: usize) -> Range<usize> {
        let rest = self.spans.front().map_or(0..0, |span| span.start + self.taken..span.end);
        rest.start..rest.start + rest.len().min(most).min(PIECE)
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while let length @ 1.. = self.next_piece(bytes.len()).len() {
            let piece = bytes.split_off(..length).expect("it is no longer than they are");
            self.hash.update(piece);
            self.taken += piece.len();
            if let Some(span) = self.spans.pop_front_if(|span| span.len() == self.taken) {
                self.hash.update(&span.start.to_le_bytes());
                let sum = &mut self.sums[usize::from(span.end > self.variables_end)];
                *sum = sum.wrapping_add(self.hash.digest128());
                (self.taken, self.hash) = Default::default();
            }
            note_progress();
        }
    }

    pub fn finish(self, step: u64, finite: bool) -> StateDigest {
        let [variables, optimizer] = self.sums;
        StateDigest { step, variables, optimizer, finite }
    }

    pub fn matches(self, expected: StateDigest) -> bool {
        self.finish(expected.step, expected.finite) == expected
    }
}
