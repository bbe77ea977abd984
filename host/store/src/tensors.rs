//! A device's image as safetensors files, with PyTorch's names and types.

use std::borrow::Cow;

use safetensors::{Dtype, SafeTensorError, SafeTensors, View};
use trainer_graph::{Image, Part};

struct Stored<'a> {
    part: &'a Part,
    bytes: &'a [u8],
}

/// PyTorch keeps a count such as `num_batches_tracked` as int64, where a variable is a float.
fn is_widened(part: &Part) -> bool {
    part.is_count && part.bytes.len() == part.shape.iter().product::<usize>() * size_of::<f32>()
}

fn dtype(part: &Part) -> Dtype {
    if part.is_count { Dtype::I64 } else { Dtype::F32 }
}

impl View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        dtype(self.part)
    }

    fn shape(&self) -> &[usize] {
        &self.part.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        if !is_widened(self.part) {
            return self.bytes.into();
        }
        let counts = self.bytes.as_chunks().0.iter().map(|&count| f32::from_le_bytes(count));
        counts.flat_map(|count| (count as i64).to_le_bytes()).collect()
    }

    fn data_len(&self) -> usize {
        self.bytes.len() << usize::from(is_widened(self.part))
    }
}

/// `model.safetensors`, whose bytes depend on the weights alone.
pub fn encode_weights(image: &Image, bytes: &[u8]) -> Result<Vec<u8>, SafeTensorError> {
    encode(&image.variables, bytes)
}

/// Fills in the variables, which come first in an image.
pub fn decode_weights(image: &Image, file: &[u8], state: &mut [u8]) -> Result<(), String> {
    decode(&image.variables, file, state)
}

/// A file of those tensors to which `rename` gives a name.
pub fn select_weights(
    file: &[u8],
    mut rename: impl FnMut(&str) -> Option<String>,
) -> Result<Vec<u8>, SafeTensorError> {
    let tensors = SafeTensors::deserialize(file)?;
    serialize(tensors.iter().filter_map(|(name, tensor)| Some((rename(name)?, tensor))))
}

pub(crate) fn encode(parts: &[Part], image: &[u8]) -> Result<Vec<u8>, SafeTensorError> {
    let stored = |part| Stored { part, bytes: &image[part.bytes.clone()] };
    serialize(parts.iter().map(|part| (part.name.clone(), stored(part))))
}

fn serialize(
    tensors: impl Iterator<Item = (String, impl View)>,
) -> Result<Vec<u8>, SafeTensorError> {
    // One key only: the order of several would vary from run to run.
    safetensors::serialize(tensors, Some([("format".to_owned(), "pt".to_owned())].into()))
}

/// The file must hold exactly these parts.
pub(crate) fn decode(parts: &[Part], file: &[u8], image: &mut [u8]) -> Result<(), String> {
    let tensors = SafeTensors::deserialize(file).map_err(|error| error.to_string())?;
    if tensors.len() != parts.len() {
        return Err(format!(
            "it has {} tensors, and the model needs {}",
            tensors.len(),
            parts.len()
        ));
    }
    for part in parts {
        let found = tensors.tensor(&part.name).ok();
        let found = found.filter(|it| it.dtype() == dtype(part) && it.shape() == part.shape);
        let found =
            found.ok_or_else(|| format!("it has no `{}` of {:?}", part.name, part.shape))?;
        let place = &mut image[part.bytes.clone()];
        if is_widened(part) {
            for (place, &count) in
                place.as_chunks_mut().0.iter_mut().zip(found.data().as_chunks().0)
            {
                *place = (i64::from_le_bytes(count) as f32).to_le_bytes();
            }
        } else {
            place.copy_from_slice(found.data());
        }
    }
    Ok(())
}
