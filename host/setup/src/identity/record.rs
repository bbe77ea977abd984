//! `digests.bin`: frames that are only ever appended, each a header and then postcard.

use serde::{Deserialize, Serialize};
use trainer_base::limits::{PATCH_BYTES, Time};
use trainer_sandbox::{Extent, FileDigests, FileName, Grants, OpenFile, SampleRead};
use xxhash_rust::xxh3::xxh3_64;

/// Postcard encodes a variant by its position, so new ones go last.
#[derive(Serialize, Deserialize)]
pub enum Entry {
    /// `step` is the first that needed them; it is 0 for all but the samples of a step.
    Read {
        step: u64,
        files: Vec<FileDigests>,
    },
    /// From this step on, the training set's files are hashed afresh.
    Rescan {
        step: u64,
    },
    Failed(FailedSample),
    Index(KeptIndex),
}

/// A sample that a fault has named, and where it is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct FailedSample {
    pub set: usize,
    pub index: u64,
    /// There are none if it is stored in the index.
    pub parts: Vec<Part>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub file: FileName,
    pub share: Share,
    /// The file's size when the dataset's index was built, if the plugin saw it then.
    pub indexed_size: Option<u64>,
}

/// The part of a file that a sample uses, which decides how the file may change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Share {
    /// The file may be absent.
    Missing,
    /// It may be absent, or hold anything.
    Whole,
    /// These bytes, at that offset, may be replaced by as many others.
    Bytes(u64, Vec<u8>),
}

/// The index of a dataset whose failed samples are stored in it, to tell later that no other has
/// changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeptIndex {
    pub set: usize,
    pub fingerprint: u128,
    pub bytes: Vec<u8>,
}

impl FailedSample {
    /// `reads` are those of its micro-batch, or more.
    pub fn new(
        (set, index): (usize, u64),
        reads: &[SampleRead],
        grants: &Grants,
        io: Time,
    ) -> Self {
        let share = |read: &SampleRead| match &read.extent {
            Extent::Missing => Some(Share::Missing),
            Extent::Whole => Some(Share::Whole),
            Extent::Part(range) if range.end - range.start > PATCH_BYTES => None,
            Extent::Part(range) => {
                let file = OpenFile::open(&grants.locate(&read.file)?, io).ok()?;
                let bytes = file.read(range.start, (range.end - range.start) as usize).ok()?;
                Some(Share::Bytes(range.start, bytes))
            }
        };
        let own = reads.iter().filter(|read| read.sample == Some(index));
        let mut parts = Vec::new();
        for (read, share) in own.filter_map(|read| Some((read, share(read)?))).take(PARTS) {
            let part = Part { file: FileName::clone(&read.file), share, indexed_size: None };
            parts.extend((!parts.contains(&part)).then_some(part));
        }
        Self { set, index, parts }
    }
}

/// The reads of one sample that are kept.
const PARTS: usize = 64;

impl Entry {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let body = postcard::to_stdvec(self).expect("every list has a length");
        let (length, checksum) = (body.len() as u64, xxh3_64(&body));
        bytes.extend([length, !length, checksum].map(u64::to_le_bytes).as_flattened());
        bytes.extend(body);
    }
}

/// The entries, and whether damage has hidden any. A last frame that a crash cut short is no damage:
/// no checkpoint relies on it.
pub fn decode(mut bytes: &[u8]) -> (Vec<Entry>, bool) {
    let mut entries = Vec::new();
    while let Some((header, rest)) = bytes.split_first_chunk::<24>() {
        let [length, inverse, checksum] =
            [0, 1, 2].map(|nth| u64::from_le_bytes(header.as_chunks().0[nth]));
        let Some((body, rest)) = rest.split_at_checked(length as usize) else {
            return (entries, length != !inverse);
        };
        match postcard::from_bytes(body).ok().filter(|_| xxh3_64(body) == checksum) {
            Some(entry) => entries.push(entry),
            None => return (entries, true),
        }
        bytes = rest;
    }
    (entries, false)
}
