//! Opens every plugin, loads a sample and plans a step, so that bad input is found before any rank
//! starts, and is reported once.

use std::sync::Arc;

use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::{DataFingerprint, DataFingerprints};
use trainer_config::check_parameters;
use trainer_control::{EVALUATION_SET, LossFormula, RankFacts, Schedule, TRAINING_SET};
use trainer_core::{Batch, DType, Description, Field, Figure, Form, Group, Key, Mode, Role};
use trainer_executor::{
    DATA_KEYS, DataSpec, GraphTransform, Hardware, PlanKey, RunSpec, rank_facts,
};
use trainer_graph::{Layout, StateLayout};
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::{Digests, PluginSpec, Sampler, Scheduler};

use crate::identity::Identity;
use crate::initial_state::open_plans;
use crate::memory::{MemoryPlan, Ranks};
use crate::micro_batch;
use crate::rescans::check_rescannable;
use crate::resolve::Resolved;
use crate::trials::{check_metrics, check_network, trial_metrics};

/// A run that is ready to start.
pub struct Run {
    pub run_spec: RunSpec,
    pub schedule: Schedule,
    pub rank_facts: RankFacts,
    /// What this machine knows of the files that plugins have read.
    pub digests: Arc<Digests>,
    pub layout: Arc<Layout>,
    pub state_layout: StateLayout,
    /// For a full micro-batch like the first.
    pub memory: MemoryPlan,
    pub groups: Vec<Group>,
    /// The training set before any transform.
    pub raw: Description,
    /// By dataset. They also hold the indexes for the ranks.
    pub sources: Vec<Source>,
    pub data: DataFingerprints,
    /// Every metric that an evaluation can report, with dummy values; `None` if that is not known.
    pub trial_metrics: Option<Vec<Figure>>,
    /// Loading one evaluation sample twice gave different results.
    pub is_evaluation_random: bool,
}

impl Run {
    /// The training set as its sampler sees it.
    pub fn sampler_data(&self, resolved: &Resolved) -> Description {
        let mut data = self.raw.clone();
        let hash = Field::tensor(Field::SAMPLE_HASH, DType::Int64, &[]);
        data.fields.extend(resolved.config.data.train.rescan.then_some(hash));
        data
    }
}

pub struct OpenData {
    spec: DataSpec,
    pub source: Source,
    pub pipeline: Pipeline,
    /// A full micro-batch.
    pub batch: Batch,
    /// Samples to try if a plugin fails on the first, which may then be skipped in its turn.
    others: Vec<u64>,
}

impl OpenData {
    fn keep_rows(&mut self, most: usize) {
        if self.batch.size > most {
            self.batch = self.batch.rows(0..most);
        }
    }

    fn graph_transforms(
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
    fn varies(&self) -> bool {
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

/// `earlier` is of the run that this one resumes, if there is one.
pub fn check(
    resolved: &Resolved,
    earlier: &mut Identity,
    loader_threads: usize,
    placement: (Hardware, Ranks),
) -> Result<Run, ConfigError> {
    check_with_batch(resolved, earlier, loader_threads, placement).map(|(run, _)| run)
}

/// Also gives a full micro-batch, as a training step gets it.
pub fn check_with_batch(
    resolved: &Resolved,
    earlier: &mut Identity,
    loader_threads: usize,
    (hardware, ranks): (Hardware, Ranks),
) -> Result<(Run, Batch), ConfigError> {
    let (config, limits) = (&resolved.config, hardware.limits(resolved.config.limits));
    let (mut train, mut eval) = open_sets(resolved, earlier)?;

    let mut batching = config.train.batching();
    if let Some(gpus) = hardware.gpus().filter(|_| config.train.is_micro_batch_open()) {
        batching = micro_batch::fit(resolved, gpus, train.pipeline.description(), &train.batch)?;
        eval.iter_mut().chain([&mut train]).for_each(|set| set.keep_rows(batching.micro_batch));
    }
    let graph_transforms = train.graph_transforms(resolved)?;
    let data = train.pipeline.description();
    let mut network =
        resolved.network(data.clone(), train.batch.types(), hardware.gpus().is_some());
    let mut plans = open_plans(resolved, &mut network, limits)?;
    let (layout, optimizer) = (plans.layout().clone(), config.optimizer.spec());
    check_parameters(&network.layout, &optimizer, &layout)
        .map_err(|error| resolved.source.refuse_error("", &error))?;
    let state_layout = StateLayout::new(&layout, &optimizer.method);
    let mut memory = MemoryPlan::new(&layout, &state_layout, batching, ranks);
    memory.check(resolved, &hardware, ranks)?;
    network.options.recompute_above = memory.recompute_above(resolved, &hardware, ranks);
    plans.amend(&network);
    check_network(resolved, &mut plans, &train, eval.as_ref())?;

    let evaluated = eval.as_ref().map(|eval| (Mode::Evaluate, eval));
    let metrics = check_metrics(resolved, &mut plans, data, evaluated)?;
    open(resolved, "sampler", |plugin| Sampler::open(plugin, train.pipeline.raw_description()))?;
    let (groups, freezes) = config.optimizer.all_groups();
    open(resolved, "scheduler", |plugin| Scheduler::open(plugin, &groups))?;

    // A loss in sandbox form is given the fields too.
    if layout.objective().form == Form::Graph {
        network.transforms = graph_transforms;
    }

    let schedule = Schedule {
        key: Key(config.seed),
        batching,
        eval_length: eval.as_ref().map_or(0, |eval| eval.pipeline.description().length),
        eval_every_epochs: config.train.eval_every_epochs,
        eval_every_steps: config.train.eval_every_steps,
        groups: freezes,
        loss_formula: LossFormula {
            objective: layout.objective().clone(),
            names: layout.total_names().to_vec(),
        },
        cut_short_at: None,
        limits,
    };
    let trial_metrics = eval
        .as_ref()
        .and_then(|it| trial_metrics(resolved, &mut plans, data, it, &schedule.loss_formula));
    let sets = [Some(&train), eval.as_ref()].into_iter().flatten();
    let described: Vec<_> =
        sets.clone().map(|set| set.pipeline.raw_description().clone()).collect();
    let (data, sources) = sets.map(|set| (set.spec.clone(), set.source.clone())).unzip();
    let run_spec = RunSpec {
        key: schedule.key,
        limits,
        code: resolved.library.code(),
        data,
        network,
        metrics,
        optimizer,
        leaves: schedule.batching.leaves(),
        loader_threads,
        hardware,
    };
    let rank_facts = rank_facts(&described, &layout);
    let workspaces = run_spec.hardware.gpus().map_or(Ok(0), |gpus| {
        let program = plans.get(&PlanKey::whole(Mode::Train, &train.batch));
        let plan = &program.map_err(|fault| resolved.refuse_network(&fault))?.plan;
        let estimate = gpus.estimate((&layout, &run_spec.optimizer, plan));
        estimate.map(|it| it.memory.workspaces).map_err(|why| resolved.source.refuse("model", why))
    })?;
    (memory.activations, memory.recomputes) = (plans.largest_arena + workspaces, plans.recomputes);
    memory.check(resolved, &run_spec.hardware, ranks)?;
    let run = Run {
        run_spec,
        schedule,
        rank_facts,
        digests: resolved.library.digests.clone().unwrap_or_default(),
        layout,
        state_layout,
        memory,
        groups,
        raw: train.pipeline.raw_description().clone(),
        sources,
        data: fingerprints(resolved, &train, eval.as_ref()),
        trial_metrics,
        is_evaluation_random: eval.as_ref().is_some_and(OpenData::varies),
    };
    let left_out = run.run_spec.network.transforms.len();
    let load = Load { left_out, ..repeated(0, train.batch.size) };
    let raw = (left_out > 0).then(|| train.pipeline.load(&load).ok()).flatten();
    Ok((run, raw.unwrap_or(train.batch)))
}

pub(crate) fn open<T>(
    resolved: &Resolved,
    key: &str,
    open: impl FnOnce(&trainer_sandbox::Binding) -> Result<T, Fault>,
) -> Result<T, ConfigError> {
    open(&resolved.bind(key)).map_err(|fault| resolved.refuse(key, &fault))
}

fn open_sets(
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

fn fingerprints(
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
    let index = open(resolved, key, |plugin| earlier.index(set, plugin, &role))?;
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
    keys.iter().try_for_each(|key| open(resolved, key, |plugin| pipeline.push(plugin)))?;

    let length = pipeline.description().length;
    let size = length.min(config.train.batching().micro_batch as u64) as usize;
    let others = [length / 2, length - 1].into_iter().filter(|_| config.limits.bad_samples > 0.0);
    let others: Vec<_> = others.collect();
    let batch =
        trial_batch(&source, size, &others).map_err(|fault| resolved.refuse(key, &fault))?;
    Ok(OpenData { spec, source, pipeline, batch, others })
}

fn repeated(index: u64, size: usize) -> Load {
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
