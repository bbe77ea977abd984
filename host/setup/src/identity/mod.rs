//! What a run has read, as its folder records it, and whether the files are unchanged.
//!
//! Plugins' reads are hashed a block at a time, in the sandbox. A resume, a finished run, `eval`,
//! `predict` and `replay` all come here to compare; ranks and machines compare as they read.

mod record;
mod repairs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use trainer_base::limits::{DIFFERENCES_SHOWN, Time};
use trainer_base::text::printable;
use trainer_base::watch::blocking;
use trainer_checkpoint::{DataFingerprints, RunView, StoreError};
use trainer_config::is_of_evaluation;
use trainer_control::TRAINING_SET;
use trainer_executor::DATA_KEYS;
use trainer_sandbox::{Digests, FileDigests, FileName, Grants, OpenFile, Version};

pub use self::record::{Entry, FailedSample, KeptIndex};
use self::record::{Part, Share};

/// Where each table's files are on this machine, by the table's key.
#[derive(Clone, Default)]
pub struct Places(pub BTreeMap<String, Grants>);

impl Places {
    /// As a message names it.
    pub fn describe(&self, file: &FileName) -> String {
        let path = self.0.get(&file.table).and_then(|grants| grants.locate(file));
        let path = path.map_or("a file".into(), |path| path.display().to_string());
        format!("{path}, which {} reads", file.table)
    }
}

#[derive(Default)]
pub struct Identity {
    /// False if there is no earlier run, or if an earlier release began it.
    pub is_recorded: bool,
    /// Each with the stamps that its blocks were read under.
    files: BTreeMap<FileName, Vec<FileDigests>>,
    failed: Vec<FailedSample>,
    kept: Vec<KeptIndex>,
    /// With `rescan`: the training set as the run last saw it, whatever has come since.
    rescanned: Option<Vec<u8>>,
    /// Changes that may yet turn out to be fixes to samples in an index, by table.
    unconfirmed: BTreeMap<String, Vec<String>>,
    /// The failed samples that are no longer in the data, by dataset and index.
    pub removed: Vec<(usize, u64)>,
}

impl Identity {
    /// Of the folder's run, up to that step.
    pub fn read(folder: &RunView, last_step: u64) -> Result<Self, StoreError> {
        let bytes = folder.digests()?;
        let (entries, is_damaged) = record::decode(bytes.as_deref().unwrap_or_default());
        if is_damaged {
            let folder = printable(&folder.path().to_string_lossy());
            tracing::warn!("{folder}/digests.bin is damaged, so some files cannot be checked");
        }
        let mut identity = Self { is_recorded: bytes.is_some() && !is_damaged, ..Self::default() };
        // A file that has been read since its sample failed has been fixed, and counts again.
        let mut unrepaired = BTreeSet::new();
        for entry in entries {
            match entry {
                Entry::Read { step, .. } | Entry::Rescan { step } if step > last_step => {}
                Entry::Read { files, .. } => {
                    for seen in files {
                        unrepaired.remove(&seen.file);
                        identity.files.entry(seen.file.clone()).or_default().push(seen);
                    }
                }
                Entry::Rescan { .. } => identity.forget(|table| table == DATA_KEYS[TRAINING_SET]),
                Entry::Failed(sample) => {
                    let whole = sample.parts.iter().filter(|part| part.share == Share::Whole);
                    unrepaired.extend(whole.map(|part| part.file.clone()));
                    identity.failed.push(sample);
                }
                Entry::Index(index) => identity.kept.push(index),
            }
        }
        let parts = identity.failed.iter_mut().flat_map(|sample| &mut sample.parts);
        let repaired = |it: &&mut Part| it.share == Share::Whole && !unrepaired.contains(&it.file);
        parts.filter(repaired).for_each(|part| part.share = Share::Missing);
        Ok(identity)
    }

    /// The reads that affected the folder's newest checkpoint.
    pub fn of_newest_checkpoint(folder: &RunView) -> Result<Self, StoreError> {
        let Some(reach) = folder.checkpoints().newest_reach()?.filter(|it| it.step > 0) else {
            return Ok(Self::default());
        };
        let mut identity = Self::read(folder, reach.step)?;
        identity.forget(|table| !reach.has_evaluated && is_of_evaluation(table));
        Ok(identity)
    }

    /// Makes [`index`](Self::index) return the training index of the newest checkpoint.
    pub fn hold_index(&mut self, folder: &RunView) -> Result<(), StoreError> {
        folder.checkpoints().newest_index().map(|index| self.rescanned = index)
    }

    /// Leaves out the tables whose keys are picked.
    pub fn forget(&mut self, is_picked: impl Fn(&str) -> bool) {
        self.files.retain(|file, _| !is_picked(&file.table));
        self.failed.retain(|sample| !is_picked(DATA_KEYS[sample.set.min(1)]));
        self.kept.retain(|index| !is_picked(DATA_KEYS[index.set.min(1)]));
    }

    /// A line for each of the first few files that changed since the run read them. Tables that
    /// `places` lacks are ignored. Only files with a new stamp are read, and only the blocks that
    /// were used.
    pub fn verify(&mut self, places: &Places, io: Time) -> Vec<String> {
        self.forget(|table| !places.0.contains_key(table));
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for part in self.failed.iter_mut().flat_map(|sample| &mut sample.parts) {
            parts.entry(part.file.clone()).or_default().push(&mut part.share);
        }
        let (mut changes, kept, unconfirmed) = (Vec::new(), &self.kept, &mut self.unconfirmed);
        self.files.retain(|file, seen| {
            if changes.len() == DIFFERENCES_SHOWN {
                return true;
            }
            let shares = parts.get_mut(file).map_or(&mut [][..], Vec::as_mut_slice);
            let path = places.0[&file.table].locate(file).ok_or(ErrorKind::NotFound.into());
            let has = |shares: &[&mut Share], wanted| shares.iter().any(|it| **it == wanted);
            let what = match path.and_then(|path| is_as_read(&path, seen, shares, io)) {
                Ok(true) => return true,
                _ if has(shares, Share::Whole) => return false,
                Ok(false) => "has changed".into(),
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    format!("cannot be read: {error}")
                }
                Err(_) if has(shares, Share::Missing) => return true,
                Err(_) => "is gone".into(),
            };
            let is_kept = kept.iter().any(|index| DATA_KEYS.get(index.set) == Some(&&*file.table));
            let list = if is_kept {
                unconfirmed.entry(file.table.clone()).or_default()
            } else {
                &mut changes
            };
            list.push(format!("{}, {what}", places.describe(file)));
            false
        });
        changes
    }

    /// The tables that have a changed file, each with a line for the first. Unlike
    /// [`verify`](Self::verify), it counts a fix to a failed sample as a change.
    pub fn changed_tables(self, places: &Places, io: Time) -> BTreeMap<String, String> {
        let mut changed = BTreeMap::new();
        for (file, mut seen) in self.files {
            let Some(grants) = places.0.get(&file.table) else { continue };
            let is_same =
                |path: PathBuf| is_as_read(&path, &mut seen, &mut [], io).unwrap_or(false);
            if !changed.contains_key(&file.table) && !grants.locate(&file).is_some_and(is_same) {
                let line = format!("{}, has changed", places.describe(&file));
                changed.insert(file.table, line);
            }
        }
        changed
    }

    /// Call it after [`verify`](Self::verify), which has left one entry a file.
    pub fn copy_into(&self, digests: &Digests) {
        self.files.values().flatten().for_each(|seen| _ = digests.merge(seen.clone()));
    }

    /// The entries that are still valid, to resume from.
    pub fn into_entries(self) -> Vec<Entry> {
        let files: Vec<_> = self.files.into_values().flatten().collect();
        let read = (!files.is_empty()).then_some(Entry::Read { step: 0, files });
        let (failed, kept) = (self.failed.into_iter(), self.kept.into_iter());
        read.into_iter().chain(failed.map(Entry::Failed)).chain(kept.map(Entry::Index)).collect()
    }
}

/// Whether the file is unchanged. If so, `seen` and `shares` are updated, so that it need not be
/// read next time.
fn is_as_read(
    path: &Path,
    seen: &mut Vec<FileDigests>,
    shares: &mut [&mut Share],
    io: Time,
) -> io::Result<bool> {
    let found = blocking(format!("looking for {}", path.display()), io, || path.metadata())?;
    let (now, size) = (Version::of(&found), seen[0].version.size);
    if now.size != size && !(seen[0].may_grow && now.size > size) {
        return Ok(false);
    }
    if seen.iter().any(|it| it.version != now) {
        let file = OpenFile::open(path, io)?;
        let mut patches: Vec<_> = shares
            .iter_mut()
            .filter_map(
                |share| if let Share::Bytes(at, bytes) = share { Some((*at, bytes)) } else { None },
            )
            .collect();
        let former: Vec<_> = patches.iter().map(|(at, bytes)| (*at, bytes.to_vec())).collect();
        for (nth, digest) in
            seen.iter_mut().filter(|it| it.version != now).flat_map(|it| &mut it.blocks)
        {
            let was = std::mem::replace(digest, file.digest(*nth, size, &[])?);
            if was != *digest && (former.is_empty() || was != file.digest(*nth, size, &former)?) {
                return Ok(false);
            }
        }
        for (at, bytes) in &mut patches {
            **bytes = file.read(*at, bytes.len())?;
        }
    }
    let others: Vec<_> = seen.drain(1..).flat_map(|it| it.blocks).collect();
    seen[0].blocks.extend(others);
    seen[0].version.stamp = if now.size == size { now.stamp } else { 0 };
    Ok(true)
}

/// How the datasets' indexes differ from a checkpoint's. They show files that have been added.
pub fn data_changes(stored: &DataFingerprints, found: &DataFingerprints) -> Vec<String> {
    let pairs = stored.iter().filter_map(|(key, was)| Some((key, was, found.get(key)?)));
    let changes = pairs.filter_map(|(key, was, now)| {
        if was.samples != now.samples {
            return Some(format!("{key} had {} samples, and now has {}", was.samples, now.samples));
        }
        let differs = was.plugin_sha256 == now.plugin_sha256 && was.index_xxh3 != now.index_xxh3;
        differs.then(|| format!("{key} has the same number of samples, but they have changed, or its `path` is spelt otherwise"))
    });
    changes.collect()
}
