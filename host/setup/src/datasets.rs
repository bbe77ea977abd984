//! Opens the datasets with their transforms, and loads a micro-batch of each.

use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::{DataFingerprint, DataFingerprints};
use trainer_control::{EVALUATION_SET, TRAINING_SET};
use trainer_core::{Batch, Role};
use trainer_executor::{DATA_KEYS, DataSpec, GraphTransform};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::PluginSpec;

use crate::identity::Identity;
use crate::rescans::check_rescannable;
use crate::resolve::Resolved;

pub struct OpenData {
    pub(crate) spec: DataSpec,
    pub source: Source,
    pub pipeline: Pipeline,
    /// A full micro-batch.
    pub batch: Batch,
    /// Samples to try if a plugin fails on the first, which may then be skipped in its turn.
    others: Vec<u64>,
}

impl OpenData {
    pub(crate) fn keep_rows(&mut self, most: usize) {
        if self.batch.size > most {
            self.batch = self.batch.rows(0..most);
        }
    }

    pub(crate) fn graph_transforms(
        &mut self,
        resolved: &Resolved,
    ) -> Result<Vec<GraphTransform>, ConfigError> {
        let last = self.pipeline.graph_transforms();
        let last = last.map_err(|fault| resolved.refuse(DATA_KEYS[TRAINING_SET], &fault))?;
        let specs = &self.spec.transforms[self.spec.transforms.len() - last.len()..];
        let transforms = specs.iter().zip(last).map(|(spec, (takes, fields))| GraphTransform {
            plugin: PluginSpec { fields, ..spec.clone() },
            takes,
        });
        Ok(transforms.collect())
    }

    /// The batch is one sample, repeated.
    pub(crate) fn varies(&self) -> bool {
        let row = |nth: usize| postcard::to_stdvec(&self.batch.rows(nth..nth + 1)).ok();
        let first = row(0);
        !self.spec.transforms.is_empty() && (1..self.batch.size).any(|nth| row(nth) != first)
    }

    pub(crate) fn try_out<T>(
        &self,
        mut call: impl FnMut(&Batch) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        call(&self.batch).or_else(|fault| {
            let mut others = self.others.iter().filter(|_| fault.may_be_the_inputs());
            let passed = others.find_map(|&index| {
                let batch =
                    Pipeline::open(&self.source).ok()?.load(&repeated(index, self.batch.size));
                call(&batch.ok()?).ok()
            });
            passed.ok_or(fault)
        })
    }
}

pub(crate) fn open_sets(
    resolved: &Resolved,
    earlier: &mut Identity,
) -> Result<(OpenData, Option<OpenData>), ConfigError> {
    let train = open_data(resolved, TRAINING_SET, resolved.role("data.train", None), earlier)?;
    let role = resolved.role("data.eval", Some(train.pipeline.raw_description()));
    let eval = resolved.config.data.eval.as_ref();
    let eval = eval.map(|_| open_data(resolved, EVALUATION_SET, role, earlier)).transpose()?;
    Ok((train, eval))
}

/// Opens the datasets alone.
pub fn data_fingerprints(
    resolved: &Resolved,
    earlier: &mut Identity,
) -> Result<DataFingerprints, ConfigError> {
    open_sets(resolved, earlier).map(|(train, eval)| fingerprints(resolved, &train, eval.as_ref()))
}

pub(crate) fn fingerprints(
    resolved: &Resolved,
    train: &OpenData,
    eval: Option<&OpenData>,
) -> DataFingerprints {
    let fingerprints = DATA_KEYS.iter().zip([train].into_iter().chain(eval)).map(|(&key, set)| {
        let (samples, plugin_sha256) = (set.pipeline.description().length, resolved.sha256(key));
        let index_xxh3 = format!("{:032x}", set.source.index.fingerprint.unwrap_or_default());
        (key.to_owned(), DataFingerprint { samples, plugin_sha256, index_xxh3 })
    });
    fingerprints.collect()
}

/// The config must have that dataset.
pub fn open_data(
    resolved: &Resolved,
    set: usize,
    role: Role,
    earlier: &mut Identity,
) -> Result<OpenData, ConfigError> {
    let (config, key) = (&resolved.config, DATA_KEYS[set]);
    let table = resolved.table(key);
    let index = resolved.open(key, |plugin| earlier.index(set, plugin, &role))?;
    if table.rescan {
        let fits = check_rescannable((*index.bytes).as_ref());
        fits.map_err(|fault| resolved.source.refuse("data.train.rescan", &fault.message))?;
    }

    let keys: Vec<_> =
        (0..table.transforms.len()).map(|nth| format!("{key}.transforms.{nth}")).collect();
    let transforms = keys.iter().map(|key| resolved.spec(key).clone()).collect();
    let spec =
        DataSpec { dataset: resolved.spec(key).clone(), transforms, role, index: index.handle() };
    let source = resolved.library.source(&spec, index, config.limits);
    let mut pipeline =
        Pipeline::of_dataset(&source).map_err(|fault| resolved.refuse(key, &fault))?;
    keys.iter().try_for_each(|key| resolved.open(key, |plugin| pipeline.push(plugin)))?;

    let length = pipeline.description().length;
    let size = length.min(config.train.batching().micro_batch as u64) as usize;
    let others = [length / 2, length - 1].into_iter().filter(|_| config.limits.bad_samples > 0.0);
    let others: Vec<_> = others.collect();
    let batch =
        trial_batch(&source, size, &others).map_err(|fault| resolved.refuse(key, &fault))?;
    Ok(OpenData { spec, source, pipeline, batch, others })
}

pub(crate) fn repeated(index: u64, size: usize) -> Load {
    Load { places: vec![Some(index); size], ..Load::default() }
}

/// One sample, repeated: a fault in any other belongs to the step that meets it. So does a fault in
/// the first, unless the `others` fail as well.
fn trial_batch(source: &Source, size: usize, others: &[u64]) -> Result<Batch, Fault> {
    let mut pipeline = Pipeline::restartable(source.clone());
    let mut load = |index| pipeline.call(|it| it.load(&repeated(index, size)));
    let mut fault = match load(0) {
        Ok(batch) => return Ok(batch),
        Err(fault) => fault,
    };
    if let Some(batch) = others.iter().find_map(|&index| load(index).ok()) {
        return Ok(batch);
    }
    fault.sample = fault.index.and_then(|index| pipeline.call(|it| it.name(index, None)).ok());
    Err(fault)
}
