//! Activations and dropout. At a kink, the gradient is that of PyTorch's layer.

use trainer_sdk::graph::Operand;
use trainer_sdk::graph::op::Reduce;
use trainer_sdk::prelude::*;

use super::Rule::{Many, One};
use super::{Operator, live};
use crate::call::{Call, Item};

pub const OPERATORS: &[Operator] = &[
    ("Relu", "", One(|it| it.input(0)?.relu())),
    ("Sigmoid", "", One(|it| it.input(0)?.sigmoid())),
    ("Tanh", "", One(|it| it.input(0)?.tanh())),
    ("Softplus", "", One(|it| it.input(0)?.softplus())),
    ("Softsign", "", One(|it| it.input(0).and_then(|x| x / (x.abs()? + 1.0)))),
    ("Mish", "", One(|it| it.input(0).and_then(|x| x * x.softplus()?.tanh()))),
    ("Swish", "alpha", One(swish)),
    ("Gelu", "approximate", One(gelu)),
    ("LeakyRelu", "alpha", One(|it| leaky(it.input(0)?, it.float_or("alpha", 0.01)?))),
    ("PRelu", "", One(|it| leaky(it.input(0)?, it.input(1)))),
    ("Elu", "alpha", One(|it| elu(it.input(0)?, it.float_or("alpha", 1.0)?))),
    ("Selu", "alpha gamma", One(selu)),
    ("Celu", "alpha", One(celu)),
    ("HardSigmoid", "alpha beta", One(hard_sigmoid)),
    ("HardSwish", "", One(|it| it.input(0).and_then(|x| x * ramp(x, 1.0 / 6.0, 0.5)))),
    ("Clip", "", One(clip)),
    ("Softmax", "axis", One(|it| softmax(it, Value::softmax))),
    ("LogSoftmax", "axis", One(|it| softmax(it, log_softmax))),
    ("Dropout", "ratio seed", Many(dropout)),
];

fn swish<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    x * (x * call.float_or("alpha", 1.0)?)?.sigmoid()
}

fn gelu<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    call.input(0)?.gelu(call.choice("approximate", &["none", "tanh"])? == "tanh")
}

fn leaky<'g>(x: Value<'g>, slope: impl Operand<'g>) -> Result<Value<'g>> {
    x.gt(0)?.select(x, x * slope)
}

fn elu(x: Value<'_>, alpha: f32) -> Result<Value<'_>> {
    // The side that is not chosen must not overflow, or its zero gradient would become NaN.
    let negative = x.le(0)?.select(x, 0)?;
    x.le(0)?.select(((negative.exp()? - 1.0)? * alpha)?, x)
}

fn selu<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    elu(call.input(0)?, call.float_or("alpha", 1.673_263_2)?)?
        * call.float_or("gamma", 1.050_701)?
}

fn celu<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let alpha = call.float_or("alpha", 1.0)?;
    ensure!(alpha > 0.0, "`alpha` {alpha} is not supported");
    elu((call.input(0)? / alpha)?, 1.0)? * alpha
}

fn hard_sigmoid<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    ramp(call.input(0)?, call.float_or("alpha", 0.2)?, call.float_or("beta", 0.5)?)
}

fn ramp(x: Value<'_>, slope: f32, offset: f32) -> Result<Value<'_>> {
    at_most(((x * slope)? + offset)?.relu()?, 1)
}

fn at_most<'g>(x: Value<'g>, bound: impl Operand<'g>) -> Result<Value<'g>> {
    let bound = bound.beside(x)?;
    x.ge(bound)?.select(bound, x)
}

fn clip<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let mut x = call.input(0)?;
    if let Some(least) = call.optional(1)? {
        let is_relu = x.dtype() == DType::Float32 && call.known_number(1) == Ok(Some(0.0));
        x = if is_relu { x.relu()? } else { x.le(least)?.select(least, x)? };
    }
    call.optional(2)?.into_iter().try_fold(x, at_most)
}

fn softmax<'g>(
    call: &Call<'g>,
    function: fn(Value<'g>, isize) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let x = call.input(0)?;
    if call.opset >= 13 {
        return function(x, call.axis(x, -1)?);
    }
    function(super::layout::as_matrix(x, call.axis(x, 1)? as usize)?, 1)?.reshape(&x.shape())
}

/// Where the logarithm of nearly 1 has rounded to 0, it is minus the other probabilities.
fn log_softmax(x: Value<'_>, axis: isize) -> Result<Value<'_>> {
    let logarithms = x.log_softmax(axis)?;
    let is_exact = logarithms.ne(0)?;
    let others = is_exact.select(logarithms.stop_gradient()?.exp()?, 0)?;
    is_exact.select(logarithms, logarithms - others.reduce(Reduce::Sum, &[axis], true))
}

/// It acts in training unless `training_mode` is false: PyTorch gives attention's dropout none.
fn dropout<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let x = call.input(0)?;
    let (ratio, is_on) = match call.opset {
        ..12 => (call.float_or("ratio", 0.5)?, true),
        _ => (call.known_number(1)?.unwrap_or(0.5) as f32, call.known_number(2)? != Some(0.0)),
    };
    let ratio = if is_on { ratio } else { 0.0 };
    if !call.wants(1) {
        return live([nn::dropout(x, ratio)?]);
    }
    let gains = nn::dropout(call.graph.full(&x.shape(), 1.0)?, ratio)?;
    live([(x * gains)?, gains.ne(0)?])
}
