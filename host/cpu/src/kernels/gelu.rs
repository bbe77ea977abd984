//! GELU: `x` times the normal distribution function, or times a stand-in for that.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::math::{decay, normal_tail};

/// The root of 2 over pi.
const GAIN: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const BEND: f32 = 0.044715;

/// Inlining leaves only the half that is used.
pub(super) struct Gelu {
    pub value: f32,
    pub slope: f32,
}

#[inline(always)]
fn gated(x: f32, gate: f32, density: f32) -> Gelu {
    Gelu { value: gate * x, slope: density.mul_add(x, gate) }
}

#[inline(always)]
pub(super) fn exact(x: f32) -> Gelu {
    let [tail, bell] = normal_tail(x);
    gated(x, if x > 0.0 { 1.0 - tail } else { tail }, 0.5 * GAIN * bell)
}

/// `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
#[inline(always)]
pub(super) fn tanh_form(x: f32) -> Gelu {
    let small = decay(-((x * x).mul_add(2.0 * BEND * GAIN, 2.0 * GAIN) * x).abs());
    let large = 1.0 / (1.0 + small);
    let gate = if x > 0.0 { large } else { small * large };
    gated(x, gate, small * large * large * (x * x).mul_add(6.0 * BEND * GAIN, 2.0 * GAIN))
}
