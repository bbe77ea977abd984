//! The files of one checkpoint, as docs/run-folder.md describes them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::text::sha256;
use trainer_control::{
    BadSample, Cursor, History, Length, PluginStates, SkippedSamples, TrainState,
};
use trainer_core::{EpochPlan, Figure, Key, Revision};
use trainer_graph::{Role, StateLayout, StateTensor};

use crate::disk::{Disk, StoreError, Unusable};
use crate::tensor_files::{self, TensorFile, WeightFiles, WriteState};
use crate::tensors::{Contents, Floats, ReadState};

/// A checkpoint has the second if its frozen tensors are in the run's [`FROZEN`], and else the
/// first.
const FORMATS: [u32; 2] = [1, 2];
pub(crate) const FROZEN: &str = "frozen.safetensors";
/// A run can count on from here without overflow.
const MOST_STEPS: u64 = i64::MAX as u64;

/// These two keep their names and the `format` key in every format.
pub(crate) const SUMS: &str = "SHA256SUMS";
const MANIFEST: &str = "checkpoint.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const SAMPLER: &str = "sampler.bin";
const SCHEDULER: &str = "scheduler.bin";
const REVISION: &str = "revision.bin";
pub(crate) const INDEX: &str = "index.bin";
const HISTORY: &str = "history.bin";

/// Enough of a dataset to tell that it has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataFingerprint {
    pub samples: u64,
    /// Two indexes can be compared only if one plugin built both.
    pub plugin_sha256: String,
    pub index_xxh3: String,
}

/// By config key.
pub type DataFingerprints = BTreeMap<String, DataFingerprint>;

/// Everything but the device's state.
pub struct Checkpoint {
    pub train_state: TrainState,
    pub data: DataFingerprints,
    /// A hash of the settings that the scheduler's state belongs to, if it was recorded.
    pub schedule: Option<String>,
    /// The kind of device that took its last step.
    pub device: String,
    /// The versions of that device's libraries, by name.
    pub libraries: BTreeMap<String, String>,
    /// For a best checkpoint, its metric's value.
    pub best: Option<f64>,
    /// Of the run's file of frozen tensors, if it has those apart.
    pub frozen_sha256: Option<String>,
}

/// How far a checkpoint's run had come, which can be read before its model is known.
pub struct Reach {
    pub step: u64,
    pub is_at_epoch_end: bool,
    /// An evaluation has been shown to the scheduler.
    pub has_evaluated: bool,
    /// Those of the last such evaluation.
    pub figures: Vec<Figure>,
    pub data: DataFingerprints,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    step: u64,
    epoch: u64,
    position: u64,
    epoch_plan: Option<Arc<EpochPlan>>,
    train_length: u64,
    is_revised: bool,
    #[serde(default)]
    is_rescanned: bool,
    length: Length,
    rates_hash: String,
    #[serde(rename = "set_aside")]
    skipped_samples: Vec<BadSample>,
    holes: Vec<(usize, u64)>,
    skipped_steps: Vec<u64>,
    data: DataFingerprints,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    schedule: Option<String>,
    device: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    libraries: BTreeMap<String, String>,
    best: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    frozen_sha256: Option<String>,
}

pub(crate) fn sum_line(name: &str, sha256: &str) -> String {
    format!("{sha256}  {name}")
}

fn unencodable(error: impl Display) -> StoreError {
    StoreError::Encoding(error.to_string())
}

fn unfit(name: &str, error: impl Display) -> Unusable {
    Unusable::Unfit(format!("{name}: {error}"))
}

impl Checkpoint {
    /// Every file but the checksums.
    pub fn encode<'a>(
        &self,
        state_layout: &'a StateLayout,
        state: ReadState<'a>,
    ) -> Result<Vec<(&'static str, Contents<'a>)>, StoreError> {
        let TrainState { cursor, history, observed, skipped_samples, skipped_steps } =
            &self.train_state;
        let mut holes: Vec<_> = skipped_samples.holes.iter().copied().collect();
        holes.sort_unstable();
        let Revision { index, bytes: change, .. } =
            cursor.revision.as_deref().cloned().unwrap_or_default();
        let manifest = Manifest {
            format: FORMATS[usize::from(self.frozen_sha256.is_some())],
            frozen_sha256: self.frozen_sha256.clone(),
            step: cursor.step,
            epoch: cursor.epoch,
            position: cursor.position,
            epoch_plan: cursor.plan.clone(),
            train_length: cursor.train_length,
            is_revised: change.is_some(),
            is_rescanned: index.is_some(),
            length: cursor.length,
            rates_hash: format!("{:016x}", cursor.rates.0),
            skipped_samples: skipped_samples.samples.clone(),
            holes,
            skipped_steps: skipped_steps.clone(),
            data: self.data.clone(),
            schedule: self.schedule.clone(),
            device: self.device.clone(),
            libraries: self.libraries.clone(),
            best: self.best,
        };
        let tensors = |all: &'a [StateTensor]| {
            Contents::Tensors(
                all.iter().filter(|it| !it.is_apart()).collect(),
                Floats::AsHeld,
                state,
            )
        };
        let mut files = vec![
            (MANIFEST, Contents::Bytes(serde_json::to_vec_pretty(&manifest).map_err(unencodable)?)),
            (WEIGHTS, tensors(&state_layout.variables)),
            (OPTIMIZER, tensors(&state_layout.optimizer)),
        ];
        let others = [
            (SAMPLER, cursor.plugins.sampler.to_vec()),
            (SCHEDULER, cursor.plugins.scheduler.to_vec()),
            (REVISION, change.unwrap_or_default()),
            (INDEX, index.map(Arc::unwrap_or_clone).unwrap_or_default()),
            (HISTORY, postcard::to_stdvec(&(history, observed)).map_err(unencodable)?),
        ];
        let others = others.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        files.extend(others.map(|(name, bytes)| (name, Contents::Bytes(bytes))));
        Ok(files)
    }
}

/// A checkpoint's folder.
pub(crate) struct Saved {
    pub disk: Disk,
    pub folder: PathBuf,
}

impl Saved {
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.disk.read(&self.folder.join(name))
    }

    /// The checksum that it lists for a file. It is empty if there is none.
    fn listed(&self, name: &str) -> Result<String, StoreError> {
        let checksums = String::from_utf8_lossy(&self.read(SUMS)?.unwrap_or_default()).into_owned();
        let sum = checksums.lines().find_map(|line| line.strip_suffix(&sum_line(name, "")));
        Ok(sum.unwrap_or_default().into())
    }

    /// One of its files, if that is there and intact.
    pub fn whole_file(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let listed = self.listed(name)?;
        Ok(self.read(name)?.filter(|contents| sha256(contents) == listed))
    }

    fn tensor_file(&self, name: &str, sha256: String) -> TensorFile {
        TensorFile { disk: self.disk.clone(), path: self.folder.join(name), sha256 }
    }

    /// The run folder has it, and is two above.
    fn frozen_file(&self, sha256: String) -> TensorFile {
        let run = self.folder.ancestors().nth(2).unwrap_or(&self.folder);
        TensorFile { disk: self.disk.clone(), path: run.join(FROZEN), sha256 }
    }

    /// The file of its frozen tensors, if its manifest is intact and names one.
    pub fn frozen(&self) -> Result<Option<TensorFile>, StoreError> {
        let manifest = self.whole_file(MANIFEST)?.and_then(|it| serde_json::from_slice(&it).ok());
        Ok(manifest.and_then(|it: Manifest| it.frozen_sha256).map(|it| self.frozen_file(it)))
    }

    /// Unless they are damaged.
    pub fn weights(&self) -> Result<Option<WeightFiles>, StoreError> {
        let own = self.tensor_file(WEIGHTS, self.listed(WEIGHTS)?);
        WeightFiles([own].into_iter().chain(self.frozen()?).collect()).if_intact()
    }

    /// `None` if the files that it needs are not intact.
    pub fn reach(&self) -> Result<Option<Reach>, StoreError> {
        let files = self.whole_file(MANIFEST)?.zip(self.whole_file(HISTORY)?);
        Ok(files.and_then(|(manifest, history)| {
            let Manifest { step, position, epoch_plan, data, .. } =
                serde_json::from_slice(&manifest).ok()?;
            let History { evaluations, .. } = postcard::from_bytes(&history).ok()?;
            let is_at_epoch_end = epoch_plan.is_none_or(|plan| position == plan.length);
            let figures = evaluations.last().map(|it| it.figures.clone()).unwrap_or_default();
            Some(Reach {
                step,
                is_at_epoch_end,
                has_evaluated: !evaluations.is_empty(),
                figures,
                data,
            })
        }))
    }

    /// `named_step` is in its folder's name. After an error, `write` may have been given some of
    /// the state.
    pub fn decode(
        &self,
        named_step: u64,
        state_layout: &StateLayout,
        write: WriteState,
    ) -> Result<Checkpoint, Unusable> {
        let checksums =
            self.read(SUMS)?.ok_or_else(|| Unusable::Damaged(format!("{SUMS} is missing")))?;
        let checksums = String::from_utf8_lossy(&checksums);
        // A file that would be empty is left out. The others are listed in the order they are read.
        let lines = RefCell::new(checksums.split_inclusive('\n').peekable());
        let next_sum = |name: &str| {
            let end = sum_line(name, "") + "\n";
            let line = lines.borrow_mut().next_if(|line| line.ends_with(&end));
            line.map(|line| line[..line.len() - end.len()].to_owned())
        };
        let checked = |name: &str| {
            let why = match (self.read(name)?, next_sum(name)) {
                (None, None) if ![MANIFEST, HISTORY].contains(&name) => return Ok(Vec::new()),
                (None, _) => format!("{name} is missing"),
                (Some(contents), Some(sum)) if sum == sha256(&contents) => return Ok(contents),
                (Some(_), _) => format!("{name} does not match its checksum"),
            };
            Err(Unusable::Damaged(why))
        };

        let manifest = checked(MANIFEST)?;
        let Version { format } =
            serde_json::from_slice(&manifest).map_err(|e| unfit(MANIFEST, e))?;
        if !FORMATS.contains(&format) {
            let why = format!("it has format {format}, and this trainer reads formats 1 and 2");
            return Err(Unusable::Unfit(why));
        }
        let manifest: Manifest =
            serde_json::from_slice(&manifest).map_err(|e| unfit(MANIFEST, e))?;
        let [weights, optimizer] = [WEIGHTS, OPTIMIZER]
            .map(|name| self.tensor_file(name, next_sum(name).unwrap_or_default()));
        let frozen = manifest.frozen_sha256.clone().map(|it| self.frozen_file(it));
        let loaded = WeightFiles([weights].into_iter().chain(frozen).collect())
            .load(&state_layout.variables, write);
        loaded.map_err(|error| match error {
            // Every checkpoint needs it, so no older one would serve.
            Unusable::Damaged(why) if why.starts_with(FROZEN) => {
                Unusable::Unfit(format!("the run folder's {why}; put it back"))
            }
            other => other,
        })?;
        // The first format has moments even for parameters that are frozen throughout.
        let has_frozen = state_layout.variables.iter().any(|it| it.role == Role::Frozen);
        tensor_files::load(&[optimizer], &state_layout.optimizer, has_frozen, write)?;
        let plugins = PluginStates {
            sampler: checked(SAMPLER)?.into(),
            scheduler: checked(SCHEDULER)?.into(),
        };
        let revision = Revision {
            bytes: manifest.is_revised.then_some(checked(REVISION)?),
            index: manifest.is_rescanned.then_some(checked(INDEX)?.into()),
            length: manifest.train_length,
        };
        let (history, observed) =
            postcard::from_bytes(&checked(HISTORY)?).map_err(|e| unfit(HISTORY, e))?;

        let Manifest { step, epoch, position, epoch_plan: plan, train_length, length, .. } =
            manifest;
        if !plan.as_ref().map_or(step == 0, |plan| position <= plan.length && step > 0) {
            return Err(unfit(MANIFEST, "its position is outside its epoch"));
        }
        if [step, epoch].iter().chain(&manifest.skipped_steps).any(|&count| count > MOST_STEPS) {
            return Err(unfit(MANIFEST, "it counts more steps or epochs than a run can have"));
        }
        // A resume may replay the scheduler over every step that is claimed.
        if step > named_step {
            return Err(unfit(MANIFEST, format!("its step, {step}, is past its folder's")));
        }
        let rates =
            Key(u64::from_str_radix(&manifest.rates_hash, 16).map_err(|e| unfit(MANIFEST, e))?);
        let revision = (manifest.is_revised || manifest.is_rescanned).then(|| revision.into());
        let cursor =
            Cursor { length, step, epoch, plan, position, train_length, revision, plugins, rates };
        let skipped_samples = SkippedSamples {
            samples: manifest.skipped_samples,
            holes: manifest.holes.into_iter().collect(),
        };
        let train_state = TrainState {
            cursor,
            history,
            observed,
            skipped_samples: skipped_samples.into(),
            skipped_steps: manifest.skipped_steps,
        };
        let Manifest { data, schedule, device, libraries, best, frozen_sha256, .. } = manifest;
        Ok(Checkpoint { train_state, data, schedule, device, libraries, best, frozen_sha256 })
    }
}
