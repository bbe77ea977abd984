//! Counter-based randomness: a number is a pure function of a key and a counter.

use serde::{Deserialize, Serialize};

/// Names a stream of random numbers. Keys are derived by hashing, never by adding, so that
/// neighbouring seeds share no stream.
///
/// ```
/// # use trainer_core::Key;
/// let key = Key(7);
/// assert_eq!(key.stream().uniform(), key.uniform(0));
///
/// // With a key for each purpose, one more draw for the crop does not change the flip.
/// let (crop, flip) = (key.named("crop"), key.named("flip"));
/// assert_ne!(crop.bits(0), flip.bits(0));
///
/// // A shuffle of any length, in no memory.
/// let mut order: Vec<_> = (0..5).map(|position| key.permute(5, position)).collect();
/// order.sort();
/// assert_eq!(order, [0, 1, 2, 3, 4]);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(pub u64);

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// The finaliser of SplitMix64: a bijection in which each bit of input flips half the output.
#[inline(always)]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

impl Key {
    /// The key of a numbered part: an epoch, a position.
    #[must_use]
    pub fn at(self, number: u64) -> Self {
        Self(mix(self.bits(number).wrapping_add(GOLDEN_RATIO)))
    }

    /// The key of a named purpose.
    #[must_use]
    pub fn named(self, purpose: &str) -> Self {
        purpose.bytes().fold(self.at(purpose.len() as u64), |key, byte| key.at(byte.into()))
    }

    /// The stream's number at `counter`: 64 random bits, the same each time it is asked for.
    #[inline(always)]
    pub fn bits(self, counter: u64) -> u64 {
        mix(self.0 ^ mix(counter.wrapping_add(1).wrapping_mul(GOLDEN_RATIO)))
    }

    /// Uniform on [0, 1).
    #[inline(always)]
    pub fn uniform(self, counter: u64) -> f32 {
        unit(self.bits(counter) >> 40)
    }

    /// Standard normal, by the Box-Muller transform.
    pub fn normal(self, counter: u64) -> f32 {
        let bits = self.bits(counter);
        let radius = libm::sqrtf(-2.0 * libm::logf(1.0 - unit(bits >> 40)));
        radius * libm::cosf(std::f32::consts::TAU * unit(bits & 0xff_ffff))
    }

    /// Draws from this key without counting by hand. Each call starts again at counter 0.
    pub fn stream(self) -> Random {
        Random { key: self, counter: 0 }
    }
}

#[inline(always)]
fn unit(bits24: u64) -> f32 {
    bits24 as i32 as f32 / (1 << 24) as f32
}

/// A key's numbers, one after another.
#[derive(Clone, Debug)]
pub struct Random {
    key: Key,
    counter: u64,
}

impl Random {
    fn advance(&mut self) -> u64 {
        self.counter += 1;
        self.counter - 1
    }

    /// The next 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.key.bits(self.advance())
    }

    /// Uniform on [0, 1).
    pub fn uniform(&mut self) -> f32 {
        self.key.uniform(self.advance())
    }

    /// Normal, with mean 0 and standard deviation 1.
    pub fn normal(&mut self) -> f32 {
        self.key.normal(self.advance())
    }

    /// Uniform on `0..bound`.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// Uniform between two bounds.
    pub fn between(&mut self, [low, high]: [f32; 2]) -> f32 {
        low + (high - low) * self.uniform()
    }

    /// Puts the items in an order of which all are equally likely.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }

    /// True with this probability: never at 0, and always at 1.
    pub fn chance(&mut self, probability: f32) -> bool {
        self.uniform() < probability
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn neighbouring_seeds_and_epochs_share_no_key() {
        let keys = (0..100).flat_map(|seed| (0..100).map(move |epoch| Key(seed).at(epoch)));
        assert_eq!(keys.collect::<HashSet<_>>().len(), 10_000);
    }

    #[test]
    fn draws_have_the_expected_mean_and_variance() {
        let moments = |draw: fn(Key, u64) -> f32| {
            let values: Vec<f64> = (0..100_000).map(|i| draw(Key(7), i).into()).collect();
            let mean = values.iter().sum::<f64>() / 1e5;
            (mean, values.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / 1e5)
        };
        let (mean, variance) = moments(Key::uniform);
        assert!((mean - 0.5).abs() < 0.005 && (variance - 1.0 / 12.0).abs() < 0.002);
        let (mean, variance) = moments(Key::normal);
        assert!(mean.abs() < 0.015 && (variance - 1.0).abs() < 0.02);
    }
}
