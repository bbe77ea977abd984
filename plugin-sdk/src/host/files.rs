//! Read-only access to the paths in the plugin's table: `path`, and those under `read`.

use std::io::{self, BufRead, Read, Seek, SeekFrom};

use super::{CHUNK, services};
use crate::{Error, Result, ensure};

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// Whether it is a folder.
    pub is_folder: bool,
    /// A file's size in bytes.
    pub size: u64,
    /// Changes when the file is written to. In an index, use [`append_stamps`](super::index::Writer::append_stamps).
    pub stamp: u64,
}

/// What is at `path`.
pub fn stat(path: &str) -> Result<Metadata> {
    services::stat(path).map_err(Error::new)
}

/// The names in a folder, sorted by their bytes. For the table's `path`, if that is a pattern with
/// several matches, their whole paths.
pub fn entries(path: &str) -> Result<Vec<String>> {
    services::entries(path).map_err(Error::new)
}

/// The path of `name` inside `folder`.
pub fn join(folder: &str, name: &str) -> String {
    let separator = if folder.is_empty() || folder.ends_with('/') { "" } else { "/" };
    format!("{folder}{separator}{name}")
}

/// A whole file.
pub fn read(path: &str) -> Result<Vec<u8>> {
    let size = File::open(path)?.size;
    ensure!(size <= i32::MAX as u64, "{path} has {size} bytes, too many to read at once");
    read_at(path, 0, size as usize)
}

/// Exactly `length` bytes from `offset`, with no buffer between.
pub fn read_at(path: &str, offset: u64, length: usize) -> Result<Vec<u8>> {
    let bytes = services::read_file(path, offset, length.try_into()?).map_err(Error::new)?;
    ensure!(bytes.len() == length, "{path} ends before the {length} bytes at offset {offset}");
    Ok(bytes)
}

const FIRST_READ: usize = 4096;

/// A file for reading in order, through a buffer, which reports progress as it goes. For scattered
/// reads use [`read_at`].
#[derive(Debug)]
pub struct File {
    path: String,
    size: u64,
    /// The offset in the file of the buffer's first byte.
    start: u64,
    buffer: Vec<u8>,
    consumed: usize,
    /// Bytes read since progress was last reported.
    unreported: usize,
}

impl File {
    /// Opens the file at `path`.
    pub fn open(path: &str) -> Result<Self> {
        let Metadata { is_folder, size, .. } = stat(path)?;
        ensure!(!is_folder, "{path} is a folder, not a file");
        Ok(Self {
            path: path.to_owned(),
            size,
            start: 0,
            buffer: Vec::new(),
            consumed: 0,
            unreported: 0,
        })
    }

    /// The size in bytes, when it was opened.
    pub fn size(&self) -> u64 {
        self.size
    }

    fn position(&self) -> u64 {
        self.start + self.consumed as u64
    }
}

impl BufRead for File {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() {
            let start = self.position();
            // Reads grow while they follow one another, so a reader that seeks wastes little.
            let length = (4 * self.buffer.len()).clamp(FIRST_READ, CHUNK);
            let read = services::read_file(&self.path, start, length as u32);
            (self.buffer, self.start, self.consumed) = (read.map_err(io::Error::other)?, start, 0);
            self.unreported += self.buffer.len();
            if self.unreported >= CHUNK {
                self.unreported = 0;
                services::progress();
            }
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed = self.buffer.len().min(self.consumed.saturating_add(count));
    }
}

impl Read for File {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let target = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(distance) => self.position().checked_add_signed(distance),
            SeekFrom::End(distance) => self.size.checked_add_signed(distance),
        };
        let target = target.ok_or(io::ErrorKind::InvalidInput)?;
        match target.checked_sub(self.start) {
            Some(inside) if inside <= self.buffer.len() as u64 => self.consumed = inside as usize,
            _ => (self.buffer, self.start, self.consumed) = (Vec::new(), target, 0),
        }
        Ok(target)
    }
}
