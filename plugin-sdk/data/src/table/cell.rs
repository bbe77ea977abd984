//! One value of a row, and lists of them as tensors.

use std::borrow::Cow;

use serde_json::Value as Json;
use trainer_sdk::prelude::*;
use trainer_sdk::{MAX_AXES, with_dtype};

use crate::numbers::Numbers;

pub enum Cell {
    Missing,
    Number(f64),
    Text(String),
    /// A file's contents.
    Bytes(Vec<u8>),
    List(Vec<Cell>),
    Object(serde_json::Map<String, Json>),
    /// What it is, as in "a date".
    Other(&'static str),
}

impl Cell {
    /// One that a float cannot hold stays exact, as text.
    pub fn whole(number: i128) -> Self {
        let is_exact = number.unsigned_abs() < 1 << f64::MANTISSA_DIGITS;
        if is_exact { Self::Number(number as f64) } else { Self::Text(number.to_string()) }
    }

    /// What JSON has no type for is null.
    pub fn into_json(self) -> Json {
        match self {
            Self::Number(number) if number.fract() == 0.0 => (number as i64).into(),
            Self::Number(number) => number.into(),
            Self::Text(text) => text.into(),
            Self::List(items) => items.into_iter().map(Self::into_json).collect(),
            Self::Object(object) => object.into(),
            Self::Missing | Self::Bytes(_) | Self::Other(_) => Json::Null,
        }
    }

    /// As a CSV file would have it, if it could.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Number(number) if !number.is_nan() => Some(number.to_string().into()),
            Self::Missing | Self::Number(_) => Some("".into()),
            Self::Text(text) => Some(text.into()),
            _ => None,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "a list",
            Self::Object(_) => "an object",
            Self::Other(kind) => kind,
        }
    }

    /// A finite float32, or text that spells one. `advice` says what to do about anything else.
    pub(crate) fn number(&self, advice: &str) -> Result<f64> {
        match self {
            Self::Number(number) if (*number as f32).is_finite() => Ok(*number),
            Self::Number(number) => bail!("{number} is not a finite float32"),
            Self::Text(text) => {
                Numbers::new(Some('.'), ',').read_finite(text.trim(), 0, advice).map(f64::from)
            }
            Self::Missing => bail!("the value is missing; fill it in, or remove the row"),
            other => bail!("it is {}, not a number; {advice}", other.kind()),
        }
    }

    /// Lists within lists, all as long as their neighbours.
    pub(super) fn tensor(&self, dtype: DType) -> Result<Tensor> {
        let (mut shape, mut first) = (Vec::new(), Some(self));
        while let Some(Self::List(items)) = first {
            shape.push(items.len());
            first = items.first();
        }
        ensure!(shape.len() < MAX_AXES, "a sample has at most {} dimensions", MAX_AXES - 1);
        with_dtype!(dtype, T => {
            let mut values = Vec::<T>::new();
            self.gather(&shape, &mut values)?;
            Tensor::new(shape, values)
        })
    }

    fn gather<T: Element>(&self, shape: &[usize], values: &mut Vec<T>) -> Result<()> {
        match (self, shape) {
            (Self::List(items), [size, inner @ ..]) if items.len() == *size => {
                items.iter().try_for_each(|item| item.gather(inner, values))
            }
            (Self::List(_), _) | (_, [_, ..]) => bail!("its lists differ in length or depth"),
            (_, []) => {
                let number = self.number("a list may hold only numbers")?;
                let value = T::from_f64(number);
                let is_exact = match self {
                    Self::Text(text) => {
                        text.trim().parse::<i32>().is_ok_and(|it| f64::from(it) == number)
                    }
                    _ => true,
                };
                let fits = T::DTYPE == DType::Float32 || is_exact && value.to_f64() == number;
                ensure!(fits, "{number} cannot be read exactly as {}", T::DTYPE);
                values.push(value);
                Ok(())
            }
        }
    }
}

/// The shape that tensors share, with `None` for an axis along which they differ.
#[derive(Default)]
pub struct Extent(pub Option<Vec<Option<usize>>>);

impl Extent {
    pub fn include(&mut self, shape: &[usize]) -> Result<()> {
        let common = self.0.get_or_insert_with(|| shape.iter().copied().map(Some).collect());
        ensure!(
            common.len() == shape.len(),
            "it has {} dimensions, and earlier rows have {}",
            shape.len(),
            common.len()
        );
        common.iter_mut().zip(shape).for_each(|(common, size)| _ = common.take_if(|it| it != size));
        Ok(())
    }
}
