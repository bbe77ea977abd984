//! Floats of 16 bits to float32 and back.

use crate::dispatcher::{Dispatcher, TASK};

#[inline(always)]
pub(crate) fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// From float16. Unlike the `half` crate's, it has no branch, and so is vectorized.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let rebased = (rest << 13) + if rest < 0x7c00 { 112 << 23 } else { 224 << 23 };
    let subnormal = (rest as i32 as f32 / 16_777_216.0).to_bits();
    f32::from_bits(sign | if rest < 0x400 { subnormal } else { rebased })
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
fn every_float16_is_widened_exactly() {
    for bits in 0..=u16::MAX {
        let (found, wanted) = (widen_f16(bits), half::f16::from_bits(bits).to_f32());
        assert!(found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan());
    }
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
