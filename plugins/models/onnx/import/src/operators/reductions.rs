//! Reductions along some axes.

use trainer_sdk::graph::op::Reduce;
use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{MAX_PARTS, Operator, as_float, zeros};
use crate::call::{Call, axes, axis, check_limit};

const REDUCE_ATTRS: &str = "axes keepdims noop_with_empty_axes";
const ARG_ATTRS: &str = "axis keepdims select_last_index";

pub const OPERATORS: &[Operator] = &[
    ("ReduceSum", REDUCE_ATTRS, One(|it| reduce(it, sum))),
    ("ReduceMean", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| keepdim(x, Reduce::Mean, axes)))),
    ("ReduceMax", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| keepdim(x, Reduce::Max, axes)))),
    ("ReduceMin", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| keepdim(x, Reduce::Min, axes)))),
    ("ReduceProd", REDUCE_ATTRS, One(|it| reduce(it, product))),
    ("ReduceL1", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| sum(x.abs()?, axes)))),
    ("ReduceL2", REDUCE_ATTRS, One(|it| reduce(it, l2_norm))),
    ("ReduceSumSquare", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| sum((x * x)?, axes)))),
    ("ReduceLogSum", REDUCE_ATTRS, One(|it| reduce(it, |x, axes| sum(x, axes)?.log()))),
    ("ReduceLogSumExp", REDUCE_ATTRS, One(|it| reduce(it, log_sum_exp))),
    ("ArgMax", ARG_ATTRS, One(|it| argmax(it, it.input(0)?.float()?))),
    ("ArgMin", ARG_ATTRS, One(|it| argmax(it, (-it.input(0)?.float()?)?))),
    ("CumSum", "exclusive reverse", One(cumsum)),
    ("GlobalAveragePool", "", One(|it| global_pool(it.input(0)?, Reduce::Mean))),
    ("GlobalMaxPool", "", One(|it| global_pool(it.input(0)?, Reduce::Max))),
];

/// `function` keeps the axes, with a size of 1.
fn reduce<'g>(
    call: &Call<'g>,
    function: fn(Value<'g>, &[isize]) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let rank = x.shape().len();
    let mut axes = axes(call.listed("axes")?.unwrap_or_default(), rank)?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes")? {
        axes.extend(0..rank as isize);
    }
    let reduced = function(x, &axes)?;
    if call.int_or("keepdims", 1)? != 0 {
        return Ok(reduced);
    }
    let others = (0..).zip(x.shape()).filter(|(axis, _)| !axes.contains(axis));
    reduced.reshape(&others.map(|(_, size)| size).collect::<Vec<_>>())
}

fn keepdim<'g>(mut x: Value<'g>, function: Reduce, axes: &[isize]) -> Result<Value<'g>> {
    let neutral = match (function, x.dtype()) {
        (Reduce::Max, DType::Float32) => Some(f32::NEG_INFINITY),
        (Reduce::Min, DType::Float32) => Some(f32::INFINITY),
        (Reduce::Max, DType::Uint8) => Some(0.0),
        _ => None,
    };
    if let Some(neutral) = neutral.filter(|_| x.count() == 0) {
        let sizes =
            (0..).zip(x.shape()).map(|(at, size)| if axes.contains(&at) { 1 } else { size });
        x = x.graph().full(&sizes.collect::<Vec<_>>(), neutral)?.cast(x.dtype())?;
    }
    as_float(x, |x| x.reduce(function, axes, true))
}

fn sum<'g>(x: Value<'g>, axes: &[isize]) -> Result<Value<'g>> {
    keepdim(x, Reduce::Sum, axes)
}

/// Its gradient at zero is zero, as PyTorch's norm has it.
fn l2_norm<'g>(x: Value<'g>, axes: &[isize]) -> Result<Value<'g>> {
    let squares = sum((x * x)?, axes)?;
    let is_real = squares.ne(0)?;
    is_real.select(is_real.select(squares, 1)?.sqrt()?, 0)
}

fn log_sum_exp<'g>(x: Value<'g>, axes: &[isize]) -> Result<Value<'g>> {
    let peak = keepdim(x, Reduce::Max, axes)?.stop_gradient()?;
    let shift = peak.abs()?.lt(f32::INFINITY)?.select(peak, 0)?;
    sum((x - shift)?.exp()?, axes)?.log()? + shift
}

fn product<'g>(x: Value<'g>, axes: &[isize]) -> Result<Value<'g>> {
    axes.iter().try_fold(x, |x, &axis| {
        let mut shape = x.shape();
        check_limit(shape.remove(axis as usize), MAX_PARTS, "factors")?;
        let ones = (zeros(x, &shape)? + 1)?;
        x.unbind(axis)?.into_iter().try_fold(ones, |product, each| product * each)?.unsqueeze(axis)
    })
}

fn argmax<'g>(call: &Call<'g>, x: Value<'g>) -> Result<Value<'g>> {
    let axis = call.axis(x, 0)?;
    let place = match call.flag("select_last_index")? {
        true => ((x.flip(axis)?.argmax(axis)? * -1)? + (x.size(axis)? as i64 - 1))?,
        false => x.argmax(axis)?,
    };
    if call.int_or("keepdims", 1)? != 0 { place.unsqueeze(axis) } else { Ok(place) }
}

/// Each round adds what lies twice as far back as the last round's did.
fn cumsum<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let mut x = call.input(0)?;
    let axis = axis(call.known_number(1)?.unwrap_or_default() as i64, x.shape().len())?;
    let (size, is_reversed) = (x.size(axis)?, call.flag("reverse")?);
    let shifted = |x: Value<'g>, by: usize| match is_reversed {
        true => x.slice(axis, by..size)?.pad(axis, 0, by, 0.0),
        false => x.slice(axis, 0..size - by)?.pad(axis, by, 0, 0.0),
    };
    if call.flag("exclusive")? {
        x = shifted(x, size.min(1))?;
    }
    (0..size.next_power_of_two().ilog2()).try_fold(x, |x, round| x + shifted(x, 1 << round))
}

fn global_pool(x: Value<'_>, function: Reduce) -> Result<Value<'_>> {
    x.reduce(function, &Vec::from_iter(2..x.shape().len() as isize), true)
}
