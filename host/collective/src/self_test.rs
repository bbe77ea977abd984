//! An all-reduce whose answer is known, the same for every transport.

use bytemuck::cast_slice;
use trainer_base::{Fault, FaultKind};

/// Repeated, it makes a whole buffer.
fn pattern(times: usize) -> [f32; 7 * 64] {
    std::array::from_fn(|at| ((1 + at % 7) * times) as f32)
}

/// Writes what a leaf holds.
pub fn fill(values: &mut [f32], leaf: usize) {
    let pattern = pattern(leaf + 1);
    values.chunks_mut(pattern.len()).for_each(|it| it.copy_from_slice(&pattern[..it.len()]));
}

/// Refuses all but the sum of that many first leaves.
pub fn check(sums: &[f32], leaves: usize) -> Result<(), Fault> {
    let expected = pattern(leaves * (leaves + 1) / 2);
    if sums
        .chunks(expected.len())
        .any(|it| !cast_slice::<_, u8>(&expected).starts_with(cast_slice(it)))
    {
        return Err(Fault::new(FaultKind::Device, "the all-reduce self-test gave a wrong result"));
    }
    Ok(())
}
