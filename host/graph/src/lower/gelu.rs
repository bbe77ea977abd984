//! GELU. Its gradient is computed from its input alone, so that nothing else of it is kept.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use trainer_core::op::{Binary, Unary};

use crate::Kernel;
use crate::tape::{Tape, Value};

/// The root of 2 over pi.
const GAIN: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const BEND: f32 = 0.044715;
/// The logarithm of the normal density at 0.
const LOG_PEAK: f32 = -0.918_938_5;

pub(super) fn gelu(tape: &mut Tape, x: Value, approximate: bool) -> Value {
    let (_, share) = gate(tape, x, approximate);
    let result = tape.mul(share, x);
    tape.composite(result, &[x], move |tape, gradient| {
        let (square, gate) = gate(tape, x, approximate);
        let density = if approximate {
            let rest = line(tape, gate, -1.0, 1.0);
            let (bell, steepness) =
                (tape.mul(gate, rest), line(tape, square, 6.0 * BEND * GAIN, 2.0 * GAIN));
            tape.mul(bell, steepness)
        } else {
            let exponent = line(tape, square, -0.5, LOG_PEAK);
            tape.unary(Unary::Exp, exponent)
        };
        let rise = tape.mul(density, x);
        let slope = tape.binary(Binary::Add, gate, rise);
        vec![tape.mul(gradient, slope)]
    })
}

/// The square, and the normal distribution function or its stand-in: `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
fn gate(tape: &mut Tape, x: Value, approximate: bool) -> (Value, Value) {
    let square = tape.afresh(Kernel::Binary(Binary::Mul), &[x, x]);
    if approximate {
        let slope = line(tape, square, 2.0 * BEND * GAIN, 2.0 * GAIN);
        let inner = tape.mul(slope, x);
        return (square, tape.unary(Unary::Sigmoid, inner));
    }
    let factor = tape.filled(FRAC_1_SQRT_2, tape[x].count);
    let inner = tape.afresh(Kernel::Binary(Binary::Mul), &[x, factor]);
    let error = tape.unary(Unary::Erf, inner);
    (square, line(tape, error, 0.5, 0.5))
}

fn line(tape: &mut Tape, x: Value, slope: f32, intercept: f32) -> Value {
    let scaled = tape.binary_with(Binary::Mul, x, slope);
    tape.binary_with(Binary::Add, scaled, intercept)
}
