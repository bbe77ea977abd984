//! What lies between attention's matmuls. The scores lie in a row for each key and a lane for each
//! query, so that the softmax never has to add across a vector.

use std::hint::black_box;
use std::ops::Range;

use trainer_core::Key;
use trainer_graph::{Attention, Dropout, uniform};

use crate::math::decay;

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
    /// The key of its dropout.
    pub draws: Key,
}

/// Works on a copy of each row, which stays in registers. That the rows are neighbours is hidden from
/// the compiler, or it would gather its vectors across them.
#[inline(always)]
fn for_each_row(rows: &mut [Lanes], mut work: impl FnMut(usize, &mut Lanes)) {
    for (key, stored) in rows.iter_mut().map(black_box).enumerate() {
        let mut row = *stored;
        work(key, &mut row);
        *stored = row;
    }
}

impl Scores<'_> {
    /// Turns products into the weights of the values.
    #[inline(always)]
    pub fn weigh_and_drop(&self, scores: &mut [Lanes]) {
        let shares = self.exponentials(scores);
        for_each_row(
            scores,
            #[inline(always)]
            |key, row| {
                (0..BLOCK).for_each(|lane| row[lane] *= shares[lane]);
                if let Some(dropout) = self.attention.dropout {
                    let gains = self.gains(dropout, key);
                    (0..BLOCK).for_each(|lane| row[lane] *= gains[lane]);
                }
            },
        );
    }

    /// As [`weigh_and_drop`](Self::weigh_and_drop). It also turns the gradient of those weights into
    /// that of the products.
    #[inline(always)]
    pub fn backward(&self, weights: &mut [Lanes], slopes: &mut [Lanes]) {
        let (shares, mut means) = (self.exponentials(weights), [0.0; BLOCK]);
        let Attention { scale, dropout, mask, .. } = *self.attention;
        if let Some(dropout) = dropout {
            for_each_row(
                weights,
                #[inline(always)]
                |key, weights| {
                    let (gains, mut row) = (self.gains(dropout, key), slopes[key]);
                    for lane in 0..BLOCK {
                        row[lane] *= gains[lane];
                        // A weight's sign notes that it is dropped, so that none is drawn twice.
                        weights[lane] =
                            if gains[lane] == 0.0 { -weights[lane] } else { weights[lane] };
                    }
                    slopes[key] = row;
                },
            );
        }
        for (&weights, &slopes) in weights.iter().map(black_box).zip(&*slopes) {
            for lane in 0..BLOCK {
                means[lane] = weights[lane].abs().mul_add(slopes[lane], means[lane]);
            }
        }
        (0..BLOCK).for_each(|lane| means[lane] *= shares[lane]);
        let gain = dropout.map_or(1.0, |it| 1.0 / (1.0 - it.probability.get()));
        for_each_row(
            weights,
            #[inline(always)]
            |key, weights| {
                let mut row = slopes[key];
                for lane in 0..BLOCK {
                    let weight = weights[lane] * shares[lane];
                    row[lane] = (row[lane] - means[lane]) * weight.abs() * scale.get();
                    weights[lane] = if weight < 0.0 { 0.0 } else { weight * gain };
                }
                if mask.is_some_and(|it| it.replaces) {
                    let masks = self.masks(key);
                    for lane in 0..BLOCK {
                        row[lane] = if masks[lane] == 0.0 { row[lane] } else { 0.0 };
                    }
                }
                slopes[key] = row;
            },
        );
    }

    /// The numerators of the softmax of the scaled and masked products. It gives one over each
    /// query's denominator.
    #[inline(always)]
    fn exponentials(&self, scores: &mut [Lanes]) -> Lanes {
        let Attention { scale, causal, mask, .. } = *self.attention;
        let (mut tops, mut totals) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
        for_each_row(
            scores,
            #[inline(always)]
            |key, row| {
                (0..BLOCK).for_each(|lane| row[lane] *= scale.get());
                if let Some(how) = mask {
                    let masks = self.masks(key);
                    for lane in 0..BLOCK {
                        let replaces = how.replaces & (masks[lane] != 0.0);
                        row[lane] = if replaces { masks[lane] } else { row[lane] + masks[lane] };
                    }
                }
                let earlier = if causal { key.saturating_sub(self.rows.start) as i32 } else { 0 };
                for lane in 0..BLOCK {
                    row[lane] = if (lane as i32) < earlier { f32::NEG_INFINITY } else { row[lane] };
                    // NaN is passed over here, and then spoils the total.
                    tops[lane] = if row[lane] > tops[lane] { row[lane] } else { tops[lane] };
                }
            },
        );
        if mask.is_some_and(|it| it.allows_empty_rows) {
            // Every weight of such a query is then zero, over a total of one.
            for lane in 0..BLOCK {
                totals[lane] = f32::from(tops[lane] == f32::NEG_INFINITY);
                tops[lane] = tops[lane].max(f32::MIN);
            }
        }
        for_each_row(
            scores,
            #[inline(always)]
            |_, row| {
                for lane in 0..BLOCK {
                    row[lane] = decay(row[lane] - tops[lane]);
                    totals[lane] += row[lane];
                }
            },
        );
        totals.map(f32::recip)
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
    fn gains(&self, Dropout { probability, .. }: Dropout, key: usize) -> Lanes {
        let (Attention { heads, queries, keys, .. }, draws) = (*self.attention, self.draws);
        let first = (self.head[0] * heads + self.head[1]) * queries + self.rows.start;
        let (first, keys) = ((first * keys + key) as u32, keys as u32);
        let (mut lanes, kept) = ([0.0; BLOCK], 1.0 / (1.0 - probability.get()));
        for (query, lane) in lanes.iter_mut().enumerate() {
            let draw = uniform(draws, first.wrapping_add((query as u32).wrapping_mul(keys)));
            *lane = if draw >= probability.get() { kept } else { 0.0 };
        }
        lanes
    }
}
