//! GELU: `x` times the normal distribution function, or times a stand-in for that.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::math::{erf, exp, sigmoid};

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
    gated(x, erf(x * FRAC_1_SQRT_2).mul_add(0.5, 0.5), 0.5 * GAIN * exp(-0.5 * x * x))
}

/// `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
#[inline(always)]
pub(super) fn tanh_form(x: f32) -> Gelu {
    let gate = sigmoid((x * x).mul_add(2.0 * BEND * GAIN, 2.0 * GAIN) * x);
    gated(x, gate, gate * (1.0 - gate) * (x * x).mul_add(6.0 * BEND * GAIN, 2.0 * GAIN))
}
