//! A device's state as safetensors files, with PyTorch's names and types.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use trainer_core::attributes::SavedType;
use trainer_graph::{Buffer, ElementType, StateTensor};

use crate::disk::{Pieces, pieces_of};

/// Among a file's metadata: the names of the classes, as a JSON list.
pub const CLASSES_KEY: &str = "classes";
/// How the crate begins a header.
const METADATA_START: &str = r#"{"__metadata__":{"#;

/// Elements of a tensor that are in memory at once.
pub(crate) const PIECE: usize = 1 << 20;

/// Gives the bytes that lie there.
pub type ReadState<'a> = &'a dyn Fn(Buffer) -> io::Result<Vec<u8>>;

/// The type of a file's floats.
#[derive(Clone, Copy, PartialEq)]
pub enum Floats {
    AsHeld,
    Float32,
}

/// What one file will hold.
pub enum Contents<'a> {
    Bytes(Vec<u8>),
    /// A safetensors file, whose bytes depend on these tensors alone.
    Tensors(Vec<&'a StateTensor>, Floats, ReadState<'a>),
}

impl Contents<'_> {
    pub(crate) fn pieces(&self) -> Box<dyn Pieces<'_> + '_> {
        let (mut parts, floats, state) = match *self {
            Self::Bytes(ref bytes) => return Box::new(pieces_of(bytes)),
            Self::Tensors(ref parts, floats, state) => (parts.clone(), floats, state),
        };
        // The crate's order, which leaves each tensor aligned.
        parts.sort_by_key(|part| (Reverse(dtype(part, floats)), &part.name));
        let header = header(&parts, floats).map_err(io::Error::other);
        let data = parts.into_iter().flat_map(move |part| {
            let pieces = part.buffer.pieces(if part.values.is_some() { usize::MAX } else { PIECE });
            pieces.map(move |piece| Ok(as_saved(part, dtype(part, floats), state(piece)?)))
        });
        Box::new(std::iter::once(header).chain(data).map(|piece| piece.map(Into::into)))
    }
}

fn header(parts: &[&StateTensor], floats: Floats) -> Result<Vec<u8>, SafeTensorError> {
    let mut end = 0;
    let tensors = parts.iter().map(|part| {
        let start = end;
        end += part.buffer.count * dtype(part, floats).bitsize() / 8;
        let info = TensorInfo {
            dtype: dtype(part, floats),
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

pub(crate) fn held_type(part: &StateTensor) -> Dtype {
    match part.buffer.element {
        ElementType::Float32 => Dtype::F32,
        ElementType::BFloat16 => Dtype::BF16,
        ElementType::Float16 => Dtype::F16,
        ElementType::Int64 => Dtype::I64,
        ElementType::Uint8 => Dtype::U8,
    }
}

pub(crate) fn dtype(part: &StateTensor, floats: Floats) -> Dtype {
    match part.dtype {
        SavedType::Float32 if floats == Floats::AsHeld => held_type(part),
        SavedType::Float32 => Dtype::F32,
        SavedType::Int64 => Dtype::I64,
        SavedType::Int32 => Dtype::I32,
        SavedType::Uint8 => Dtype::U8,
        SavedType::Bool => Dtype::BOOL,
    }
}

fn as_saved(part: &StateTensor, dtype: Dtype, bytes: Vec<u8>) -> Vec<u8> {
    if dtype == held_type(part) {
        return bytes;
    }
    let floats = part.buffer.element.decode(&bytes).into_iter();
    if dtype == Dtype::F32 {
        return floats.flat_map(f32::to_le_bytes).collect();
    }
    let held =
        floats.map(|it| if dtype == Dtype::BOOL { (it != 0.0).into() } else { it.round() as i64 });
    let wholes = part.values.clone().unwrap_or_else(|| held.collect());
    wholes.iter().flat_map(|it| it.to_le_bytes().into_iter().take(dtype.bitsize() / 8)).collect()
}

/// One file of those tensors to which `rename` gives a name, with the names of their classes.
pub fn select_weights(
    files: &[Vec<u8>],
    classes: Option<&[String]>,
    mut rename: impl FnMut(&str) -> Option<String>,
) -> Result<Vec<u8>, SafeTensorError> {
    let files =
        files.iter().map(|file| SafeTensors::deserialize(file)).collect::<Result<Vec<_>, _>>()?;
    let chosen = files
        .iter()
        .flat_map(SafeTensors::iter)
        .filter_map(|(name, tensor)| Some((rename(name)?, tensor)));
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
