//! The format of PyTorch before 1.6: five pickles, and then each storage after its length.

use std::collections::HashMap;

use trainer_base::limits::{PICKLE_BYTES, Size};

use super::objects::Storage;
use super::pickle::{Flaw, Id, Pickle};
use crate::pretrained::Rejection;
use crate::pretrained::reader::{PIECE, Reader};
use crate::pretrained::stored::Span;

/// The first pickle holds this number. Later protocols put a frame's length before it.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const LENGTH_BYTES: u64 = 8;

pub(super) fn is_legacy(start: &[u8]) -> bool {
    start.starts_with(&[0x80]) && start.windows(MAGIC.len()).take(12).any(|it| it == MAGIC)
}

/// Enough of the file's start to hold the pickles, whose length is written nowhere.
pub(super) fn read_pickles(file: &Reader) -> Result<Vec<u8>, Rejection> {
    let mut length = PIECE as u64;
    loop {
        let bytes = file.read(0, length.min(file.length))?;
        match load(&mut Pickle::new(&bytes)) {
            Ok(_) => return Ok(bytes),
            Err(Flaw::CutShort) if length < file.length.min(PICKLE_BYTES) => {
                length = (4 * length).min(PICKLE_BYTES);
            }
            Err(Flaw::CutShort) if length < file.length => {
                let most = Size(PICKLE_BYTES);
                return Err(Rejection::new(format_args!("its pickle is over {most}")));
            }
            Err(flaw) => return Err(flaw.into()),
        }
    }
}

/// What was saved, and the list of the storages that follow.
pub(super) fn load(pickle: &mut Pickle) -> Result<(Id, Id), Flaw> {
    let (_magic, _version, _system) = (pickle.load()?, pickle.load()?, pickle.load()?);
    Ok((pickle.load()?, pickle.load()?))
}

/// The storages, by their keys.
pub(super) struct Storages<'a> {
    file: &'a Reader,
    /// Each with the length that must stand before it.
    spans: HashMap<&'a str, (Span, u64)>,
}

impl<'a> Storages<'a> {
    pub fn new(file: &'a Reader, pickle: &Pickle<'a>, keys: Id) -> Result<Self, Rejection> {
        let mut described = HashMap::new();
        for storage in (0..pickle.values.len()).filter_map(|id| pickle.storage(id)) {
            described.entry(storage.key).or_insert(storage);
        }
        let unknown = || Rejection::damaged("its list of storages does not fit its pickle");
        let (mut spans, mut end) = (HashMap::new(), pickle.position as u64);
        for &key in pickle.list(keys).ok_or_else(unknown)? {
            let storage = pickle.name(key).and_then(|key| described.remove(key));
            let Storage { key, count, bytes: length, .. } = storage.ok_or_else(unknown)?;
            let start = end.saturating_add(LENGTH_BYTES);
            spans.insert(key, (Span { file: 0, start, length, crc: None }, count));
            end = start.saturating_add(length);
        }
        file.check_length(end, "pickle")?;
        Ok(Self { file, spans })
    }

    pub fn locate(&self, key: &str) -> Result<Span, Rejection> {
        match self.spans.get(key) {
            Some(&(span, count))
                if self.file.read(span.start - LENGTH_BYTES, LENGTH_BYTES)?
                    == count.to_le_bytes() =>
            {
                Ok(span)
            }
            _ => Err(Rejection::damaged(format_args!("storage `{key}` is not where it is listed"))),
        }
    }
}
