//! MatMul and Gemm.

use trainer_sdk::prelude::*;

use super::Operator;
use super::Rule::One;
use crate::call::Call;

pub const OPERATORS: &[Operator] = &[
    ("MatMul", "", One(|it| multiply(it.input(0)?, it.input(1)?))),
    ("Gemm", "alpha beta transA transB", One(gemm)),
];

fn multiply<'g>(left: Value<'g>, right: Value<'g>) -> Result<Value<'g>> {
    match [left, right].map(|factor| factor.shape().len() == 1) {
        [false, false] => left.matmul(right),
        [true, false] => left.unsqueeze(0)?.matmul(right)?.squeeze(-2),
        [_, true] => left.linear(right.unsqueeze(0)?, None)?.squeeze(-1),
    }
}

fn gemm<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let scaled = |x: Value<'g>, by: f32| if by == 1.0 { Ok(x) } else { x * by };
    let (mut left, right, alpha) = (call.input(0)?, call.input(1)?, call.float_or("alpha", 1.0)?);
    if call.flag("transA")? {
        left = left.transpose(-2, -1)?;
    }
    let bias = call.optional(2)?.map(|it| scaled(it, call.float_or("beta", 1.0)?)).transpose()?;
    let product = if !call.flag("transB")? {
        multiply(left, right)?
    } else if right.count() == 0 {
        multiply(left, right.transpose(0, 1)?)?
    } else {
        let columns = [right.size(0)?];
        if alpha == 1.0 && bias.is_some_and(|bias| bias.shape() == columns) {
            return left.linear(right, bias);
        }
        left.linear(right, None)?
    };
    bias.into_iter().try_fold(scaled(product, alpha)?, |product, bias| product + bias)
}
