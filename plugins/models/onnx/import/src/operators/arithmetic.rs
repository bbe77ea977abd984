//! Arithmetic, comparisons and casts. Booleans are uint8: 0 or 1.

use trainer_sdk::prelude::*;

use super::Rule::{Many, One};
use super::{Operator, as_float, live, zeros};
use crate::call::{Call, Item};
use crate::fold;
use crate::stored::Format;

pub const OPERATORS: &[Operator] = &[
    ("Add", "", One(|it| it.input(0)? + it.input(1))),
    ("Sub", "", One(|it| it.input(0)? - it.input(1))),
    ("Mul", "", One(|it| it.input(0)? * it.input(1))),
    ("Div", "", Many(divide)),
    ("Mod", "fmod", Many(remainder)),
    ("Pow", "", One(power)),
    ("Neg", "", One(|it| negated(it.input(0)?))),
    ("Abs", "", One(|it| absolute(it.input(0)?))),
    ("Sign", "", One(|it| as_float(it.input(0)?, Value::sign))),
    ("Reciprocal", "", One(|it| 1.0 / it.input(0)?)),
    ("Floor", "", One(|it| it.input(0)?.floor())),
    ("Ceil", "", One(|it| negated(negated(it.input(0)?)?.floor()?))),
    ("Round", "", One(|it| rounded(it.input(0)?))),
    ("Sqrt", "", One(|it| it.input(0)?.sqrt())),
    ("Exp", "", One(|it| it.input(0)?.exp())),
    ("Log", "", One(|it| it.input(0)?.log())),
    ("Sin", "", One(|it| it.input(0)?.sin())),
    ("Cos", "", One(|it| it.input(0)?.cos())),
    ("Erf", "", One(|it| it.input(0)?.erf())),
    ("Sum", "", One(|it| joined(it, |a, b| a + b))),
    ("Mean", "", One(|it| joined(it, |a, b| a + b)? / it.inputs.len() as f32)),
    ("Max", "", One(|it| joined(it, Value::maximum))),
    ("Min", "", One(|it| joined(it, Value::minimum))),
    ("Equal", "", One(|it| it.input(0)?.eq(it.input(1)))),
    ("Less", "", One(|it| it.input(0)?.lt(it.input(1)))),
    ("LessOrEqual", "", One(|it| it.input(0)?.le(it.input(1)))),
    ("Greater", "", One(|it| it.input(0)?.gt(it.input(1)))),
    ("GreaterOrEqual", "", One(|it| it.input(0)?.ge(it.input(1)))),
    ("IsNaN", "", One(|it| it.input(0).and_then(|x| x.ne(x)))),
    ("IsInf", "detect_negative detect_positive", One(is_infinite)),
    ("Not", "", One(|it| it.input(0)?.eq(0))),
    ("And", "", One(|it| it.input(0)?.minimum(it.input(1)))),
    ("Or", "", One(|it| it.input(0)?.maximum(it.input(1)))),
    ("Xor", "", One(|it| it.input(0)?.ne(it.input(1)))),
    ("Where", "", One(|it| it.input(0)?.select(it.input(1)?, it.input(2)))),
    // The other attributes are for 8-bit floats, which are refused.
    ("Cast", "to saturate round_mode", One(cast)),
    ("CastLike", "saturate round_mode", One(cast_like)),
];

fn joined<'g>(
    call: &Call<'g>,
    join: fn(Value<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let all = call.all()?;
    all[1..].iter().copied().try_fold(all[0], join)
}

fn negated(x: Value<'_>) -> Result<Value<'_>> {
    if x.dtype() == DType::Float32 { -x } else { zeros(x, &[])? - x }
}

fn absolute(x: Value<'_>) -> Result<Value<'_>> {
    if x.dtype() == DType::Int64 { x.maximum(negated(x)) } else { as_float(x, Value::abs) }
}

/// Rounds half to even.
fn rounded(x: Value<'_>) -> Result<Value<'_>> {
    let below = x.floor()?;
    let (rest, half) = ((x - below)?, (below / 2.0)?);
    let is_up = half.ne(half.floor())?.select(rest.ge(0.5)?, rest.gt(0.5))?;
    below + is_up.float()
}

/// Of two known int64 inputs, such as sizes, which may be too large for a float.
fn exactly<'g>(call: &Call, function: impl Fn(i64, i64) -> Option<i64>) -> Option<Vec<Item<'g>>> {
    fold::zip(call.known(0).ok()?, call.known(1).ok()?, function).map(|it| vec![it.into()])
}

/// The quotient and the remainder, exactly. Only floats can be divided, so each of three rounds
/// finds over twenty more bits. The quotient goes toward 0 if `truncates`, and else down.
fn divide_whole<'g>(a: Value<'g>, b: Value<'g>, truncates: bool) -> Result<[Value<'g>; 2]> {
    let whole = |x: Result<Value<'g>>| x?.cast(DType::Int64);
    let (dtype, a, b) = (a.dtype(), whole(Ok(a))?, whole(Ok(b))?);
    let (mut quotient, mut rest) = (zeros(a, &[])?, a);
    let mut advance = |step: &dyn Fn(Value<'g>) -> Result<Value<'g>>| {
        let step = step(rest)?;
        (quotient, rest) = ((quotient + step)?, (rest - step * b)?);
        Ok::<_, Error>(())
    };
    (0..3).try_for_each(|_| advance(&|rest| whole(rest.float()? / b.float())))?;
    let is_against = |x: Value<'g>| x.lt(0)?.ne(b.lt(0))?.minimum(x.ne(0));
    (0..2).try_for_each(|_| advance(&|rest| negated(whole(is_against(rest))?)))?;
    advance(&|rest| whole(absolute(rest)?.ge(absolute(b))))?;
    if truncates {
        advance(&|rest| whole(is_against(a)?.minimum(rest.ne(0))))?;
    }
    Ok([quotient.cast(dtype)?, rest.cast(dtype)?])
}

fn divide<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let on_device = || match (call.input(0)?, call.input(1)?) {
        (a, b) if a.dtype() == DType::Float32 => live([(a / b.float())?]),
        (a, b) => live([divide_whole(a, b, true)?[0]]),
    };
    exactly(call, i64::checked_div).map_or_else(on_device, Ok)
}

fn remainder<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let has_dividends_sign = call.flag("fmod")?;
    let exact = exactly(call, |a, b| {
        let rest = a.checked_rem(b)?;
        Some(if has_dividends_sign || rest == 0 || (rest < 0) == (b < 0) { rest } else { rest + b })
    });
    if let Some(exact) = exact {
        return Ok(exact);
    }
    let (a, b) = (call.input(0)?, call.input(1)?);
    ensure!(a.dtype() != DType::Float32, "the remainder of floats is not supported");
    live([divide_whole(a, b, has_dividends_sign)?[1]])
}

fn power<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let power = base.float()?.pow(exponent.float())?;
    if base.dtype() == DType::Float32 {
        return Ok(power);
    }
    // A whole power that comes out a little short must not be cut to the number below.
    (power * (1.0 + 4.0 * f32::EPSILON))?.cast(base.dtype())
}

fn is_infinite<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let is = |name, infinity: f32| x.eq(infinity)? * i32::from(call.int_or(name, 1)? != 0);
    is("detect_negative", f32::NEG_INFINITY)?.maximum(is("detect_positive", f32::INFINITY))
}

fn cast<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    match Format::from_code(call.int_or("to", 0)?)? {
        Format::Bool => call.input(0)?.ne(0),
        format => call.input(0)?.cast(format.dtype()),
    }
}

fn cast_like<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, to) = (call.input(0)?, call.item(1)?.tensor_type()?.dtype);
    // Bytes and booleans have one type here, and agree on these two numbers alone.
    let is_plain = || matches!(call.known_number(0), Ok(Some(0.0 | 1.0)));
    let is_clear = to != DType::Uint8 || x.dtype() == to || is_plain();
    ensure!(is_clear, "a cast to the type of a bool or uint8 tensor is not supported");
    x.cast(to)
}
