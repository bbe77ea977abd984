//! The identity of a run as it grows: what ranks have read, on its way to `digests.bin`.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use trainer_base::limits::{KEPT_INDEX_BYTES, REPAIR_BYTES};
use trainer_base::lock;
use trainer_checkpoint::{Appender, RunFolder, StoreError};
use trainer_control::TRAINING_SET;
use trainer_executor::DATA_KEYS;
use trainer_sandbox::{Conflict, Digests, FileDigests, Index};
use trainer_setup::identity::{Entry, FailedSample, Identity, KeptIndex};

pub struct DigestLog {
    /// Of all the job's machines.
    pub known: Arc<Digests>,
    pending: Mutex<Pending>,
    /// With the bytes that a failed write has left.
    file: Mutex<(Appender, Vec<u8>)>,
}

#[derive(Default)]
struct Pending {
    unwritten: Vec<u8>,
    /// The datasets whose index is kept.
    kept: HashSet<usize>,
    /// The size of what is kept so that failed samples can be fixed.
    repair_bytes: usize,
}

impl Pending {
    fn add(&mut self, entry: &Entry) {
        let before = self.unwritten.len();
        entry.append_to(&mut self.unwritten);
        if let Entry::Index(index) = entry {
            self.kept.insert(index.set);
        }
        if matches!(entry, Entry::Failed(_) | Entry::Index(_)) {
            self.repair_bytes += self.unwritten.len() - before;
        }
    }
}

impl DigestLog {
    pub fn open(folder: &RunFolder, earlier: Identity) -> Result<Self, StoreError> {
        let (known, mut pending) = (Arc::default(), Pending::default());
        earlier.copy_into(&known);
        earlier.into_entries().iter().for_each(|entry| pending.add(entry));
        let bytes = std::mem::take(&mut pending.unwritten);
        let file = folder.open_digests((!bytes.is_empty()).then_some(&bytes))?;
        Ok(Self { known, pending: pending.into(), file: (file, Vec::new()).into() })
    }

    /// `step` is the one that they were read for, if they are its samples.
    pub fn add_read(&self, step: Option<u64>, files: Vec<FileDigests>) -> Result<(), Conflict> {
        let new = files.into_iter().filter_map(|seen| self.known.merge(seen).transpose());
        let files = new.collect::<Result<Vec<_>, _>>()?;
        if !files.is_empty() {
            lock(&self.pending).add(&Entry::Read { step: step.unwrap_or(0), files });
        }
        Ok(())
    }

    pub fn add_rescan(&self, step: u64) {
        self.known.forget(DATA_KEYS[TRAINING_SET]);
        lock(&self.pending).add(&Entry::Rescan { step });
    }

    /// `index` is that of the sample's dataset.
    pub fn add_failed(&self, mut sample: FailedSample, index: &Index) {
        let (mut pending, bytes) = (lock(&self.pending), (*index.bytes).as_ref());
        if pending.repair_bytes > REPAIR_BYTES {
            return;
        }
        let is_wanted = sample.parts.is_empty() && !pending.kept.contains(&sample.set);
        if let Some(fingerprint) =
            index.fingerprint.filter(|_| is_wanted && bytes.len() <= KEPT_INDEX_BYTES)
        {
            pending.add(&Entry::Index(KeptIndex {
                set: sample.set,
                fingerprint,
                bytes: bytes.into(),
            }));
        }
        sample.parts.iter_mut().for_each(|part| part.indexed_size = index.size_of(&part.file));
        pending.add(&Entry::Failed(sample));
    }

    /// Comes before each checkpoint, which relies on it.
    pub fn write(&self) -> Result<(), StoreError> {
        let (file, bytes) = &mut *lock(&self.file);
        bytes.extend(std::mem::take(&mut lock(&self.pending).unwritten));
        if bytes.is_empty() {
            return Ok(());
        }
        file.append(bytes)?;
        // It may have held a whole index.
        bytes.shrink_to_fit();
        file.sync()
    }
}
