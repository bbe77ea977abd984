//! What lies between attention's matmuls. The scores lie in a row for each key and a lane for each
//! query, so that the softmax never has to add across a vector.

use std::hint::black_box;
use std::ops::Range;

use trainer_core::Key;
use trainer_graph::{Attention, Dropout};

use crate::kernels::elementwise::maximum;
use crate::math::exp;

/// The queries that are scored together.
pub(super) const BLOCK: usize = 32;
/// A number for each of a block's queries. Lanes past the last query hold nothing of use.
pub(super) type Lanes = [f32; BLOCK];

/// Those of one block of queries.
pub(super) struct Scores<'a> {
    pub attention: &'a Attention,
    /// With its sample.
    pub head: [usize; 2],
    pub rows: Range<usize>,
    pub mask: &'a [f32],
    pub key: Key,
}

/// Hides from the compiler that the rows are neighbours, or it would gather its vectors across them.
#[inline(always)]
fn one_by_one<T>(rows: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    rows.into_iter().map(black_box)
}

impl Scores<'_> {
    /// Turns products into the weights of the values.
    #[inline(always)]
    pub fn weigh_and_drop(&self, scores: &mut [Lanes]) {
        self.weigh(scores);
        if let Some(dropout) = self.attention.dropout {
            for (key, row) in one_by_one(scores).enumerate() {
                row.iter_mut()
                    .zip(self.gains(dropout, key))
                    .for_each(|(weight, gain)| *weight *= gain);
            }
        }
    }

    /// As [`weigh_and_drop`](Self::weigh_and_drop). It also turns the gradient of those weights into
    /// that of the products.
    #[inline(always)]
    pub fn backward(&self, weights: &mut [Lanes], slopes: &mut [Lanes]) {
        self.weigh(weights);
        let (mut means, Attention { scale, dropout, mask, .. }) = ([0.0; BLOCK], *self.attention);
        for (key, (weights, slopes)) in
            one_by_one(&mut *weights).zip(one_by_one(&mut *slopes)).enumerate()
        {
            if let Some(dropout) = dropout {
                // A weight's sign notes that it is dropped, so that no number is drawn twice.
                for (lane, gain) in self.gains(dropout, key).into_iter().enumerate() {
                    slopes[lane] *= gain;
                    weights[lane] = if gain == 0.0 { -weights[lane] } else { weights[lane] };
                }
            }
            for lane in 0..BLOCK {
                means[lane] += weights[lane].abs() * slopes[lane];
            }
        }
        let gain = dropout.map_or(1.0, |it| 1.0 / (1.0 - it.probability.get()));
        for (key, (weights, slopes)) in one_by_one(weights).zip(one_by_one(slopes)).enumerate() {
            for lane in 0..BLOCK {
                slopes[lane] = (slopes[lane] - means[lane]) * weights[lane].abs() * scale.get();
                weights[lane] = maximum(weights[lane], 0.0) * gain;
            }
            if mask.is_some_and(|it| it.replaces) {
                for (slope, mask) in slopes.iter_mut().zip(self.masks(key)) {
                    *slope = if mask == 0.0 { *slope } else { 0.0 };
                }
            }
        }
    }

    /// The softmax of the scaled and masked products.
    #[inline(always)]
    fn weigh(&self, scores: &mut [Lanes]) {
        let Attention { scale, causal, mask, .. } = *self.attention;
        let (mut tops, mut totals) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
        for (key, row) in one_by_one(&mut *scores).enumerate() {
            row.iter_mut().for_each(|score| *score *= scale.get());
            if let Some(how) = mask {
                for (score, mask) in row.iter_mut().zip(self.masks(key)) {
                    *score = if how.replaces && mask != 0.0 { mask } else { *score + mask };
                }
            }
            if causal && key > self.rows.start {
                row[..key - self.rows.start].fill(f32::NEG_INFINITY);
            }
            for lane in 0..BLOCK {
                tops[lane] = maximum(tops[lane], row[lane]);
            }
        }
        if mask.is_some_and(|it| it.allows_empty_rows) {
            // Every weight of such a query is then zero, over a total of one.
            for lane in (0..BLOCK).filter(|&lane| tops[lane] == f32::NEG_INFINITY) {
                totals[lane] = 1.0;
            }
            tops = tops.map(|top| maximum(top, f32::MIN));
        }
        for row in one_by_one(&mut *scores) {
            for lane in 0..BLOCK {
                row[lane] = exp(row[lane] - tops[lane]);
                totals[lane] += row[lane];
            }
        }
        for total in &mut totals {
            *total = total.recip();
        }
        for row in one_by_one(scores) {
            for lane in 0..BLOCK {
                row[lane] *= totals[lane];
            }
        }
    }

    #[inline(always)]
    fn masks(&self, key: usize) -> Lanes {
        let Some(mask) = self.attention.mask else { return [0.0; BLOCK] };
        let first =
            mask.strides.at(self.head[0], self.head[1], self.rows.start) + key * mask.key_stride;
        let mut lanes = [self.mask[first]; BLOCK];
        if mask.strides.row != 0 {
            for (query, lane) in lanes[..self.rows.len()].iter_mut().enumerate() {
                *lane = self.mask[first + query * mask.strides.row];
            }
        }
        lanes
    }

    /// What dropout multiplies one key's weights by.
    #[inline(always)]
    fn gains(&self, Dropout { probability, stream }: Dropout, key: usize) -> Lanes {
        let (Attention { heads, queries, keys, .. }, draws) =
            (*self.attention, self.key.at(stream));
        let first = (self.head[0] * heads + self.head[1]) * queries + self.rows.start;
        let (mut lanes, kept) = ([0.0; BLOCK], 1.0 / (1.0 - probability.get()));
        for (query, lane) in lanes.iter_mut().enumerate() {
            let draw = draws.uniform(((first + query) * keys + key) as u64);
            *lane = if draw >= probability.get() { kept } else { 0.0 };
        }
        lanes
    }
}
