//! Files that are read in place, and not copied into the index.

use serde::de::DeserializeOwned;
use trainer_sdk::host::files::Metadata;
use trainer_sdk::host::index::{Edition, Writer};
use trainer_sdk::prelude::*;
use unicode_normalization::UnicodeNormalization;

use crate::folders::within;
use crate::records::{RecordWriter, Records};

/// A file as it was when the index was built.
#[derive(Clone)]
pub struct Known {
    pub path: String,
    pub size: u64,
    stamp: u64,
}

impl Known {
    pub fn new(path: String, Metadata { size, stamp, .. }: Metadata) -> Self {
        Self { path, size, stamp }
    }

    pub fn find(path: &str) -> Result<Self> {
        let found = files::stat(path)?;
        ensure!(!found.is_folder, "{path} is a folder, not a file");
        Ok(Self::new(path.to_owned(), found))
    }

    /// Finds a file by a name from a list, which may come from another system: Windows has its
    /// own separator, and macOS stores accents apart from their letters.
    pub fn find_listed(folder: &str, name: &str) -> Result<Self> {
        Self::find(&within(folder, name)).or_else(|error| {
            let name = name.replace('\\', "/");
            let spellings = [name.clone(), name.nfc().collect(), name.nfd().collect()];
            spellings.iter().find_map(|name| Self::find(&within(folder, name)).ok()).ok_or(error)
        })
    }

    /// The whole file, as it is now. The host holds it to what the run has read of it.
    pub fn read(&self) -> Result<Vec<u8>> {
        files::read(&self.path)
    }

    /// The file is looked at afterwards, so that no change can come between.
    pub fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let bytes = files::read_at(&self.path, offset, length)?;
        let has_its_size = files::stat(&self.path)?.size == self.size;
        ensure!(has_its_size, "{} has changed since it was indexed", self.path);
        Ok(bytes)
    }

    fn is_like(&self, now: Metadata) -> bool {
        (now.size, now.stamp) == (self.size, self.stamp)
    }
}

/// Files by number, each with a record of the dataset's. Keep it in the index's summary.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Shelf {
    records: Records,
    stamps: u64,
}

#[derive(Default)]
pub struct ShelfWriter {
    records: RecordWriter,
    stamps: Vec<u8>,
}

impl ShelfWriter {
    /// Gives the file's number.
    pub fn push(
        &mut self,
        writer: &mut Writer,
        file: &Known,
        about: &impl Serialize,
    ) -> Result<u64> {
        self.stamps.extend(file.stamp.to_le_bytes());
        self.records.push(writer, &(&file.path, file.size, about))?;
        Ok(self.records.length() - 1)
    }

    pub fn length(&self) -> u64 {
        self.records.length()
    }

    pub fn finish(self, writer: &mut Writer) -> Result<Shelf> {
        let (records, stamps) = (self.records.finish(writer)?, writer.position());
        writer.append_stamps(&self.stamps).map(|()| Shelf { records, stamps })
    }
}

impl Shelf {
    /// A shelf of these files, each with its record.
    pub fn of<'a>(
        files: impl IntoIterator<Item = (&'a Known, impl Serialize)>,
        writer: &mut Writer,
    ) -> Result<Self> {
        let mut shelf = ShelfWriter::default();
        for (file, about) in files {
            shelf.push(writer, file, &about)?;
        }
        shelf.finish(writer)
    }

    pub fn length(self) -> u64 {
        self.records.length
    }

    pub fn get<T: DeserializeOwned>(self, nth: u64) -> Result<(Known, T)> {
        self.get_from(Edition::Current, nth)
    }

    fn get_from<T: DeserializeOwned>(self, index: Edition, nth: u64) -> Result<(Known, T)> {
        let (path, size, about) = self.records.get_from(index, nth)?;
        Ok((Known { path, size, stamp: index.read_u64(self.stamps + 8 * nth)? }, about))
    }

    /// During a rescan, shows `visit` the files of this, the earlier shelf, as they are now, and
    /// warns of those that have changed or vanished.
    pub fn revisit<T: DeserializeOwned>(
        self,
        mut visit: impl FnMut(Known, T) -> Result<()>,
    ) -> Result<()> {
        let (mut changed, mut vanished) = (Tally::default(), Tally::default());
        for nth in 0..self.length() {
            let (mut file, about) = self.get_from(Edition::Earlier, nth)?;
            match files::stat(&file.path) {
                Ok(now) if file.is_like(now) => {}
                Ok(now) => {
                    changed.add(&file.path);
                    file = Known::new(file.path, now);
                }
                Err(_) => vanished.add(&file.path),
            }
            visit(file, about)?;
            host::progress();
        }
        changed.warn("changed, and are taken as they are now");
        vanished.warn("vanished");
        Ok(())
    }
}

/// Counts files, for a single warning about all of them.
#[derive(Default)]
pub struct Tally {
    count: u64,
    first: String,
}

impl Tally {
    pub fn add(&mut self, path: &str) {
        self.count += 1;
        if self.count == 1 {
            path.clone_into(&mut self.first);
        }
    }

    /// `what` follows "files that".
    pub fn warn(&self, what: &str) {
        if self.count > 0 {
            host::warn(format!(
                "files that {what}: {}, the first being {}",
                self.count, self.first
            ));
        }
    }
}

/// Bytes that stay in a file of a [`Shelf`], or else were unpacked into the index.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub file: Option<u64>,
    pub offset: u64,
}

impl Place {
    /// Where the next bytes of the index will go.
    pub fn next_in(writer: &Writer) -> Self {
        Self { file: None, offset: writer.position() }
    }

    /// A place in a file, and a shelf of that file alone.
    pub fn in_lone_file(path: &str, offset: u64, writer: &mut Writer) -> Result<(Self, Shelf)> {
        let mut shelf = ShelfWriter::default();
        let file = Some(shelf.push(writer, &Known::find(path)?, &())?);
        Ok((Self { file, offset }, shelf.finish(writer)?))
    }

    /// `length` bytes, from `skipped` past the place.
    pub fn read(self, shelf: Shelf, skipped: u64, length: usize) -> Result<Vec<u8>> {
        match self.file {
            Some(nth) => shelf.get::<()>(nth)?.0.read_at(self.offset + skipped, length),
            None => index::read(self.offset + skipped, length),
        }
    }
}
