//! A device's state as safetensors files, with PyTorch's names and types.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::ops::Range;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use trainer_core::attributes::SavedType;
use trainer_graph::{StateLayout, StateTensor};

use crate::disk::{Pieces, pieces_of};

/// Among a file's metadata: the names of the classes, as a JSON list.
pub const CLASSES_KEY: &str = "classes";
/// How the crate begins a header.
const METADATA_START: &str = r#"{"__metadata__":{"#;

/// Bytes of a tensor that are in memory at once.
const PIECE: usize = 4 << 20;

/// Gives those bytes of the state.
pub type ReadState<'a> = &'a dyn Fn(Range<usize>) -> io::Result<Vec<u8>>;

/// What one file will hold.
pub enum Contents<'a> {
    Bytes(Vec<u8>),
    /// A safetensors file, whose bytes depend on these tensors alone.
    Tensors(&'a [StateTensor], ReadState<'a>),
}

impl Contents<'_> {
    pub(crate) fn pieces(&self) -> Box<dyn Pieces<'_> + '_> {
        let (mut parts, state) = match *self {
            Self::Bytes(ref bytes) => return Box::new(pieces_of(bytes)),
            Self::Tensors(parts, state) => (Vec::from_iter(parts), state),
        };
        // The crate's order, which leaves each tensor aligned.
        parts.sort_by_key(|part| (Reverse(dtype(part)), &part.name));
        let header = header(&parts).map_err(io::Error::other);
        let data = parts.into_iter().flat_map(move |part| {
            let (Range { start, end }, most) =
                (part.bytes.clone(), if is_converted(part) { usize::MAX } else { PIECE });
            let ranges =
                (start..end).step_by(most).map(move |at| at..end.min(at.saturating_add(most)));
            ranges.map(move |range| state(range).map(|bytes| as_saved(part, bytes)))
        });
        Box::new(std::iter::once(header).chain(data).map(|piece| piece.map(Into::into)))
    }
}

fn header(parts: &[&StateTensor]) -> Result<Vec<u8>, SafeTensorError> {
    let mut end = 0;
    let tensors = parts.iter().map(|part| {
        let start = end;
        end += part.shape.iter().product::<usize>() * width(part);
        let info = TensorInfo {
            dtype: dtype(part),
            shape: part.shape.clone(),
            data_offsets: (start, end),
        };
        (part.name.clone(), info)
    });
    let mut json = serde_json::to_vec(&Metadata::new(metadata(), tensors.collect())?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// One key only: the order of several would vary from run to run.
fn metadata() -> Option<HashMap<String, String>> {
    Some([("format".to_owned(), "pt".to_owned())].into())
}

/// Whether it is held as floats, and saved as integers.
fn is_converted(part: &StateTensor) -> bool {
    let count: usize = part.shape.iter().product();
    part.dtype != SavedType::Float32 && part.bytes.len() == count * size_of::<f32>()
}

fn dtype(part: &StateTensor) -> Dtype {
    match part.dtype {
        SavedType::Float32 => Dtype::F32,
        SavedType::Int64 => Dtype::I64,
        SavedType::Int32 => Dtype::I32,
        SavedType::Uint8 => Dtype::U8,
        SavedType::Bool => Dtype::BOOL,
    }
}

fn width(part: &StateTensor) -> usize {
    dtype(part).bitsize() / 8
}

fn as_saved(part: &StateTensor, bytes: Vec<u8>) -> Vec<u8> {
    if !is_converted(part) {
        return bytes;
    }
    let floats = bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it));
    let held = floats.map(|it| {
        if part.dtype == SavedType::Bool { (it != 0.0).into() } else { it.round() as i64 }
    });
    let wholes = part.values.clone().unwrap_or_else(|| held.collect());
    wholes.iter().flat_map(|it| it.to_le_bytes().into_iter().take(width(part))).collect()
}

/// Fills in the variables, which come first in the state.
pub fn decode_weights(layout: &StateLayout, file: &[u8], state: &mut [u8]) -> Result<(), String> {
    decode(&layout.variables, file, state)
}

/// A file of those tensors to which `rename` gives a name, with the names of their classes.
pub fn select_weights(
    file: &[u8],
    classes: Option<&[String]>,
    mut rename: impl FnMut(&str) -> Option<String>,
) -> Result<Vec<u8>, SafeTensorError> {
    let tensors = SafeTensors::deserialize(file)?;
    let chosen = tensors.iter().filter_map(|(name, tensor)| Some((rename(name)?, tensor)));
    let mut file = safetensors::serialize(chosen, metadata())?;
    if let Some(classes) = classes {
        // Put in afterwards, so that the keys have one order.
        let entry = format!(
            "{CLASSES_KEY:?}:{},",
            serde_json::to_string(&serde_json::to_string(classes)?)?
        );
        let entry = format!(
            "{entry:width$}",
            width = entry.chars().count() + entry.len().wrapping_neg() % 8
        );
        let (length, at) =
            (SafeTensors::read_metadata(&file)?.0 + entry.len(), 8 + METADATA_START.len());
        file.splice(at..at, entry.into_bytes());
        file[..8].copy_from_slice(&(length as u64).to_le_bytes());
    }
    Ok(file)
}

/// The file must hold exactly these tensors.
pub(crate) fn decode(parts: &[StateTensor], file: &[u8], state: &mut [u8]) -> Result<(), String> {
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
        // Runs that an earlier release began hold every buffer but the counts as float32.
        let fits = |given| given == dtype(part) || given == Dtype::F32 && is_converted(part);
        let found = found.filter(|it| fits(it.dtype()) && it.shape() == part.shape);
        let found =
            found.ok_or_else(|| format!("it has no `{}` of {:?}", part.name, part.shape))?;
        let place = &mut state[part.bytes.clone()];
        if found.dtype() == Dtype::F32 || !is_converted(part) {
            place.copy_from_slice(found.data());
            continue;
        }
        for (place, bytes) in
            place.as_chunks_mut().0.iter_mut().zip(found.data().chunks(width(part)))
        {
            let value = match *bytes {
                [byte] => f32::from(byte),
                [a, b, c, d] => i32::from_le_bytes([a, b, c, d]) as f32,
                _ => bytes.try_into().map_or(0, i64::from_le_bytes) as f32,
            };
            *place = value.to_le_bytes();
        }
    }
    Ok(())
}
