//! One granted file, read under `limits.io`, and checked against the digests of what the run has
//! read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use trainer_base::limits::Time;
use trainer_base::watch::{Reader, blocking_for, note_progress};
use xxhash_rust::xxh3::xxh3_64;

use crate::FileName;
use crate::digests::{BLOCK, Digests, FileDigests, Version};

/// A large read goes in pieces, so that `limits.io` measures a stall and not a slow disk.
const READ_PIECE: usize = 1 << 20;

/// Puts calls on one path under the watchdog.
pub(crate) struct Watch {
    reader: Option<Arc<Reader>>,
    activity: Arc<str>,
    limit: Time,
}

impl Watch {
    pub fn new(reader: Option<Arc<Reader>>, path: &Path, limit: Time) -> Self {
        Self { reader, activity: format!("reading {}", path.display()).into(), limit }
    }

    pub fn call<T>(&self, call: impl FnOnce() -> T) -> T {
        blocking_for(self.reader.clone(), self.activity.clone(), self.limit, call)
    }
}

pub struct OpenFile {
    file: File,
    watch: Watch,
    /// When it was opened.
    pub version: Version,
    /// The block that was hashed last, as small reads come in runs.
    latest: Option<(Range<u64>, u64)>,
    /// The bytes that may still be read for digests alone.
    spare: u64,
}

/// What a read shows of its file.
pub(crate) enum Finding {
    Known,
    New(FileDigests),
    Changed,
}

impl OpenFile {
    /// For the host's own reads.
    pub fn open(path: &Path, limit: Time) -> io::Result<Self> {
        Self::resolving(Watch::new(None, path, limit), || Ok(path.into()))
    }

    pub(crate) fn resolving(
        watch: Watch,
        resolve: impl FnOnce() -> io::Result<PathBuf>,
    ) -> io::Result<Self> {
        let (file, found) = watch.call(|| {
            // Without this flag, opening a pipe waits for a writer.
            let flags = OFlags::NONBLOCK.bits() as i32;
            let file = File::options().read(true).custom_flags(flags).open(resolve()?)?;
            file.metadata().map(|found| (file, found))
        })?;
        match found.file_type() {
            kind if kind.is_file() => {
                Ok(Self { file, watch, version: Version::of(&found), latest: None, spare: 0 })
            }
            kind if kind.is_dir() => Err(io::Error::other("a folder, where a file is needed")),
            _ => Err(io::Error::other("a pipe or device, which cannot be read by position")),
        }
    }

    /// Fewer than `length` bytes only at the end of the file.
    pub fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(filled + READ_PIECE), 0);
            let at = offset.saturating_add(filled as u64);
            let count = self.watch.call(|| self.file.read_at(&mut bytes[filled..], at))?;
            bytes.truncate(filled + count);
            if count == 0 {
                break;
            }
        }
        Ok(bytes)
    }

    /// Whether it has been written to, replaced or removed since it was opened.
    pub(crate) fn is_stale(&self) -> bool {
        !self.watch.call(|| self.file.metadata()).is_ok_and(|it| Version::of(&it) == self.version)
    }

    /// The digest of a block, in a file that is taken to end at `size`. `patches` are bytes to put
    /// back first, each at its offset.
    pub fn digest(&self, nth: u64, size: u64, patches: &[(u64, Vec<u8>)]) -> io::Result<u64> {
        let range = block(nth, size);
        let mut bytes = self.read(range.start, (range.end - range.start) as usize)?;
        let end = range.start + bytes.len() as u64;
        for (offset, patch) in patches {
            for at in range.start.max(*offset)..end.min(offset.saturating_add(patch.len() as u64)) {
                bytes[(at - range.start) as usize] = patch[(at - offset) as usize];
            }
        }
        note_progress();
        Ok(xxh3_64(&bytes))
    }

    /// Checks a read, which gave `bytes` at `offset`, against what is known of the file. Blocks
    /// that it only touches are read whole. For an index that takes at most twice what the plugin
    /// has read of the file, so that a scan of headers does not become a pass over all the data.
    pub(crate) fn examine(
        &mut self,
        (digests, name, may_grow): (&Digests, &FileName, bool),
        (offset, bytes): (u64, &[u8]),
        is_for_index: bool,
    ) -> io::Result<Finding> {
        self.spare = if is_for_index { self.spare + 2 * bytes.len() as u64 } else { u64::MAX };
        let known = digests.version(name);
        let version @ Version { size, stamp } = known.unwrap_or(self.version);
        let has_grown = may_grow && self.version.size > size;
        if self.version.size != size && !has_grown {
            return Ok(Finding::Changed);
        }
        let end = size.min(offset.saturating_add(bytes.len() as u64));
        let touched = if offset < end { offset / BLOCK..end.div_ceil(BLOCK) } else { 0..0 };
        if self.version.stamp != stamp {
            // A file that is being appended to would otherwise be read whole at every turn.
            let doubted = if has_grown { touched.clone() } else { 0..u64::MAX };
            for (nth, digest) in digests.blocks(name, doubted) {
                if self.digest(nth, size, &[])? != digest {
                    return Ok(Finding::Changed);
                }
            }
            if !has_grown {
                digests.restamp(name, self.version);
            }
        }

        let (held, mut blocks) = (digests.blocks(name, touched.clone()), Vec::new());
        for nth in touched.filter(|nth| held.binary_search_by_key(nth, |it| it.0).is_err()) {
            let range = block(nth, size);
            let digest = match &self.latest {
                Some((latest, digest)) if *latest == range => *digest,
                _ if offset <= range.start && range.end <= end => {
                    xxh3_64(&bytes[(range.start - offset) as usize..(range.end - offset) as usize])
                }
                _ if self.spare < range.end - range.start => continue,
                _ => {
                    self.spare -= range.end - range.start;
                    self.digest(nth, size, &[])?
                }
            };
            blocks.push((nth, digest));
            self.latest = Some((range, digest));
        }
        let version = Version { stamp: self.version.stamp, ..version };
        Ok(match (known.is_some() || is_for_index) && blocks.is_empty() {
            true => Finding::Known,
            false => Finding::New(FileDigests { file: name.clone(), version, may_grow, blocks }),
        })
    }
}

fn block(nth: u64, size: u64) -> Range<u64> {
    let start = size.min(nth.saturating_mul(BLOCK));
    start..size.min(start.saturating_add(BLOCK))
}
