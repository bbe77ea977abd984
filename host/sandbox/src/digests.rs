//! Digests of the blocks of files that plugins have read, by which a run knows its data.

use std::collections::{BTreeMap, HashMap};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, PoisonError, RwLock, RwLockWriteGuard};

use serde::{Deserialize, Serialize};
use trainer_base::lock;
use trainer_core::Key;

use crate::FileName;

/// Run folders hold digests of blocks of this size.
pub const BLOCK: u64 = 256 << 10;

/// A file with the same version has the same bytes. One with another stamp may, too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub size: u64,
    pub stamp: u64,
}

impl Version {
    pub fn of(found: &Metadata) -> Self {
        // `cp -p` and rsync restore the mtime, but no program can set the ctime.
        let times = [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()];
        let stamp = times.into_iter().fold(Key(found.ino()), |key, time| key.at(time as u64));
        Self { size: found.len(), stamp: stamp.0 }
    }
}

/// Some blocks of one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileDigests {
    pub file: FileName,
    pub version: Version,
    /// Bytes past its size are no part of it.
    pub may_grow: bool,
    /// Each block's number and XXH3.
    pub blocks: Vec<(u64, u64)>,
}

/// A file has been read with two contents.
#[derive(Debug)]
pub struct Conflict(pub FileName);

/// One config table's files, by their ids.
#[derive(Default, Serialize, Deserialize)]
struct Table {
    versions: HashMap<u64, Version>,
    blocks: BTreeMap<(u64, u64), u64>,
}

impl Table {
    fn contradicts(&self, id: u64, seen: &FileDigests) -> bool {
        if self.versions.get(&id).is_some_and(|known| known.size != seen.version.size) {
            return !seen.may_grow;
        }
        let differs =
            |&(nth, digest): &_| self.blocks.get(&(id, nth)).is_some_and(|&it| it != digest);
        seen.blocks.iter().any(differs)
    }
}

/// What one process knows.
#[derive(Default, Serialize, Deserialize)]
pub struct Digests {
    tables: RwLock<HashMap<String, Table>>,
    /// What its own plugins have added, until that is taken.
    #[serde(skip)]
    unsent: Mutex<Vec<FileDigests>>,
}

impl Digests {
    /// Returns the digests that were new, if any.
    pub fn merge(&self, mut seen: FileDigests) -> Result<Option<FileDigests>, Conflict> {
        let (id, mut tables) = (seen.file.id(), self.write());
        let table = tables.entry(seen.file.table.clone()).or_default();
        if table.contradicts(id, &seen) {
            return Err(Conflict(seen.file));
        }
        let is_new = !table.versions.contains_key(&id);
        if table.versions.entry(id).or_insert(seen.version).size != seen.version.size {
            return Ok(None);
        }
        seen.blocks.retain(|&(nth, digest)| table.blocks.insert((id, nth), digest).is_none());
        Ok((is_new || !seen.blocks.is_empty()).then_some(seen))
    }

    pub fn contradict(&self, seen: &FileDigests) -> bool {
        self.read(&seen.file, |table, id| table.contradicts(id, seen)).unwrap_or(false)
    }

    /// As [`merge`](Self::merge), for what this process has read.
    pub fn add(&self, seen: FileDigests) -> Result<(), Conflict> {
        self.merge(seen).map(|new| lock(&self.unsent).extend(new))
    }

    pub fn take_unsent(&self) -> Vec<FileDigests> {
        std::mem::take(&mut lock(&self.unsent))
    }

    pub fn forget(&self, table: &str) {
        self.write().remove(table);
    }

    pub(crate) fn version(&self, file: &FileName) -> Option<Version> {
        self.read(file, |table, id| table.versions.get(&id).copied())?
    }

    /// The digests that are known of these blocks.
    pub(crate) fn blocks(&self, file: &FileName, among: std::ops::Range<u64>) -> Vec<(u64, u64)> {
        let known = self.read(file, |table, id| {
            let known = table.blocks.range((id, among.start)..(id, among.end));
            known.map(|(&(_, nth), &digest)| (nth, digest)).collect()
        });
        known.unwrap_or_default()
    }

    /// Says that the file has been written to, and still has the blocks that are known.
    pub(crate) fn restamp(&self, file: &FileName, version: Version) {
        self.write().get_mut(&file.table).map(|table| table.versions.insert(file.id(), version));
    }

    fn read<T>(&self, file: &FileName, look: impl FnOnce(&Table, u64) -> T) -> Option<T> {
        let tables = self.tables.read().unwrap_or_else(PoisonError::into_inner);
        tables.get(&file.table).map(|table| look(table, file.id()))
    }

    fn write(&self) -> RwLockWriteGuard<'_, HashMap<String, Table>> {
        self.tables.write().unwrap_or_else(PoisonError::into_inner)
    }
}
