//! Operators that make a tensor out of attributes or shapes.

use trainer_sdk::prelude::*;

use super::Rule::{Many, One};
use super::{MAX_INDICES, Operator};
use crate::call::{Call, Item, check_limit};
use crate::stored::{Format, sizes};

pub const OPERATORS: &[Operator] = &[
    ("Constant", "value value_float value_floats value_int value_ints", Many(constant)),
    ("ConstantOfShape", "value", One(filled)),
    ("Shape", "start end", Many(shape)),
    ("Size", "", Many(count)),
    ("Range", "stash_type", Many(range)),
    ("RandomNormal", "shape dtype mean scale seed", One(normal)),
    ("RandomNormalLike", "dtype mean scale seed", One(normal)),
    ("RandomUniform", "shape dtype low high seed", One(uniform)),
    ("RandomUniformLike", "dtype low high seed", One(uniform)),
];

fn constant<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let forms = [
        call.tensor("value")?.cloned(),
        call.float("value_float")?.map(|&it| Tensor::scalar(it)),
        call.floats("value_floats")?.map(|it| Tensor::vector(it.to_vec())),
        call.int("value_int")?.map(|&it| Tensor::scalar(it)),
        call.ints("value_ints")?.map(|it| Tensor::vector(it.to_vec())),
    ];
    Ok(forms.into_iter().flatten().map(Item::from).collect())
}

fn filled<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let value = call.tensor("value")?.cloned().unwrap_or(Tensor::scalar(0f32));
    call.graph.constant(value)?.reshape(&[])?.broadcast(&sizes(call.known(0)?.values()?)?)
}

fn shape<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let shape = call.item(0)?.tensor_type()?.shape;
    let rank = shape.len() as i64;
    let [start, end] = [call.int_or("start", 0)?, call.int_or("end", rank)?]
        .map(|place| if place < 0 { place + rank } else { place }.clamp(0, rank) as usize);
    let part = shape[start..end.max(start)].iter().map(|&size| size as i64);
    Ok(vec![Tensor::vector(part.collect()).into()])
}

fn count<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    Ok(vec![Tensor::scalar(call.item(0)?.tensor_type()?.count() as i64).into()])
}

fn range<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let dtype = call.known(0)?.dtype();
    let number = |nth| call.known(nth).and(call.known_number(nth)).map(Option::unwrap_or_default);
    let (start, end, step) = (number(0)?, number(1)?, number(2)?);
    let count = check_limit(((end - start) / step).ceil() as usize, MAX_INDICES, "numbers")?;
    let numbers = (0..count).map(|nth| start + nth as f64 * step);
    let tensor = trainer_sdk::with_dtype!(dtype, T => {
        Tensor::vector(numbers.map(T::from_f64).collect())
    });
    Ok(vec![tensor.into()])
}

fn random_shape(call: &Call) -> Result<Vec<usize>> {
    Format::from_code(call.int_or("dtype", 1)?)?;
    call.ints("shape")?.map_or_else(|| Ok(call.item(0)?.tensor_type()?.shape), sizes)
}

fn normal<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let draws = call.graph.normal(&random_shape(call)?)?;
    (draws * call.float_or("scale", 1.0)?)? + call.float_or("mean", 0.0)?
}

fn uniform<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (low, high) = (call.float_or("low", 0.0)?, call.float_or("high", 1.0)?);
    (call.graph.uniform(&random_shape(call)?)? * (high - low))? + low
}
