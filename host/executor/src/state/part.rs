//! The part of a run's state that one device holds, and its digest.
//!
//! The variables are hashed as one run of bytes. Each parameter's master weight, moments and count of
//! steps are hashed apart and the hashes added, so the digests of any division into shards add up to that
//! of the whole.

use std::collections::VecDeque;
use std::ops::Range;

use trainer_base::watch::note_progress;
use trainer_control::StateDigest;
use trainer_graph::{Buffer, Layout, StateLayout};
use xxhash_rust::xxh3::Xxh3Default;

use super::PIECE;

/// All ranges are of bytes in the whole state.
pub struct StatePart {
    /// All that passes read of the parameters.
    weights: Vec<Buffer>,
    /// What the device holds, in its order. The variables come first.
    held: Vec<Range<usize>>,
    /// What only other ranks hold.
    others: Vec<Range<usize>>,
    /// What it writes of a copy.
    pub written: Vec<Range<usize>>,
}

impl StatePart {
    pub fn whole(layout: &Layout, state: &StateLayout) -> Self {
        Self::shard(layout, state, 0..layout.parameters().len(), true)
    }

    /// It writes what belongs to the parameters that it has `owned`, and one rank `writes_rest`.
    pub fn shard(
        layout: &Layout,
        state: &StateLayout,
        owned: Range<usize>,
        writes_rest: bool,
    ) -> Self {
        let count = layout.parameters().len();
        let weights = Vec::from_iter(layout.weights(0..count));
        let weights_end = weights.last().map_or(0, |it| it.span().end);
        let rest = writes_rest.then(|| weights_end..state.variables_end());
        let own = layout.weights(owned.clone()).map(|it| it.span()).chain(rest);
        let mut written = Vec::from_iter(own.chain(state.optimizer_spans(owned.clone())));
        written.dedup_by(|next, span| {
            let are_neighbours = span.end == next.start;
            span.end = if are_neighbours { next.end } else { span.end };
            are_neighbours
        });
        let others = [0..owned.start, owned.end..count].map(|it| state.optimizer_spans(it));
        Self {
            weights,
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

    /// `bytes` are the state's from `start` on. Buffers and frozen values are left out, since a mask may
    /// hold infinities. A master weight is judged by its copy, which every rank has.
    pub(super) fn is_finite(&self, start: usize, bytes: &[u8]) -> bool {
        self.weights.iter().all(|weights| {
            let [first, end] = [weights.span().start, weights.span().end]
                .map(|it| it.saturating_sub(start).min(bytes.len()));
            // The exponent of a float32, or those of two bfloat16s.
            let exponents: [u32; 2] =
                [0x7f80_0000, if weights.element.is_half() { 0x7f80 } else { 0x7f80_0000 }];
            // No early exit, so that the loop is vectorized.
            bytes[first..end].as_chunks().0.iter().fold(true, |all, &word| {
                exponents.iter().fold(all, |all, &it| all & (u32::from_le_bytes(word) & it != it))
            })
        })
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
