//! Arrays as one JSON object of nested lists.

use serde_json::{Map, Value as Json};
use trainer_base::output::escape_controls;
use trainer_core::{
    DType, Description, Element, Elements, Error, Named, Result, Tensor, bail, ensure, with_dtype,
};

use super::arrays::{Array, Arrays};

/// An array a line.
pub fn encode(Arrays(all): &Arrays) -> Result<Vec<u8>> {
    let line = |(name, array): &(String, Array)| {
        escape_controls(&format!("  {}: {}", Json::from(&**name), to_json(array)))
    };
    Ok(format!("{{\n{}\n}}\n", Vec::from_iter(all.iter().map(line)).join(",\n")).into())
}

fn to_json(array: &Array) -> Json {
    // JSON has no number for what is not finite.
    let float = |it: f64| if it.is_finite() { Json::from(it) } else { it.to_string().into() };
    match array {
        Array::Texts(texts) => texts.clone().into(),
        Array::Float64(shape, values) => nested(shape, &mut values.iter().copied().map(float)),
        Array::Tensor(Tensor { shape, elements }) => match elements {
            // By way of text, so that it has no more digits than a float32 needs.
            Elements::Float32(all) => nested(
                shape,
                &mut all.iter().map(|it| float(it.to_string().parse().unwrap_or(f64::NAN))),
            ),
            Elements::Int64(all) => nested(shape, &mut all.iter().copied().map(Json::from)),
            Elements::Uint8(all) => nested(shape, &mut all.iter().copied().map(Json::from)),
        },
    }
}

fn nested(shape: &[usize], values: &mut impl Iterator<Item = Json>) -> Json {
    match shape {
        [] => values.next().unwrap_or_default(),
        [size, rest @ ..] => (0..*size).map(|_| nested(rest, values)).collect(),
    }
}

/// JSON has one type of number. A field takes its own type, and a model's output float32.
pub fn decode(bytes: &[u8], data: &Description) -> Result<Named<Tensor>> {
    let all: Map<String, Json> =
        serde_json::from_str(&trainer_base::text::decode(bytes).map_err(Error::new)?)?;
    let tensor = |name: &str, lists: &Json| {
        let firsts = std::iter::successors(lists.as_array(), |it| it.first()?.as_array());
        let (shape, mut numbers) = (Vec::from_iter(firsts.map(Vec::len)), Vec::new());
        flatten(lists, &shape, &mut numbers)?;
        let dtype = match data.field(name) {
            // Mixed classes are probabilities, with one more axis.
            Ok(field) if shape.len() == 1 + field.shape.len() => {
                field.dtype.unwrap_or(DType::Float32)
            }
            _ if name.ends_with(".lengths") => DType::Int64,
            _ if name.ends_with(".present") => DType::Uint8,
            _ => DType::Float32,
        };
        with_dtype!(dtype, T => {
            let is_lost = |&&it: &&f64| dtype != DType::Float32 && T::from_f64(it).to_f64() != it;
            if let Some(number) = numbers.iter().find(is_lost) {
                bail!("it is {dtype} in the config's data, which cannot hold {number}");
            }
            Tensor::new(shape, numbers.into_iter().map(T::from_f64).collect())
        })
    };
    let named = all.iter().map(|(name, lists)| {
        Ok((name.clone(), tensor(name, lists).map_err(|it| it.at(format_args!("`{name}`")))?))
    });
    named.collect()
}

fn flatten(value: &Json, shape: &[usize], numbers: &mut Vec<f64>) -> Result<()> {
    let Some((&size, rest)) = shape.split_first() else {
        let spelt =
            value.as_str().and_then(|it| it.parse().ok()).filter(|it: &f64| !it.is_finite());
        let Some(number) = value.as_f64().or(spelt) else {
            bail!("it holds something that is no number")
        };
        numbers.push(number);
        return Ok(());
    };
    let items = value.as_array().map_or(&[][..], Vec::as_slice);
    ensure!(value.is_array() && items.len() == size, "its lists differ in length");
    items.iter().try_for_each(|item| flatten(item, rest, numbers))
}
