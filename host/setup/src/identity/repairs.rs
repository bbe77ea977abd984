//! A dataset's index on resume, after failed samples have been fixed or removed. Every sample keeps
//! its number, and the index its hash.

use std::collections::BTreeSet;

use trainer_base::watch::{blocking, note_progress};
use trainer_base::{Fault, FaultKind};
use trainer_control::TRAINING_SET;
use trainer_core::{Description, Role, Sample};
use trainer_executor::DATA_KEYS;
use trainer_sandbox::{Binding, Dataset, FileSizes, Index, Restartable};

use super::Identity;
use super::record::{Part, Share};

impl Identity {
    pub fn index(&mut self, set: usize, dataset: &Binding, role: &Role) -> Result<Index, Fault> {
        if let Some(bytes) = self.rescanned.as_ref().filter(|_| set == TRAINING_SET) {
            return Index::of_bytes(bytes);
        }
        let (mut gone, mut indexed, mut is_resized) = (FileSizes::new(), FileSizes::new(), false);
        // A holdout's samples lie in the training set's files.
        let is_own = |part: &&Part| {
            part.file.table == DATA_KEYS[set] && !matches!(part.share, Share::Bytes(..))
        };
        for sample in &self.failed {
            for part in sample.parts.iter().filter(is_own) {
                let Some((size, path)) = part.indexed_size.zip(dataset.grants.locate(&part.file))
                else {
                    continue;
                };
                let size = *indexed.entry(part.file.clone()).or_insert(size);
                let activity = format!("looking for {}", path.display());
                match blocking(activity, dataset.limits().io, || path.metadata()) {
                    Ok(found) => is_resized |= found.len() != size,
                    Err(_) => {
                        gone.insert(part.file.clone(), size);
                        self.removed.push((sample.set, sample.index));
                    }
                }
            }
        }
        let mut index = Dataset::build_index_showing(dataset, role, None, gone)?;
        if is_resized && let Ok(former) = Dataset::build_index_showing(dataset, role, None, indexed)
        {
            index.fingerprint = former.fingerprint;
        }
        self.unless_rows_changed(set, (dataset, role), index)
    }

    /// For samples stored in the index, which is compared with the one that was kept.
    fn unless_rows_changed(
        &mut self,
        set: usize,
        (dataset, role): (&Binding, &Role),
        fresh: Index,
    ) -> Result<Index, Fault> {
        let unconfirmed = self.unconfirmed.remove(DATA_KEYS[set]);
        let kept = self.kept.iter().find(|kept| kept.set == set);
        let Some(kept) =
            kept.filter(|it| unconfirmed.is_some() || fresh.fingerprint != Some(it.fingerprint))
        else {
            return Ok(fresh);
        };
        let failed = self.failed.iter().filter(|sample| sample.set == set);
        let failed: BTreeSet<_> = failed.map(|sample| sample.index).collect();
        let former = Index::of_bytes(&kept.bytes)?;
        let [mut was, mut now] = [&former, &fresh].map(|index| Rows::new(dataset, role, index));
        let mut index = match removed_rows(&mut was, &mut now, &failed) {
            Some(0) => fresh,
            // The later samples have moved up, so the run keeps its old index.
            Some(_) => {
                self.removed.extend(failed.iter().map(|&index| (set, index)));
                former
            }
            None => {
                let Some(notes) = unconfirmed else { return Ok(fresh) };
                let why = "it has changed since the run read it, beyond the samples that failed";
                let mut fault = Fault::new(FaultKind::Mismatch, why);
                fault.notes = notes;
                return Err(fault);
            }
        };
        index.fingerprint = Some(kept.fingerprint);
        Ok(index)
    }
}

/// A dataset's samples, as bytes to compare.
struct Rows {
    dataset: Restartable<Dataset>,
    /// A sample has been read from a file, whose earlier bytes no index has.
    reads_files: bool,
}

impl Rows {
    fn new(dataset: &Binding, role: &Role, index: &Index) -> Self {
        let (dataset, role, bytes) = (dataset.clone(), role.clone(), index.bytes.clone());
        let open = move || Dataset::open(&dataset, &role, bytes.clone());
        Self { dataset: Restartable::new(None, open), reads_files: false }
    }

    fn describe(&mut self) -> Option<Description> {
        self.dataset.call(Dataset::describe).ok()
    }

    /// `None` if it fails. Its name is left out, since that may be a line's number.
    fn get(&mut self, index: u64) -> Option<Vec<u8>> {
        note_progress();
        let samples = self.dataset.call(|dataset| {
            let samples = dataset.get(&[index]);
            self.reads_files |= !dataset.take_reads().is_empty();
            samples
        });
        let Sample { tensors, texts, .. } = samples.ok()?.pop()?;
        postcard::to_stdvec(&(tensors, texts)).ok()
    }
}

/// How many of the `failed` samples are gone, if all the others are as they were.
fn removed_rows(was: &mut Rows, now: &mut Rows, failed: &BTreeSet<u64>) -> Option<u64> {
    let (former, fresh) = (was.describe()?, now.describe()?);
    let removed =
        former.length.checked_sub(fresh.length).filter(|_| former.fields == fresh.fields)?;
    // Each stretch of good samples has moved up by the number removed before it.
    let (mut start, mut least) = (0, 0);
    let ends = failed.range(..former.length).copied().chain([former.length]);
    for (passed, end) in (0..).zip(ends) {
        let mut is_alike = |gone: &u64| {
            let is_same = |at| !was.reads_files && was.get(at) == now.get(at - gone);
            (start..end).all(is_same)
        };
        let fewest = if end == former.length { removed } else { least };
        least = (fewest..=removed.min(passed)).find(&mut is_alike)?;
        start = end + 1;
    }
    (!was.reads_files).then_some(removed)
}
