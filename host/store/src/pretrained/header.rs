//! A safetensors header: eight bytes of length, then JSON that places each tensor in the rest.
//! The `safetensors` crate wants the whole file in memory, and does not say which tensor is wrong.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use safetensors::Dtype;
use serde::de::value::StrDeserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::reader::Reader;
use super::{Rejection, formats};

const LENGTH_BYTES: u64 = 8;
/// The format's own bound.
const LONGEST_HEADER: u64 = 100_000_000;

pub(super) type Tensors = BTreeMap<String, Stored>;

/// A tensor in the file.
#[derive(Deserialize)]
#[serde(expecting = "a tensor's dtype, shape and data_offsets")]
pub(super) struct Stored {
    /// Kept as text, so that a type newer than this program can be named, or left unread.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Its start and end, counted from the end of the header.
    pub data_offsets: (u64, u64),
}

impl Stored {
    pub fn known_dtype(&self) -> Option<Dtype> {
        Dtype::deserialize(StrDeserializer::<de::value::Error>::new(&self.dtype)).ok()
    }

    fn fills(&self, bytes: u64) -> bool {
        let Some(dtype) = self.known_dtype() else { return true };
        let mut sizes = self.shape.iter();
        let bits = sizes.try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        bits.is_some_and(|bits| bits as u128 == 8 * u128::from(bytes))
    }
}

/// Every tensor of a header lies within the file, and has the bytes that its shape needs.
pub(super) struct Header {
    pub tensors: Tensors,
    pub data_start: u64,
}

impl Header {
    pub fn read(file: &Reader) -> Result<Self, Rejection> {
        let mut start = vec![0; file.length.min(formats::START_BYTES) as usize];
        file.fill(&mut start, 0)?;
        let length = json_length(&start)?;
        let data_start = LENGTH_BYTES + length;
        if data_start > file.length {
            return Err(cut_short(file, data_start));
        }
        let mut json = vec![0; length as usize];
        file.fill(&mut json, LENGTH_BYTES)?;
        let tensors =
            parse(&json).map_err(|error| damaged(format_args!("in its header, {error}")))?;

        let end = data_start.saturating_add(data_length(&tensors)?);
        if end > file.length {
            return Err(cut_short(file, end));
        }
        // Bytes too many may have come in anywhere, and moved all that follows them.
        if end < file.length {
            let length = file.length;
            return Err(damaged(format_args!("it has {length} bytes, and its header says {end}")));
        }
        Ok(Self { tensors, data_start })
    }
}

fn json_length(start: &[u8]) -> Result<u64, Rejection> {
    let length = start
        .split_first_chunk::<8>()
        .filter(|(_, json)| json.trim_ascii_start().starts_with(b"{"))
        .map(|(length, _)| u64::from_le_bytes(*length));
    match (length, formats::foreign(start)) {
        // Ahead of the others, since a length can spell a short signature: 640 is a pickle's.
        (Some(length), _) if length <= LONGEST_HEADER => Ok(length),
        (_, Some(foreign)) => Err(foreign),
        (Some(length), None) => Err(damaged(format_args!("its header claims {length} bytes"))),
        (None, None) => {
            let first = start[..start.len().min(16)].escape_ascii();
            Err(Rejection::new(format_args!("it is not safetensors: it starts with \"{first}\"")))
        }
    }
}

/// Also checks that the tensors follow one another, with no overlap and no gap.
fn data_length(tensors: &Tensors) -> Result<u64, Rejection> {
    let mut in_order: Vec<_> = tensors.iter().collect();
    in_order.sort_by_key(|(_, stored)| stored.data_offsets);
    let (mut previous, mut reached) = ("", 0);
    for (name, stored) in in_order {
        let Stored { dtype, shape, data_offsets: (start, end) } = stored;
        if !end.checked_sub(*start).is_some_and(|bytes| stored.fills(bytes)) {
            return Err(damaged(format_args!(
                "bytes {start} to {end} are the wrong size for `{name}`, {dtype} {shape:?}"
            )));
        }
        if *start < reached {
            return Err(damaged(format_args!("`{name}` overlaps `{previous}`")));
        }
        if *start > reached {
            return Err(damaged(format_args!("there is a gap before `{name}`")));
        }
        (previous, reached) = (name.as_str(), *end);
    }
    Ok(reached)
}

fn damaged(how: impl Display) -> Rejection {
    Rejection::new(format_args!("it is damaged: {how}"))
}

fn cut_short(file: &Reader, needed: u64) -> Rejection {
    let length = file.length;
    Rejection::new(format_args!("it is cut short: it has {length} bytes, and needs {needed}"))
        .with_lines(["Download or copy it again.".to_owned()])
}

fn parse(json: &[u8]) -> serde_json::Result<Tensors> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    let tensors = (&mut parser).deserialize_map(Entries)?;
    parser.end().map(|()| tensors)
}

/// A plain map would let the last of two entries with one name win unseen.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Tensors;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Tensors, A::Error> {
        let mut tensors = Tensors::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else if tensors.insert(name.clone(), map.next_value()?).is_some() {
                return Err(de::Error::custom(format_args!("`{name}` comes twice")));
            }
        }
        Ok(tensors)
    }
}
