//! The transcendental functions that networks use most, without branches or calls, so that a loop
//! over one is vectorised. Each is within three units in the last place.

use std::f32::consts::{LN_2, LOG2_E};

/// Adding it rounds to a whole number, which then stands in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// What `LN_2` lacks.
const LN_2_REST: f32 = -1.904_654_3e-9;

/// From the constant term on.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    // In pairs, which halves the chain of steps that wait for each other.
    let (square, pair) = (x * x, |nth: usize| terms[nth + 1].mul_add(x, terms[nth]));
    let mut sum = if N % 2 == 1 { terms[N - 1] } else { pair(N - 2) };
    for nth in (0..(N - 1) / 2).rev() {
        sum = sum.mul_add(square, pair(2 * nth));
    }
    sum
}

/// `n` and `p`, for which `exp(x)` is `2^n * (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let rest = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, x));
    let series = [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    let power = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    (power, (rest * rest).mul_add(polynomial(rest, series), rest))
}

#[inline(always)]
fn two_to(power: i32) -> f32 {
    f32::from_bits((power.wrapping_add(127) as u32) << 23)
}

/// NaN stays NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

/// A result that would be denormal is zero, since arithmetic on those is slow.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let is_tiny = x < -87.3;
    let (power, fraction) = split_exp(at_most(if is_tiny { 0.0 } else { x }, 89.0));
    // In two steps, since 2^128 is no float.
    let result = (1.0 + fraction) * two_to(power >> 1) * two_to(power.wrapping_sub(power >> 1));
    if is_tiny { 0.0 } else { result }
}

/// As [`exp`], in fewer steps, for `x` of at most 0.
#[inline(always)]
pub(crate) fn decay(x: f32) -> f32 {
    let (power, fraction) = split_exp(x);
    if x < -87.3 { 0.0 } else { two_to(power).mul_add(fraction, two_to(power)) }
}

/// The chance that a standard normal number is above `|x|`, within 2e-7, and `exp(-x² / 2)`. Their
/// ratio is a minimax fit in `1 / (1 + 0.295 |x|)`.
#[inline(always)]
pub(crate) fn normal_tail(x: f32) -> [f32; 2] {
    const RATIO: [f32; 8] = [
        0.117_578_18,
        0.119_659_72,
        0.092_593_29,
        0.148_221_9,
        -0.091_494_93,
        0.249_193_07,
        -0.173_109_08,
        0.037_357_87,
    ];
    let (bell, t) = (decay(-0.5 * x * x), 1.0 / x.abs().mul_add(0.295, 1.0));
    [bell * t * polynomial(t, RATIO), bell]
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let (power, fraction) = split_exp(2.0 * at_most(x.abs(), 10.0));
    let less_one = two_to(power).mul_add(fraction, two_to(power) - 1.0);
    (less_one / (less_one + 2.0)).copysign(x)
}

/// The polynomials are least-squares fits at Chebyshev's points: of `erf(x) / x` in `x²` up to 1,
/// and from there to 4 of `ln(1 - erf(x))` in `x - 1`.
#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    const NEAR: [f32; 7] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_835_97,
        -0.026_854_327,
        0.005_189_310_3,
        -0.000_801_884_7,
        7.882_49e-5,
    ];
    const FAR: [f32; 8] = [
        -1.849_605_6,
        -2.638_967_3,
        -0.843_110_9,
        -0.041_544_195,
        0.010_004_358,
        -0.001_968_647_6,
        0.000_269_120_5,
        -1.817_346_5e-5,
    ];
    let size = at_most(x.abs(), 4.0);
    let near = size * polynomial(size * size, NEAR);
    let (power, fraction) = split_exp(polynomial(size - 1.0, FAR));
    let far = 1.0 - (1.0 + fraction) * two_to(power);
    if size < 1.0 { near } else { far }.copysign(x)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Pair = (fn(f32) -> f32, fn(f64) -> f64);

    #[test]
    fn the_normal_tail_is_near_in_itself_and_beside_its_size() {
        for x in (0..130_000).map(|nth| nth as f32 * 1e-4).chain([14.0, 1e30, f32::INFINITY]) {
            let wanted = 0.5 * libm::erfc(f64::from(x) / 2f64.sqrt());
            let error = (f64::from(normal_tail(-x)[0]) - wanted).abs();
            assert!(error < 2e-7 && error < 1e-5 * wanted + 1e-38, "{error} at {x}");
        }
        assert!(normal_tail(f32::NAN)[0].is_nan() && decay(f32::NAN).is_nan());
    }

    #[test]
    fn each_is_within_three_units_in_the_last_place_everywhere() {
        let logistic = |x: f64| 1.0 / (1.0 + (-x).exp());
        let pairs: [Pair; 4] =
            [(exp, f64::exp), (sigmoid, logistic), (tanh, f64::tanh), (erf, libm::erf)];
        let edges = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, 88.72, 88.73];
        for (nth, (ours, exact)) in pairs.into_iter().enumerate() {
            for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(edges) {
                let (found, wanted) = (ours(x), exact(x.into()) as f32);
                let is_near = found.to_bits().abs_diff(wanted.to_bits()) <= 3
                    || wanted.abs() < 1.3e-38 && found.abs() < 1.3e-38
                    || wanted.is_nan() && found.is_nan();
                assert!(is_near, "function {nth} of {x} is {wanted}, not {found}");
            }
        }
    }
}
