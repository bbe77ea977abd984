//! Opens the datasets with their transforms, and loads a micro-batch of each.

use std::sync::Arc;

use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::{DataFingerprint, DataFingerprints, Preparation};
use trainer_control::{EVALUATION_SET, TRAINING_SET};
use trainer_core::{Batch, Role};
use trainer_executor::{DATA_KEYS, DataSpec, GraphTransform};
use trainer_loader::{Load, Pipeline, Source, Subset};
use trainer_sandbox::{Index, PluginSpec};
use xxhash_rust::xxh3::xxh3_128;

use crate::holdout::{self, statistics_of};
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

pub struct Sets {
    pub train: OpenData,
    pub eval: Option<OpenData>,
    pub preparation: Preparation,
}

pub fn open_sets(resolved: &Resolved, earlier: &mut Identity) -> Result<Sets, ConfigError> {
    let (config, given) = (&resolved.config, resolved.preparation.get());
    let mut whole =
        Indexed::new(resolved, TRAINING_SET, resolved.role("data.train", None), given, earlier)?;
    let split = config
        .data
        .holdout()
        .map(|share| holdout::split(resolved, &whole.source(resolved), share))
        .transpose()?;
    let mut preparation = given.cloned().unwrap_or_default();
    if let (None, Some(split)) = (given, &split) {
        preparation.statistics = split.statistics(resolved, &whole.source(resolved))?;
        whole.spec.dataset = with_statistics(whole.spec.dataset, &preparation);
    }
    let [trained, held_out] =
        split.map_or([None, None], |it| [it.trained, it.held_out].map(|it| Some(Arc::new(it))));
    let mut train = whole.with(trained).open(
        resolved,
        TRAINING_SET,
        &transform_keys(resolved, TRAINING_SET),
    )?;
    if given.is_none() {
        preparation.statistics = statistics_of(&train.pipeline);
        train.spec.dataset = with_statistics(train.spec.dataset, &preparation);
        train.source.dataset = resolved.library.bind(&train.spec.dataset);
    }

    let eval = match (&config.data.eval, held_out) {
        (None, _) => None,
        (Some(_), None) => {
            let role = resolved.role("data.eval", Some(train.pipeline.raw_description()));
            Some(open_eval(resolved, role, &preparation, earlier)?)
        }
        (Some(table), held_out) if !table.transforms.is_empty() => {
            Some(whole.with(held_out).open(
                resolved,
                EVALUATION_SET,
                &transform_keys(resolved, EVALUATION_SET),
            )?)
        }
        (Some(_), held_out) => {
            if given.is_none_or(|it| it.holdout_transforms.is_empty()) {
                preparation.holdout_transforms =
                    holdout::deterministic_transforms(resolved, &train.source);
            }
            let keys = preparation
                .holdout_transforms
                .iter()
                .map(|nth| format!("data.train.transforms.{nth}"));
            let keys = Vec::from_iter(
                keys.filter(|it| transform_keys(resolved, TRAINING_SET).contains(it)),
            );
            let eval = whole.with(held_out).open(resolved, EVALUATION_SET, &keys)?;
            holdout::check_sizes(
                resolved,
                train.pipeline.description(),
                eval.pipeline.description(),
            )?;
            Some(eval)
        }
    };
    Ok(Sets { train, eval, preparation })
}

/// An evaluation set that has files of its own.
pub fn open_eval(
    resolved: &Resolved,
    role: Role,
    preparation: &Preparation,
    earlier: &mut Identity,
) -> Result<OpenData, ConfigError> {
    let indexed = Indexed::new(resolved, EVALUATION_SET, role, Some(preparation), earlier)?;
    indexed.open(resolved, EVALUATION_SET, &transform_keys(resolved, EVALUATION_SET))
}

/// Opens the datasets alone.
pub fn data_fingerprints(
    resolved: &Resolved,
    earlier: &mut Identity,
) -> Result<DataFingerprints, ConfigError> {
    open_sets(resolved, earlier).map(|sets| fingerprints(resolved, &sets.train, sets.eval.as_ref()))
}

pub(crate) fn fingerprints(
    resolved: &Resolved,
    train: &OpenData,
    eval: Option<&OpenData>,
) -> DataFingerprints {
    let fingerprints = DATA_KEYS.iter().zip([train].into_iter().chain(eval)).map(|(&key, set)| {
        let (samples, plugin_sha256) =
            (set.pipeline.description().length, resolved.sha256(&set.spec.dataset.grants.table));
        // A holdout follows from the labels, which an index need not hold.
        let split = set
            .spec
            .subset
            .as_ref()
            .and_then(|it| postcard::to_stdvec(it).ok())
            .map_or(0, |it| xxh3_128(&it));
        let index_xxh3 =
            format!("{:032x}", set.source.index.fingerprint.unwrap_or_default() ^ split);
        (key.to_owned(), DataFingerprint { samples, plugin_sha256, index_xxh3 })
    });
    fingerprints.collect()
}

fn transform_keys(resolved: &Resolved, set: usize) -> Vec<String> {
    let key = DATA_KEYS[set];
    (0..resolved.table(key).transforms.len()).map(|nth| format!("{key}.transforms.{nth}")).collect()
}

/// `input` has a list even if that is empty, which tells the dataset that there is nothing to work
/// out.
fn with_statistics(mut dataset: PluginSpec, preparation: &Preparation) -> PluginSpec {
    for (name, columns) in
        [("input".to_owned(), Vec::new())].into_iter().chain(preparation.statistics.clone())
    {
        dataset.fields.entry(name).or_default().statistics = Some(columns);
    }
    dataset
}

/// A dataset with its index, and no transform yet.
struct Indexed {
    spec: DataSpec,
    index: Index,
}

impl Indexed {
    fn new(
        resolved: &Resolved,
        set: usize,
        role: Role,
        preparation: Option<&Preparation>,
        earlier: &mut Identity,
    ) -> Result<Self, ConfigError> {
        let key = DATA_KEYS[set];
        let dataset = preparation.into_iter().fold(resolved.spec(key).clone(), with_statistics);
        let index = earlier
            .index(set, &resolved.library.bind(&dataset), &role)
            .map_err(|fault| resolved.refuse(key, &fault))?;
        if resolved.table(key).rescan {
            let fits = check_rescannable((*index.bytes).as_ref());
            fits.map_err(|fault| resolved.source.refuse("data.train.rescan", &fault.message))?;
        }
        Ok(Self {
            spec: DataSpec {
                dataset,
                transforms: Vec::new(),
                role,
                index: index.handle(),
                subset: None,
            },
            index,
        })
    }

    fn with(&self, subset: Option<Arc<Subset>>) -> Self {
        Self { spec: DataSpec { subset, ..self.spec.clone() }, index: self.index.clone() }
    }

    fn source(&self, resolved: &Resolved) -> Source {
        resolved.library.source(&self.spec, self.index.clone(), resolved.config.limits)
    }

    /// `transforms` are the keys of their tables.
    fn open(
        mut self,
        resolved: &Resolved,
        set: usize,
        transforms: &[String],
    ) -> Result<OpenData, ConfigError> {
        let (config, key) = (&resolved.config, DATA_KEYS[set]);
        self.spec.transforms = transforms.iter().map(|key| resolved.spec(key).clone()).collect();
        let source = self.source(resolved);
        let mut pipeline =
            Pipeline::of_dataset(&source).map_err(|fault| resolved.refuse(key, &fault))?;
        transforms.iter().try_for_each(|key| resolved.open(key, |plugin| pipeline.push(plugin)))?;

        let length = pipeline.description().length;
        let size = length.min(config.train.batching().micro_batch as u64) as usize;
        let others =
            [length / 2, length - 1].into_iter().filter(|_| config.limits.bad_samples > 0.0);
        let others: Vec<_> = others.collect();
        let batch =
            trial_batch(&source, size, &others).map_err(|fault| resolved.refuse(key, &fault))?;
        Ok(OpenData { spec: self.spec, source, pipeline, batch, others })
    }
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
