//! Batch norm and layer norm. They take their mean and variance as a reduction does, so a model that
//! keeps running statistics finds them on the tape already.
//!
//! What is computed for each element is written with nothing else in between, so that it is fused.

use trainer_core::op::Binary::{Add, Div, Mul, Sub};
use trainer_core::op::Unary;

use super::statistics::{combine, count_along, kept_shape, mean, sum, variance};
use super::{Lowering, Shaped};
use crate::Kernel;
use crate::tape::{Tape, Value};

impl Lowering<'_> {
    pub(super) fn batch_norm(&mut self, epsilon: f32) -> Value {
        let (tape, x) = (&mut *self.tape, self.inputs[0].clone());
        let [weight, bias] = [1, 2].map(|at| self.inputs[at].value);
        let axes: Vec<_> = (0..x.shape.len()).filter(|&axis| axis != 1).collect();
        let channels = Shaped::new(weight, &kept_shape(&x, &axes), x.order);
        let (mean, variance) = match self.inputs[3..] {
            [mean, variance] => (channels.with(mean.value), variance.value),
            _ => (mean(tape, &x, &axes), variance(tape, &x, &axes).value),
        };
        let sharpness = inverse_deviation(tape, variance, epsilon);
        let scale = channels.with(tape.mul(weight, sharpness));
        let centred = centre_afresh(tape, &x, &mean);
        let scaled = combine(tape, Mul, &centred, &scale);
        let result = combine(tape, Add, &scaled, &channels.with(bias)).value;
        if self.inputs.len() > 3 {
            return result;
        }

        tape.composite(result, &[x.value, weight, bias], move |tape, gradient| {
            let centred = centre_afresh(tape, &x, &mean);
            let products = x.with(tape.mul(gradient, centred.value));
            let leaning = sum(tape, &products, &axes).value;
            let of_bias = sum(tape, &x.with(gradient), &axes).value;
            let of_weight = tape.mul(leaning, sharpness);
            let count = count_along(&x, &axes).max(1) as f32;
            let tilt = tape.mul(of_weight, sharpness);
            let [tilt, level] =
                [tilt, of_bias].map(|it| channels.with(tape.binary_with(Div, it, count)));

            let centred = centre_afresh(tape, &x, &mean);
            let explained = combine(tape, Mul, &centred, &tilt);
            let explained = combine(tape, Add, &explained, &level).value;
            let rest = x.with(tape.binary(Sub, gradient, explained));
            vec![combine(tape, Mul, &rest, &scale).value, of_weight, of_bias]
        })
    }

    pub(super) fn layer_norm(&mut self, epsilon: f32) -> Value {
        let [x, weight, bias] = [0, 1, 2].map(|at| self.inputs[at].clone());
        let (tape, last) = (&mut *self.tape, [x.shape.len() - 1]);
        let (centre, variance) = (mean(tape, &x, &last), variance(tape, &x, &last));
        let sharpness = variance.with(inverse_deviation(tape, variance.value, epsilon));
        let (like, inputs) = (x.clone(), [x.value, weight.value, bias.value]);
        let factor = sharpness.clone();
        let standardise = move |tape: &mut Tape| {
            let centred = centre_afresh(tape, &x, &centre);
            combine(tape, Mul, &centred, &factor)
        };
        let standard = standardise(tape);
        let scaled = combine(tape, Mul, &standard, &weight);
        let result = combine(tape, Add, &scaled, &bias).value;

        tape.composite(result, &inputs, move |tape, gradient| {
            let (gradient, others) = (like.with(gradient), Vec::from_iter(0..last[0]));
            let standard = standardise(tape);
            let products = combine(tape, Mul, &gradient, &standard);
            let leaning = combine(tape, Mul, &products, &weight);
            let weighted = combine(tape, Mul, &gradient, &weight);
            let [tilt, level] = [&leaning, &weighted].map(|it| mean(tape, it, &last));
            let [of_weight, of_bias] =
                [&products, &gradient].map(|it| sum(tape, it, &others).value);

            let standard = standardise(tape);
            let explained = combine(tape, Mul, &standard, &tilt);
            let explained = combine(tape, Add, &explained, &level);
            let rest = combine(tape, Sub, &weighted, &explained);
            vec![combine(tape, Mul, &rest, &sharpness).value, of_weight, of_bias]
        })
    }
}

/// Subtracting again costs less than keeping the difference in memory.
fn centre_afresh(tape: &mut Tape, x: &Shaped, mean: &Shaped) -> Shaped {
    let mean = mean.arranged(tape, &x.shape, x.order);
    x.with(tape.afresh(Kernel::Binary(Sub), &[x.value, mean]))
}

fn inverse_deviation(tape: &mut Tape, variance: Value, epsilon: f32) -> Value {
    let widened = tape.binary_with(Add, variance, epsilon);
    let (deviation, ones) =
        (tape.unary(Unary::Sqrt, widened), tape.filled(1.0, tape[variance].count));
    tape.binary(Div, ones, deviation)
}
