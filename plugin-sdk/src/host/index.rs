//! A dataset's index: bytes written once in `build_index`, then shared by every instance.
//!
//! A dataset is opened once for each loader thread. What it parses in `open` is parsed and held
//! that many times; what it puts here, once.
//!
//! ```
//! use trainer_sdk::prelude::*;
//!
//! // In `build_index`: records of one size, so that a sample's number gives its offset.
//! let mut writer = index::Writer::default();
//! for point in [[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]] {
//!     writer.append_f32s(&point)?;
//! }
//! writer.finish_with(&3u64)?;
//!
//! // In `open`, and in `get` for sample 2.
//! assert_eq!(index::summary::<u64>()?, 3);
//! assert_eq!(index::read_f32s(2 * 8, 2)?, [2.0, 2.5]);
//! # Result::<()>::Ok(())
//! ```

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{CHUNK, services};
use crate::{Error, Result};

/// Which index to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edition {
    /// The one that the dataset is open on.
    Current,
    /// While a rescan builds an index, the one that it replaces. At other times this is empty.
    Earlier,
}

impl Edition {
    /// The number of bytes in it.
    pub fn size(self) -> u64 {
        match self {
            Self::Current => services::index_size(),
            Self::Earlier => services::earlier_size(),
        }
    }

    /// Exactly `length` bytes from `offset`.
    pub fn read(self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Current => services::read_index(offset, length.try_into()?),
            Self::Earlier => services::read_earlier(offset, length.try_into()?),
        };
        bytes.map_err(Error::new)
    }

    /// The little-endian number at `offset`.
    pub fn read_u64(self, offset: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(self.read(offset, 8)?[..].try_into()?))
    }

    /// `count` little-endian floats from `offset`.
    pub fn read_f32s(self, offset: u64, count: usize) -> Result<Vec<f32>> {
        let bytes = self.read(offset, count.saturating_mul(4))?;
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }

    /// The value given to [`Writer::finish_with`].
    pub fn summary<T: DeserializeOwned>(self) -> Result<T> {
        let end = self.size().saturating_sub(8);
        let start = self.read_u64(end)?;
        Ok(serde_json::from_slice(&self.read(start, end.saturating_sub(start).try_into()?)?)?)
    }
}

/// The number of bytes written so far.
pub fn size() -> u64 {
    Edition::Current.size()
}

/// Exactly `length` bytes from `offset`.
pub fn read(offset: u64, length: usize) -> Result<Vec<u8>> {
    Edition::Current.read(offset, length)
}

/// The little-endian number at `offset`.
pub fn read_u64(offset: u64) -> Result<u64> {
    Edition::Current.read_u64(offset)
}

/// `count` little-endian floats from `offset`.
pub fn read_f32s(offset: u64, count: usize) -> Result<Vec<f32>> {
    Edition::Current.read_f32s(offset, count)
}

/// The value given to [`Writer::finish_with`].
pub fn summary<T: DeserializeOwned>() -> Result<T> {
    Edition::Current.summary()
}

/// Appends to the index through a buffer, and reports progress each time that fills.
#[derive(Debug, Default)]
#[must_use = "the last bytes are written by `finish`"]
pub struct Writer {
    buffer: Vec<u8>,
}

impl Writer {
    /// The offset that the next byte will have.
    pub fn position(&self) -> u64 {
        size() + self.buffer.len() as u64
    }

    /// Adds bytes at the end.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(CHUNK) {
            self.buffer.extend_from_slice(part);
            if self.buffer.len() >= CHUNK {
                self.send()?;
            }
        }
        Ok(())
    }

    /// Adds 8 bytes, for [`read_u64`].
    pub fn append_u64(&mut self, number: u64) -> Result<()> {
        self.append(&number.to_le_bytes())
    }

    /// Adds 4 bytes for each value, for [`read_f32s`].
    pub fn append_f32s(&mut self, values: &[f32]) -> Result<()> {
        values.iter().try_for_each(|value| self.append(&value.to_le_bytes()))
    }

    /// Adds bytes that differ between copies of the same data, such as files' stamps. A resumed
    /// run compares all other bytes with those that it began with.
    pub fn append_stamps(&mut self, bytes: &[u8]) -> Result<()> {
        self.send()?;
        services::append_stamps(bytes).map_err(Error::new)
    }

    /// Fails if that many more bytes would pass `limits.index_size`.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        services::reserve_index(bytes.saturating_add(self.buffer.len() as u64)).map_err(Error::new)
    }

    /// Writes what is still buffered.
    pub fn finish(mut self) -> Result<()> {
        self.send()
    }

    /// Ends the index with a small value, which [`summary`] reads back: what `open` needs to know.
    pub fn finish_with(mut self, summary: &impl Serialize) -> Result<()> {
        let start = self.position();
        self.append(&serde_json::to_vec(summary)?)?;
        self.append(&start.to_le_bytes())?;
        self.finish()
    }

    fn send(&mut self) -> Result<()> {
        services::append_index(&self.buffer).map_err(Error::new)?;
        self.buffer.clear();
        services::progress();
        Ok(())
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(|error| io::Error::other(error.message))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send().map_err(|error| io::Error::other(error.message))
    }
}
