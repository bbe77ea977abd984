//! Bfloat16 to float32 and back.

use crate::dispatcher::{Dispatcher, TASK};

#[inline(always)]
pub(crate) fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// To the nearest, ties to even. NaN stays NaN.
#[inline(always)]
pub(crate) fn narrow(x: f32) -> u16 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7fc0 } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

/// The nearest float that bfloat16 holds.
#[inline(always)]
pub fn to_bf16(x: f32) -> f32 {
    widen(narrow(x))
}

#[inline(always)]
pub(crate) fn convert<T: Copy, U>(from: &[T], to: &mut [U], function: impl Fn(T) -> U) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = function(from));
}

pub(crate) fn convert_all<T: Copy + Sync, U: Send>(
    dispatcher: &Dispatcher,
    from: &[T],
    to: &mut [U],
    function: impl Fn(T) -> U + Sync,
) {
    dispatcher.vector_chunks(
        to,
        TASK,
        #[inline(always)]
        |start, to| convert(&from[start..], to, &function),
    );
}

#[test]
fn narrowing_rounds_to_the_nearest_and_ties_to_even() {
    let step = 2f32.powi(-7);
    let pairs = [
        (1.0 + 0.5 * step, 1.0),
        (1.0 + 1.5 * step, 1.0 + 2.0 * step),
        (-1.0 - 0.6 * step, -1.0 - step),
    ];
    for (x, rounded) in pairs.into_iter().chain([(f32::MAX, f32::INFINITY)]) {
        assert_eq!(widen(narrow(x)), rounded);
    }
    assert!(widen(narrow(f32::from_bits(0x7f80_0001))).is_nan());
}
