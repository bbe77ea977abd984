//! What crosses between the host and Python: a 32-bit length, that much JSON, and then each tensor's
//! bytes. `python/trainer/_messages.py` is the other end.

use std::io::{self, Read, Write};

use bytemuck::{cast_slice, cast_slice_mut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trainer_core::{Batch, Named, Tensor, TensorType, with_dtype, with_elements};

#[derive(Serialize, Deserialize)]
struct Envelope<H> {
    head: H,
    size: usize,
    tensors: Named<TensorType>,
    texts: Named<Vec<String>>,
}

pub fn write(to: &mut impl Write, head: &impl Serialize, batch: &Batch) -> io::Result<()> {
    let envelope =
        Envelope { head, size: batch.size, tensors: batch.types(), texts: batch.texts.clone() };
    let json = serde_json::to_vec(&envelope)?;
    let length = u32::try_from(json.len()).map_err(io::Error::other)?;
    to.write_all(&[&length.to_le_bytes(), &json[..]].concat())?;
    for (_, tensor) in &batch.tensors {
        with_elements!(&tensor.elements, all => to.write_all(cast_slice(all))?);
    }
    to.flush()
}

/// One of more than `most` bytes gives `FileTooLarge`.
pub fn read<H: DeserializeOwned>(from: &mut impl Read, mut most: usize) -> io::Result<(H, Batch)> {
    let mut spend = |bytes: usize| {
        most = most.checked_sub(bytes).ok_or(io::ErrorKind::FileTooLarge)?;
        io::Result::Ok(bytes)
    };
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut json = vec![0; spend(u32::from_le_bytes(length) as usize)?];
    from.read_exact(&mut json)?;
    let Envelope { head, size, tensors, texts } = serde_json::from_slice(&json)?;
    let mut batch = Batch { size, tensors: Vec::new(), texts };
    for (name, wanted) in tensors {
        wanted.check().map_err(|error| io::Error::other(error.message))?;
        spend(wanted.bytes())?;
        let elements = with_dtype!(wanted.dtype, T => {
            let mut values = vec![T::default(); wanted.count()];
            from.read_exact(cast_slice_mut(&mut values))?;
            trainer_core::Element::wrap(values)
        });
        batch.tensors.push((name, Tensor { shape: wanted.shape, elements }));
    }
    Ok((head, batch))
}
