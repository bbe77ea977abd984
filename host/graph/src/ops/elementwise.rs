//! Functions of one, two and three elements.

use std::f32::consts::FRAC_2_SQRT_PI;

use trainer_core::op::{Binary, Compare, Unary};

use crate::autodiff::Lowered;
use crate::tape::Tensor;
use crate::{ElementType, Function};

/// The gradient passes as it is: what reads it takes floats of either width.
pub(super) fn convert(x: Tensor<'_>, element: ElementType) -> Lowered<'_> {
    Lowered::new(x.to(element).hoisted(), |dy, inputs| inputs.add(0, dy))
}

pub(super) fn unary(function: Unary, x: Tensor<'_>) -> Lowered<'_> {
    let y = x.unary(function);
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.ordered_like(y);
        let dx = match function {
            Unary::Neg => -dy,
            Unary::Abs => dy * x.unary(Unary::Sign),
            Unary::Sign | Unary::Floor => x.tape.full(&x.shape(), 0.0),
            Unary::Exp => dy * y,
            Unary::Log => dy / x,
            Unary::Sqrt => dy / (y * 2.0),
            Unary::Sin => dy * x.unary(Unary::Cos),
            Unary::Cos => dy * -x.unary(Unary::Sin),
            Unary::Erf => dy * ((-(x * x)).unary(Unary::Exp) * FRAC_2_SQRT_PI),
            Unary::Tanh => dy * (1.0 - y * y),
            Unary::Sigmoid => dy * ((1.0 - y) * y),
            Unary::Softplus => dy * x.unary(Unary::Sigmoid),
            Unary::Relu => x.tape.map(Function::ReluGradient, &[dy, y]),
        };
        inputs.add(0, dx);
    })
}

pub(super) fn binary<'t>(function: Binary, a: Tensor<'t>, b: Tensor<'t>) -> Lowered<'t> {
    let y = a.binary(function, b);
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.ordered_like(y);
        // Halved at a tie, and zero for the one that lost.
        let unless = |lost| {
            let share = a.compare(Compare::Eq, b).select(dy * 0.5, dy);
            a.compare(lost, b).select(0.0, share)
        };
        let [da, db] = match function {
            Binary::Add => [dy, dy],
            Binary::Sub => [dy, -dy],
            Binary::Mul => [dy * b, dy * a],
            Binary::Div => [dy / b, -(dy / b * y)],
            Binary::Pow => power_slopes(a, b, y).map(|slope| dy * slope),
            Binary::Maximum => [unless(Compare::Lt), unless(Compare::Gt)],
            Binary::Minimum => [unless(Compare::Gt), unless(Compare::Lt)],
        };
        inputs.add(0, da);
        inputs.add(1, db);
    })
}

/// Both are zero where the formula would multiply zero by an infinity.
fn power_slopes<'t>(base: Tensor<'t>, exponent: Tensor<'t>, y: Tensor<'t>) -> [Tensor<'t>; 2] {
    let by_base = exponent * base.binary(Binary::Pow, exponent - 1.0);
    let is_flat = base.compare(Compare::Eq, 0.0) * exponent.compare(Compare::Ge, 0.0);
    [
        exponent.compare(Compare::Eq, 0.0).select(0.0, by_base),
        is_flat.select(0.0, y * base.unary(Unary::Log)),
    ]
}

pub(super) fn select<'t>(condition: Tensor<'t>, a: Tensor<'t>, b: Tensor<'t>) -> Lowered<'t> {
    let y = condition.select(a, b);
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.ordered_like(y);
        inputs.add(1, condition.select(dy, 0.0));
        inputs.add(2, condition.select(0.0, dy));
    })
}
