//! The files of one checkpoint, as docs/run-folder.md describes them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::text::sha256;
use trainer_control::{
    BadSample, Cursor, History, Length, PluginStates, SkippedSamples, TrainState,
};
use trainer_core::{EpochPlan, Key, Revision};
use trainer_graph::StateLayout;

use crate::disk::StoreError;
use crate::tensors::{self, Contents, ReadState};

const FORMAT: u32 = 1;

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
}

/// How far a checkpoint's run had come, which can be read before its model is known.
pub struct Reach {
    pub step: u64,
    pub is_at_epoch_end: bool,
    /// An evaluation has been shown to the scheduler.
    pub has_evaluated: bool,
    pub data: DataFingerprints,
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    /// Another checkpoint may serve.
    #[error("{0}")]
    Damaged(String),
    /// It is intact, so ignoring it would lose its work.
    #[error("{0}")]
    Unfit(String),
    #[error(transparent)]
    Unread(#[from] StoreError),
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
            format: FORMAT,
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
        let mut files = vec![
            (MANIFEST, Contents::Bytes(serde_json::to_vec_pretty(&manifest).map_err(unencodable)?)),
            (WEIGHTS, Contents::Tensors(&state_layout.variables, state)),
            (OPTIMIZER, Contents::Tensors(&state_layout.optimizer, state)),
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

    /// One of its files, if that is there and intact.
    pub(crate) fn whole_file(
        name: &str,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>, StoreError>,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let checksums = String::from_utf8_lossy(&read(SUMS)?.unwrap_or_default()).into_owned();
        Ok(read(name)?.filter(|contents| checksums.contains(&sum_line(name, &sha256(contents)))))
    }

    /// `None` if the files that it needs are not intact.
    pub(crate) fn reach(
        read: impl Fn(&str) -> Result<Option<Vec<u8>>, StoreError>,
    ) -> Result<Option<Reach>, StoreError> {
        let files = Self::whole_file(MANIFEST, &read)?.zip(Self::whole_file(HISTORY, &read)?);
        Ok(files.and_then(|(manifest, history)| {
            let Manifest { step, position, epoch_plan, data, .. } =
                serde_json::from_slice(&manifest).ok()?;
            let History { evaluations, .. } = postcard::from_bytes(&history).ok()?;
            let is_at_epoch_end = epoch_plan.is_none_or(|plan| position == plan.length);
            Some(Reach { step, is_at_epoch_end, has_evaluated: !evaluations.is_empty(), data })
        }))
    }

    pub(crate) fn decode(
        state_layout: &StateLayout,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>, StoreError>,
    ) -> Result<(Self, Vec<u8>), Unusable> {
        let checksums =
            read(SUMS)?.ok_or_else(|| Unusable::Damaged(format!("{SUMS} is missing")))?;
        let mut lines = checksums.split_inclusive(|&byte| byte == b'\n').peekable();
        // A file that would be empty is left out. The others are listed in the order they are read.
        let mut checked = |name: &str| {
            let (contents, is_listed) =
                (read(name)?, |line: &&[u8]| line.ends_with(format!("  {name}\n").as_bytes()));
            let why = match (contents, lines.next_if(is_listed)) {
                (None, None) if ![MANIFEST, WEIGHTS, OPTIMIZER, HISTORY].contains(&name) => {
                    return Ok(Vec::new());
                }
                (None, _) => format!("{name} is missing"),
                (Some(contents), Some(line))
                    if line.starts_with(sum_line(name, &sha256(&contents)).as_bytes()) =>
                {
                    return Ok(contents);
                }
                (Some(_), _) => format!("{name} does not match its checksum"),
            };
            Err(Unusable::Damaged(why))
        };

        let manifest = checked(MANIFEST)?;
        let Version { format } =
            serde_json::from_slice(&manifest).map_err(|e| unfit(MANIFEST, e))?;
        if format != FORMAT {
            let why = format!("it has format {format}, and this trainer reads format {FORMAT}");
            return Err(Unusable::Unfit(why));
        }
        let manifest: Manifest =
            serde_json::from_slice(&manifest).map_err(|e| unfit(MANIFEST, e))?;
        let mut bytes = vec![0; state_layout.bytes];
        for (name, parts) in
            [(WEIGHTS, &state_layout.variables), (OPTIMIZER, &state_layout.optimizer)]
        {
            tensors::decode(parts, &checked(name)?, &mut bytes).map_err(|why| unfit(name, why))?;
        }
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
        Ok((
            Self {
                train_state,
                data: manifest.data,
                schedule: manifest.schedule,
                device: manifest.device,
                libraries: manifest.libraries,
                best: manifest.best,
            },
            bytes,
        ))
    }
}
