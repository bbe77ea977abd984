//! Stacks samples into a micro-batch. Padding follows from that micro-batch's own samples.

use trainer_base::limits::Size;
use trainer_core::{
    Batch, Description, Element, Field, Result, Sample, Tensor, ensure, with_dtype,
};
use trainer_sandbox::FieldsAttributes;

use crate::conform::lookup;

/// The samples must conform to the description.
pub(crate) fn collate(
    samples: &[Sample],
    description: &Description,
    attributes: &FieldsAttributes,
    most: Size,
) -> Result<Batch> {
    let mut batch = Batch { size: samples.len(), ..Batch::default() };
    for field in &description.fields {
        let name = &field.name;
        let present: Vec<u8> = if let Some(dtype) = field.dtype {
            let parts: Vec<_> =
                samples.iter().map(|sample| lookup(&sample.tensors, name)).collect();
            let padded_lengths = attributes.get(name).map_or(&[][..], |it| &it.padded_lengths);
            batch.set(
                name,
                with_dtype!(dtype, T => stack::<T>(&parts, (field, padded_lengths), most)?),
            );
            if field.shape.contains(&None) {
                batch.set(&format!("{name}.lengths"), lengths(&parts, field.shape.len())?);
            }
            parts.iter().map(|part| part.is_some().into()).collect()
        } else {
            let parts = samples.iter().map(|sample| lookup(&sample.texts, name));
            let texts = parts.clone().map(|text| text.cloned().unwrap_or_default());
            batch.texts.push((name.clone(), texts.collect()));
            parts.map(|part| part.is_some().into()).collect()
        };
        if field.optional {
            batch.set(&format!("{name}.present"), Tensor::vector(present));
        }
    }
    Ok(batch)
}

/// Whether a micro-batch's tensor of that name comes from that field.
pub(crate) fn is_made_from(tensor: &str, field: &str) -> bool {
    matches!(tensor.strip_prefix(field), Some("" | ".lengths" | ".present"))
}

fn stack<T: Element>(
    parts: &[Option<&Tensor>],
    (field, padded_lengths): (&Field, &[usize]),
    most: Size,
) -> Result<Tensor> {
    let longest = |axis: usize| {
        let own = parts.iter().flatten().map(|part| part.shape[axis]).max()?;
        Some(padded_lengths.iter().copied().find(|&it| axis == 0 && it >= own).unwrap_or(own))
    };
    let sizes = field.shape.iter().enumerate().map(|(axis, size)| size.or(longest(axis)));
    let shape: Vec<_> = [parts.len()].into_iter().chain(sizes.map(|s| s.unwrap_or(0))).collect();
    let bytes = shape.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size.max(1)));
    ensure!(
        bytes <= most.bytes(),
        "field `{}` padded to {shape:?} is larger than {most} (limits.plugin_result)",
        field.name
    );

    let (each, padding) = (shape[1..].iter().product::<usize>(), T::from_f64(field.padding));
    let mut values = Vec::with_capacity(parts.len() * each);
    for part in parts {
        let start = values.len();
        match part {
            Some(part) if part.shape == shape[1..] => values.extend_from_slice(part.values()?),
            _ => {
                values.resize(start + each, padding);
                if let Some(part) = part.filter(|part| part.count() > 0) {
                    place(part.values()?, &part.shape, &mut values[start..], &shape[1..]);
                }
            }
        }
    }
    Tensor::new(shape, values)
}

/// Copies a block that is not empty into the leading corner of a larger one.
fn place<T: Copy>(block: &[T], shape: &[usize], room: &mut [T], room_shape: &[usize]) {
    if shape.len() <= 1 {
        return room[..block.len()].copy_from_slice(block);
    }
    let rooms = room.chunks_exact_mut(room.len() / room_shape[0]);
    for (block, room) in block.chunks_exact(block.len() / shape[0]).zip(rooms) {
        place(block, &shape[1..], room, &room_shape[1..]);
    }
}

fn lengths(parts: &[Option<&Tensor>], axes: usize) -> Result<Tensor> {
    let sizes = parts
        .iter()
        .flat_map(|part| (0..axes).map(move |axis| part.map_or(0, |part| part.shape[axis] as i64)));
    Tensor::new([parts.len(), axes], sizes.collect())
}

#[cfg(test)]
mod tests {
    use trainer_core::DType;

    use super::*;

    fn ragged() -> (Vec<Sample>, Description) {
        let field = Field {
            shape: vec![Some(2), None],
            optional: true,
            padding: -1.0,
            ..Field::tensor("ids", DType::Int64, &[])
        };
        let ids =
            |width, values| Sample::default().with("ids", Tensor::new([2, width], values).unwrap());
        let samples = vec![ids(1, vec![1i64, 2]), Sample::default(), ids(2, vec![3, 4, 5, 6])];
        (samples, Description { length: 3, fields: vec![field] })
    }

    #[test]
    fn pads_to_the_longest_and_says_how_long_each_was() {
        let (samples, description) = ragged();
        let batch = collate(&samples, &description, &FieldsAttributes::new(), Size(1000)).unwrap();
        let values = |name| batch.tensor(name).unwrap().values::<i64>().unwrap();
        assert_eq!(batch.tensor("ids").unwrap().shape, [3, 2, 2]);
        assert_eq!(values("ids"), [1, -1, 2, -1, -1, -1, -1, -1, 3, 4, 5, 6]);
        assert_eq!(values("ids.lengths"), [2, 1, 0, 0, 2, 2]);
        assert_eq!(batch.tensor("ids.present").unwrap().values::<u8>().unwrap(), [1, 0, 1]);
    }

    #[test]
    fn refuses_padding_past_the_limit() {
        let (samples, description) = ragged();
        let error =
            collate(&samples, &description, &FieldsAttributes::new(), Size(64)).unwrap_err();
        assert!(error.message.contains("limits.plugin_result"));
    }
}
