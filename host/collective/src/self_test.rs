//! An all-reduce whose answer is known, the same for every transport.

use trainer_base::{Fault, FaultKind};

fn pattern(times: usize) -> impl Iterator<Item = f32> {
    (1..=7).map(move |value| (value * times) as f32).cycle()
}

/// What a leaf holds. The iterator is endless.
pub fn leaf(nth: usize) -> impl Iterator<Item = f32> {
    pattern(nth + 1)
}

/// Refuses all but the sum of that many first leaves.
pub fn check(sums: &[f32], leaves: usize) -> Result<(), Fault> {
    let expected = pattern(leaves * (leaves + 1) / 2);
    if sums.iter().zip(expected).any(|(sum, expected)| *sum != expected) {
        return Err(Fault::new(FaultKind::Device, "the all-reduce self-test gave a wrong result"));
    }
    Ok(())
}
