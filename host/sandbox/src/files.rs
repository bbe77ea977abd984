//! One instance's read-only access to the paths that its config table names.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::io::{
    ErrorKind, {self},
};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use trainer_base::limits::{FOLDER_ENTRIES, OPEN_FILES, PATH_BYTES, Time};
use trainer_base::watch::Reader;
use trainer_core::Key;

use crate::open_file::{Finding, OpenFile, Watch};
use crate::{Digests, FileDigests, FileName, Grants};

/// The most reads that are recorded for one call's samples.
const SAMPLE_READS: usize = 1 << 20;

/// Files by name, each with its size.
pub type FileSizes = BTreeMap<FileName, u64>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileKind {
    File,
    Folder,
    Other,
}

pub(crate) struct Found {
    pub kind: FileKind,
    pub size: u64,
    pub stamp: u64,
}

/// What a dataset has read of one file for one sample.
pub struct SampleRead {
    /// The sample's place in the call's list, and once the call is over its index.
    pub sample: Option<u64>,
    pub file: Arc<FileName>,
    pub extent: Extent,
    /// They count once the sample is used.
    pub digests: Vec<FileDigests>,
}

#[derive(Clone, PartialEq)]
pub enum Extent {
    Missing,
    Whole,
    Part(Range<u64>),
}

/// What the reads of a call are for.
pub(crate) enum Purpose {
    Samples {
        in_hand: Option<usize>,
    },
    /// `shown` are shown with these sizes, there or not. `sizes` are of all that it sees, by id.
    Index {
        shown: FileSizes,
        sizes: HashMap<u64, u64>,
    },
    Other,
}

impl Purpose {
    pub fn index(shown: FileSizes) -> Self {
        Self::Index { shown, sizes: HashMap::new() }
    }
}

struct Recent {
    path: String,
    name: Arc<FileName>,
    file: OpenFile,
}

pub(crate) struct Files {
    grants: Grants,
    digests: Option<Arc<Digests>>,
    reader: Arc<Reader>,
    limit: Time,
    recent: VecDeque<Recent>,
    pub purpose: Purpose,
    pub sample_reads: Vec<SampleRead>,
    /// In this call: the first file that has other bytes than the run has used, as the plugin spells it.
    pub changed: Option<(String, Arc<FileName>)>,
    /// In this call: a file was missing that the plugin wanted a later part of.
    pub misses_part: bool,
}

impl Files {
    pub fn new(grants: Grants, digests: Option<Arc<Digests>>, limit: Time, reader: Reader) -> Self {
        Self {
            grants,
            digests,
            reader: reader.into(),
            limit,
            recent: VecDeque::new(),
            purpose: Purpose::Other,
            sample_reads: Vec::new(),
            changed: None,
            misses_part: false,
        }
    }

    fn watch(&self, path: &str) -> Watch {
        let path = self.grants.base.join(&path[..path.floor_char_boundary(PATH_BYTES)]);
        Watch::new(Some(self.reader.clone()), &path, self.limit)
    }

    pub fn stat(&mut self, path: &str) -> io::Result<Found> {
        let found = self.watch(path).call(|| fs::metadata(self.grants.resolve(path)?));
        let found = self.noting_absence(path, found).map(|found| {
            let kind = match found.file_type() {
                kind if kind.is_file() => FileKind::File,
                kind if kind.is_dir() => FileKind::Folder,
                _ => FileKind::Other,
            };
            let stamp = Key(found.mtime() as u64).at(found.mtime_nsec() as u64).0;
            Found { kind, size: found.len(), stamp }
        });
        let Purpose::Index { shown, sizes } = &mut self.purpose else { return found };
        let name = self.grants.name_of(path);
        let found = match shown.get(&name) {
            Some(&size) => Found { kind: FileKind::File, size, stamp: 0 },
            None => found?,
        };
        sizes.insert(name.id(), found.size);
        Ok(found)
    }

    pub fn entries(&mut self, path: &str) -> io::Result<Vec<String>> {
        if let Some(matches) = self.grants.matches(path) {
            return Ok(matches.to_vec());
        }
        let watch = self.watch(path);
        let mut entries = watch.call(|| fs::read_dir(self.grants.resolve(path)?))?;
        let mut names = Vec::new();
        while let Some(entry) = watch.call(|| entries.next()) {
            if names.len() == FOLDER_ENTRIES {
                return Err(io::Error::other(format!("more than {FOLDER_ENTRIES} entries")));
            }
            let name = entry?.file_name().into_string();
            names.push(name.map_err(|name| io::Error::other(format!("{name:?} is not UTF-8")))?);
        }
        if let Purpose::Index { shown, sizes } = &mut self.purpose {
            let folder = self.grants.name_of(path);
            names.extend(shown.keys().filter_map(|it| it.within(&folder)).map(str::to_owned));
            names.iter().for_each(|name| _ = sizes.entry(folder.join(name).id()).or_default());
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    pub fn read(&mut self, path: &str, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        if let Some(at) = self.recent.iter().position(|recent| recent.path == path) {
            let file = &self.recent[at].file;
            let bytes = file.read(offset, length);
            // Checked afterwards, so that no change can come between.
            if !file.is_stale() {
                return self.examine(at, offset, bytes?);
            }
            self.recent.remove(at);
        }
        let opened = OpenFile::resolving(self.watch(path), || self.grants.resolve(path));
        self.misses_part |= offset > 0 && is_absence(&opened);
        let (file, name) = (self.noting_absence(path, opened)?, self.grants.name_of(path).into());
        let bytes = file.read(offset, length)?;
        self.recent.truncate(OPEN_FILES - 1);
        self.recent.push_front(Recent { path: path.to_owned(), name, file });
        self.examine(0, offset, bytes)
    }

    /// The plugin gets its bytes in any case. If they have changed, its call fails afterwards.
    fn examine(&mut self, at: usize, offset: u64, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        let (Recent { path, name, file }, may_grow) =
            (&mut self.recent[at], self.grants.is_rescanned);
        let Some(digests) = &self.digests else { return Ok(bytes) };
        let is_for_index = matches!(self.purpose, Purpose::Index { .. });
        // Checkpoints hold what a rescan has made of its files.
        if is_for_index && may_grow {
            return Ok(bytes);
        }
        let finding = match self.changed {
            Some(_) => Finding::Changed,
            None => file.examine((digests, name, may_grow), (offset, &bytes), is_for_index)?,
        };
        let (mut has_changed, mut new) = (matches!(finding, Finding::Changed), None);
        if let Finding::New(seen) = finding {
            match self.purpose {
                Purpose::Samples { .. } if self.sample_reads.len() < SAMPLE_READS => {
                    new = Some(seen)
                }
                _ => has_changed = digests.add(seen).is_err(),
            }
        }
        let (name, mut size) = (name.clone(), file.version.size);
        if has_changed {
            self.changed.get_or_insert_with(|| (path.clone(), name.clone()));
            // The plugin may have asked for all that the file once had.
            size = digests.version(&name).map_or(size, |known| known.size.min(size));
        }
        self.note_read(name, Some((offset..offset.saturating_add(bytes.len() as u64), size)), new);
        Ok(bytes)
    }

    fn noting_absence<T>(&mut self, path: &str, result: io::Result<T>) -> io::Result<T> {
        if is_absence(&result) {
            self.note_read(self.grants.name_of(path).into(), None, None);
        }
        result
    }

    /// `read` is the range, and the file's size. A read that continues the last is merged with it.
    fn note_read(
        &mut self,
        file: Arc<FileName>,
        read: Option<(Range<u64>, u64)>,
        new: Option<FileDigests>,
    ) {
        let Purpose::Samples { in_hand } = self.purpose else { return };
        let sample = in_hand.map(|place| place as u64);
        let mut noted = SampleRead { sample, file, extent: Extent::Missing, digests: Vec::new() };
        if let Some((mut range, size)) = read {
            let joins = |last: &mut SampleRead| {
                let meets = matches!(&last.extent, Extent::Part(it) if it.end == range.start);
                meets && last.sample == sample && last.file == noted.file
            };
            if let Some(SampleRead { extent: Extent::Part(last), digests, .. }) =
                self.sample_reads.pop_if(joins)
            {
                (range.start, noted.digests) = (last.start, digests);
            }
            let is_whole = range.start == 0 && range.end >= size;
            noted.extent = if is_whole { Extent::Whole } else { Extent::Part(range) };
        }
        noted.digests.extend(new);
        if self.sample_reads.len() < SAMPLE_READS {
            self.sample_reads.push(noted);
        }
    }

    /// Whether a sample has read all of the file, so that the file belongs to it alone.
    pub fn is_one_sample(&self, file: &FileName) -> bool {
        self.sample_reads.iter().any(|read| *read.file == *file && read.extent == Extent::Whole)
    }
}

fn is_absence<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}
