//! A dataset's index: written once, then read by every instance.

use std::collections::HashMap;
use std::io::{
    Write, {self},
};
use std::sync::Arc;

use trainer_base::limits::Size;
use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use xxhash_rust::xxh3::Xxh3Default;

use crate::FileName;

pub type IndexBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// One read-only copy for all the processes of a machine.
#[derive(Clone)]
pub struct Index {
    file: Arc<SharedFile>,
    pub bytes: IndexBytes,
    /// A hash of all but its stamps, in the process that built it.
    pub fingerprint: Option<u128>,
    /// There too: the sizes of the files that it was built from, by their ids.
    sizes: Arc<HashMap<u64, u64>>,
}

impl Index {
    pub fn handle(&self) -> Handle {
        self.file.handle()
    }

    /// The size that a file had, if the plugin saw it.
    pub fn size_of(&self, file: &FileName) -> Option<u64> {
        self.sizes.get(&file.id()).copied()
    }

    pub fn open(handle: Handle) -> Result<Self, Fault> {
        Self::freeze(SharedFile::open(handle).map_err(no_room)?)
    }

    /// An index that a checkpoint has kept.
    pub fn of_bytes(bytes: &[u8]) -> Result<Self, Fault> {
        let file = SharedFile::new("index").map_err(no_room)?;
        file.file().write_all(bytes).map_err(no_room)?;
        Self::freeze(file)
    }

    fn freeze(file: SharedFile) -> Result<Self, Fault> {
        let bytes = Arc::new(file.freeze().map_err(no_room)?);
        Ok(Self { bytes, file: file.into(), fingerprint: None, sizes: Arc::default() })
    }
}

fn no_room(error: io::Error) -> Fault {
    Fault::new(FaultKind::Io, format_args!("cannot hold a dataset's index in memory: {error}"))
}

/// An index that is being written.
pub(crate) struct Draft {
    file: SharedFile,
    pub size: u64,
    most: Size,
    fingerprint: Xxh3Default,
    /// The one that it replaces.
    pub earlier: Option<IndexBytes>,
}

impl Draft {
    pub fn new(earlier: Option<IndexBytes>, most: Size) -> Result<Self, Fault> {
        let file = SharedFile::new("index").map_err(no_room)?;
        Ok(Self { file, size: 0, most, fingerprint: Xxh3Default::new(), earlier })
    }

    pub fn reserve(&self, bytes: u64) -> Result<(), String> {
        let (needed, most) = (self.size.saturating_add(bytes), self.most);
        let fits = needed <= most.0;
        fits.then_some(()).ok_or_else(|| {
            format!("the index needs {needed} bytes, and is larger than {most} (limits.index_size)")
        })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.fingerprint.update(bytes);
        self.append_stamps(bytes)
    }

    pub fn append_stamps(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.reserve(bytes.len() as u64)?;
        self.size += bytes.len() as u64;
        self.file.file().write_all(bytes).map_err(|error| format!("cannot hold the index: {error}"))
    }

    pub fn finish(self, sizes: HashMap<u64, u64>) -> Result<Index, Fault> {
        let fingerprint = Some(self.fingerprint.digest128());
        Ok(Index { fingerprint, sizes: sizes.into(), ..Index::freeze(self.file)? })
    }
}

pub(crate) fn part(index: &IndexBytes, offset: u64, length: usize) -> Result<Vec<u8>, String> {
    let bytes = (**index).as_ref();
    let part = bytes.get(offset as usize..).and_then(|rest| rest.get(..length));
    part.map(<[u8]>::to_vec).ok_or_else(|| {
        format!("{length} bytes at {offset} are outside an index of {}", bytes.len())
    })
}
