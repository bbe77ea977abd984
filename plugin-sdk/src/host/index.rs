//! A dataset's index: bytes written once in `build_index`, then shared by every instance.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{CHUNK, services};
use crate::{Error, Result};

/// The number of bytes written so far.
pub fn size() -> u64 {
    services::index_size()
}

/// Exactly `length` bytes from `offset`.
pub fn read(offset: u64, length: usize) -> Result<Vec<u8>> {
    let bytes = services::read_index(offset, length.try_into()?).map_err(Error::new)?;
    crate::ensure!(bytes.len() == length, "the index ends before {length} bytes at {offset}");
    Ok(bytes)
}

/// The little-endian number at `offset`.
pub fn read_u64(offset: u64) -> Result<u64> {
    Ok(u64::from_le_bytes(read(offset, 8)?[..].try_into()?))
}

/// The value given to [`Writer::finish_with`].
pub fn summary<T: DeserializeOwned>() -> Result<T> {
    let end = size().saturating_sub(8);
    let start = read_u64(end)?;
    Ok(serde_json::from_slice(&read(start, end.saturating_sub(start).try_into()?)?)?)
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
