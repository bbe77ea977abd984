//! A safetensors header: eight bytes of length, then JSON that places each tensor in the rest.
//! The `safetensors` crate wants the whole file in memory, and does not say which tensor is wrong.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, de};
use trainer_checkpoint::CLASSES_KEY;

use super::formats::NEITHER;
use super::reader::Reader;
use super::stored::{Span, Stored, Tensors, View, dense_strides, known_dtype};
use super::{Rejection, formats};

const LENGTH_BYTES: u64 = 8;
/// The format's own bound.
const LONGEST_HEADER: u64 = 100_000_000;

type Listing = BTreeMap<String, Listed>;

#[derive(Deserialize)]
#[serde(expecting = "a tensor's dtype, shape and data_offsets")]
struct Listed {
    dtype: String,
    shape: Vec<usize>,
    /// Its start and end, counted from the end of the header.
    data_offsets: (u64, u64),
}

impl Listed {
    fn stored(self, data_start: u64) -> Stored {
        let Self { dtype, shape, data_offsets: (start, end) } = self;
        let storage = Span { file: 0, start: data_start + start, length: end - start, crc: None };
        let view = Ok(View { storage, offset: 0, strides: dense_strides(&shape) });
        Stored { dtype, shape, view }
    }

    fn fills(&self, bytes: u64) -> bool {
        let Some(dtype) = known_dtype(&self.dtype) else { return true };
        let mut sizes = self.shape.iter();
        let bits = sizes.try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        bits.is_some_and(|bits| bits as u128 == 8 * u128::from(bytes))
    }
}

/// Every tensor lies within the file, which begins with `start`, and has the bytes that its shape
/// needs.
pub(super) fn read(file: &Reader, start: &[u8]) -> Result<Tensors, Rejection> {
    let length = json_length(start)?;
    let data_start = LENGTH_BYTES + length;
    file.check_reaches(data_start)?;
    let listing = parse(&file.read(LENGTH_BYTES, length)?)
        .map_err(|error| Rejection::damaged(format_args!("in its header, {error}")))?;
    file.check_length(data_start.saturating_add(data_length(&listing)?), "header")?;
    Ok(listing.into_iter().map(|(name, listed)| (name, listed.stored(data_start))).collect())
}

/// The names of the classes, if the header has them.
pub(super) fn classes(file: &Reader, start: &[u8]) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        metadata: BTreeMap<String, String>,
    }
    let json = file.read(LENGTH_BYTES, json_length(start).ok()?).ok()?;
    let Header { metadata } = serde_json::from_slice(&json).ok()?;
    serde_json::from_str(metadata.get(CLASSES_KEY)?).ok()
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
        (Some(length), None) => {
            Err(Rejection::damaged(format_args!("its header claims {length} bytes")))
        }
        (None, None) => {
            let first = start[..start.len().min(16)].escape_ascii();
            Err(Rejection::new(format_args!("it is {NEITHER}: it starts with \"{first}\"")))
        }
    }
}

/// Also checks that the tensors follow one another, with no overlap and no gap.
fn data_length(tensors: &Listing) -> Result<u64, Rejection> {
    let mut in_order: Vec<_> = tensors.iter().collect();
    in_order.sort_by_key(|(_, stored)| stored.data_offsets);
    let (mut previous, mut reached) = ("", 0);
    for (name, stored) in in_order {
        let Listed { dtype, shape, data_offsets: (start, end) } = stored;
        if !end.checked_sub(*start).is_some_and(|bytes| stored.fills(bytes)) {
            return Err(Rejection::damaged(format_args!(
                "bytes {start} to {end} are the wrong size for `{name}`, {dtype} {shape:?}"
            )));
        }
        if *start < reached {
            return Err(Rejection::damaged(format_args!("`{name}` overlaps `{previous}`")));
        }
        if *start > reached {
            return Err(Rejection::damaged(format_args!("there is a gap before `{name}`")));
        }
        (previous, reached) = (name.as_str(), *end);
    }
    Ok(reached)
}

fn parse(json: &[u8]) -> serde_json::Result<Listing> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    let tensors = (&mut parser).deserialize_map(Entries)?;
    parser.end().map(|()| tensors)
}

/// A plain map would let the last of two entries with one name win unseen.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Listing;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Listing, A::Error> {
        let mut tensors = Listing::new();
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
