//! Orders that are computed on demand, and never stored.

use crate::Key;

const ROUNDS: u64 = 8;
/// Narrower halves give too few round functions to make all orders equally likely.
const MIN_HALF_BITS: u32 = 4;

impl Key {
    /// Where `position` goes in this key's permutation of `0..length`. It must lie in that range.
    pub fn permute(self, length: u64, position: u64) -> u64 {
        assert!(position < length, "a permutation of {length} has no position {position}");
        let half_bits = (u64::BITS - (length - 1).leading_zeros()).div_ceil(2).max(MIN_HALF_BITS);
        // One of a larger range, repeated until it lands inside: at `position` again, at the latest.
        let mut index = feistel(self, half_bits, position);
        while index >= length {
            index = feistel(self, half_bits, index);
        }
        index
    }
}

/// A keyed permutation of the numbers that have `2 * half_bits` bits.
fn feistel(key: Key, half_bits: u32, number: u64) -> u64 {
    let mask = (1 << half_bits) - 1;
    let (mut left, mut right) = (number >> half_bits, number & mask);
    for round in 0..ROUNDS {
        (left, right) = (right, left ^ (key.bits((round << 32) | right) & mask));
    }
    (left << half_bits) | right
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn order(epoch: u64, length: u64) -> Vec<u64> {
        (0..length).map(|position| Key(1).at(epoch).permute(length, position)).collect()
    }

    #[test]
    fn every_index_appears_exactly_once() {
        for length in (0..70).chain([255, 256, 257, 1024, 1025, 60_000]) {
            let mut indices = order(length, length);
            indices.sort_unstable();
            assert!(indices.into_iter().eq(0..length), "length {length}");
        }
    }

    #[test]
    fn all_orders_of_a_tiny_set_are_equally_likely() {
        let mut counts = HashMap::<_, u32>::new();
        for epoch in 0..12_000 {
            *counts.entry(order(epoch, 4)).or_default() += 1;
        }
        let chi_squared: f64 =
            counts.values().map(|&n| (f64::from(n) - 500.0).powi(2) / 500.0).sum();
        assert_eq!(counts.len(), 24);
        // The 99.9th percentile for 23 degrees of freedom.
        assert!(chi_squared < 49.7, "{chi_squared}");
    }

    #[test]
    fn the_longest_set_can_be_shuffled() {
        assert_ne!(Key(1).permute(u64::MAX, 0), Key(1).permute(u64::MAX, u64::MAX - 1));
    }
}
