//! Batch norm and layer norm. The first takes its mean and variance as a reduction does, so a model that
//! keeps running statistics finds them on the tape already.
//!
//! What is computed for each element is written with nothing else in between, so that it is fused.

use trainer_core::op::Binary::{Add, Div, Mul, Sub};
use trainer_core::op::Unary;

use super::statistics::{combine, count_along, kept_shape, mean, sum, variance};
use super::{Lowering, Shaped};
use crate::tape::{Tape, Value};
use crate::{Kernel, Rows};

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
        let (&width, leading) =
            self.result.shape.split_last().expect("a checked norm has a dimension");
        let rows = Rows::new(leading.iter().product(), width, epsilon);
        let inputs: Vec<_> = self.inputs.iter().map(|x| x.row_major(self.tape)).collect();
        self.kernel(Kernel::LayerNorm(rows), &inputs)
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
