//! Opens every plugin, loads a sample and plans a step, so that bad input is found before any rank
//! starts, and is reported once.

use std::sync::Arc;

use bytesize::ByteSize;
use trainer_base::Fault;
use trainer_control::{Schedule, Tally};
use trainer_core::graph::VariableKind;
use trainer_core::{Batch, Description, Element, Form, Group, Key, Mode, Role, Tensor, with_dtype};
use trainer_graph::Layout;
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::{Index, Metric, Sampler, Scheduler};

use super::advisers::Plugins;
use super::resolve::Resolved;
use crate::blueprint::{Blueprint, DataSpec, NetworkSpec};
use crate::cli::Train;
use crate::config::{PluginTable, Refusal};
use crate::programs::{Programs, Purpose};

/// A run that is ready to start.
pub struct Run {
    pub blueprint: Blueprint,
    pub schedule: Schedule,
    pub plugins: Plugins,
    pub layout: Arc<Layout>,
    /// Held for the ranks to inherit.
    _indexes: Vec<Index>,
}

struct OpenData {
    spec: DataSpec,
    index: Index,
    pipeline: Pipeline,
    /// A full micro-batch.
    batch: Batch,
}

pub fn check(resolved: &Resolved, args: &Train) -> Result<Run, Refusal> {
    let config = &resolved.config;
    let train = open_data(resolved, "data.train", &config.data.train, None)?;
    let training = Some(train.pipeline.raw_description());
    let eval =
        config.data.eval.as_ref().map(|table| open_data(resolved, "data.eval", table, training));
    let eval = eval.transpose()?;

    let data = train.pipeline.description();
    let (model, loss) = (resolved.spec("model").clone(), resolved.spec("loss").clone());
    let network =
        NetworkSpec { model, loss, data: data.clone(), first_inputs: train.batch.types() };
    let (layout, evaluated) = check_network(resolved, &network, &train, eval.as_ref())?;

    let metric_keys: Vec<_> =
        (0..config.metrics.len()).map(|nth| format!("metrics.{nth}")).collect();
    let metrics = metric_keys.iter().map(|key| {
        open(resolved, key, |plugin| {
            let mut metric = Metric::open(plugin, data)?;
            evaluated.clone().map(|batch| metric.records(batch)).transpose().map(|_| metric)
        })
    });
    let metrics = metrics.collect::<Result<_, _>>()?;
    let sampler = open(resolved, "sampler", |plugin| Sampler::open(plugin, data))?;
    let groups = [Group { name: "default".into(), rate: config.optimizer.lr }];
    let scheduler = open(resolved, "scheduler", |plugin| Scheduler::open(plugin, &groups))?;
    if config.checkpoint.is_some() {
        tracing::warn!("[checkpoint] has no effect: this trainer writes no checkpoints");
    }

    let schedule = Schedule {
        key: Key(config.seed),
        batching: config.train.batching(),
        epochs: config.train.epochs,
        max_steps: config.train.max_steps,
        train_length: data.length,
        eval_length: eval.as_ref().map_or(0, |eval| eval.pipeline.description().length),
        eval_every_epochs: config.train.eval_every_epochs,
        eval_every_steps: config.train.eval_every_steps,
        groups: groups.len(),
        tally: Tally {
            objective: layout.objective().clone(),
            names: layout.total_names().to_vec(),
        },
        limits: config.limits,
    };
    let sets = [Some(&train), eval.as_ref()].into_iter().flatten();
    let (data, _indexes) = sets.map(|set| (set.spec.clone(), set.index.clone())).unzip();
    let blueprint = Blueprint {
        key: schedule.key,
        limits: config.limits,
        code: resolved.library.code(),
        data,
        network,
        metrics: metric_keys.iter().map(|key| resolved.spec(key).clone()).collect(),
        optimizer: config.optimizer.spec(),
        leaves: schedule.batching.leaves(),
        loader_threads: config.loader.threads.unwrap_or_else(|| args.default_loader_threads()),
    };
    let plugins = Plugins { sampler, scheduler, metrics, training_set: train.pipeline };
    Ok(Run { blueprint, schedule, plugins, layout, _indexes })
}

fn open<T>(
    resolved: &Resolved,
    key: &str,
    open: impl FnOnce(&trainer_sandbox::Binding) -> Result<T, Fault>,
) -> Result<T, Refusal> {
    open(&resolved.bind(key)).map_err(|fault| resolved.refuse(key, &fault))
}

fn open_data(
    resolved: &Resolved,
    key: &str,
    table: &PluginTable,
    training: Option<&Description>,
) -> Result<OpenData, Refusal> {
    let config = &resolved.config;
    let mode = if training.is_some() { Mode::Evaluate } else { Mode::Train };
    let role = Role { mode, key: Key(config.seed).named(key), training: training.cloned() };
    let index = open(resolved, key, |plugin| Index::build(plugin, &role))?;

    let keys: Vec<_> =
        (0..table.transforms.len()).map(|nth| format!("{key}.transforms.{nth}")).collect();
    let transforms = keys.iter().map(|key| resolved.spec(key).clone()).collect();
    let spec =
        DataSpec { dataset: resolved.spec(key).clone(), transforms, role, index: index.handle() };
    let source = resolved.library.source(&spec, index.clone(), config.limits);
    let mut pipeline =
        Pipeline::of_dataset(&source).map_err(|fault| resolved.refuse(key, &fault))?;
    keys.iter().try_for_each(|key| open(resolved, key, |plugin| pipeline.push(plugin)))?;

    // One sample, repeated: a fault in any other belongs to the step that meets it.
    let count = pipeline.description().length.min(config.train.batching().micro_batch as u64);
    let batch = pipeline.load(&Load { indices: vec![0; count as usize], ..Load::default() });
    let batch = batch.map_err(|fault| resolved.refuse(key, &fault))?;
    Ok(OpenData { spec, index, pipeline, batch })
}

/// Also gives what the metrics will be shown, if there is an evaluation set.
fn check_network(
    resolved: &Resolved,
    network: &NetworkSpec,
    train: &OpenData,
    eval: Option<&OpenData>,
) -> Result<(Arc<Layout>, Option<Batch>), Refusal> {
    // The tables of the model and the loss are named after their kinds.
    let refuse =
        |fault: Fault| resolved.refuse(fault.plugin_kind.as_deref().unwrap_or("model"), &fault);
    let config = &resolved.config;
    let mut programs = Programs::open(&resolved.library, network, config.limits).map_err(refuse)?;
    if programs.layout().objective().coupled && config.train.micro_batch.is_none() {
        let why = "this loss couples the samples of a micro-batch, so set `micro_batch`";
        return Err(resolved.source.refuse("train", why));
    }

    rehearse(&mut programs, Mode::Train, &train.batch).map_err(refuse)?;
    let evaluated = eval.map(|eval| rehearse(&mut programs, Mode::Evaluate, &eval.batch));
    let evaluated = evaluated.transpose().map_err(|mut fault| {
        fault.key = None;
        fault.message = format!("these samples do not fit the trained model: {}", fault.message);
        resolved.refuse("data.eval", &fault)
    })?;
    Ok((programs.layout().clone(), evaluated))
}

/// Plans a pass and, with zeros for the model's outputs, tries a loss in sandbox form on it.
fn rehearse(programs: &mut Programs, mode: Mode, fields: &Batch) -> Result<Batch, Fault> {
    let purpose = Purpose { mode, inputs: fields.types(), all_outputs: true, wanted: Vec::new() };
    let program = programs.get(&purpose)?;
    if let (Mode::Train, unreached @ [_, ..]) = (mode, program.plan.unreached()) {
        tracing::warn!("the loss does not depend on {unreached:?}, so they will not be trained");
    }
    let mut batch = fields.clone();
    for (name, output) in &program.outputs {
        let elements = with_dtype!(output.dtype, T => T::wrap(vec![T::default(); output.count()]));
        batch.set(name, Tensor { shape: output.shape.clone(), elements });
    }
    if program.loss == Some(Form::Sandbox) {
        programs.compute_loss(batch.clone(), mode)?;
    }
    Ok(batch)
}

impl Run {
    pub fn announce(&self, args: &Train) {
        let Schedule { batching, train_length, eval_length, .. } = &self.schedule;
        let slots = self.layout.slots().iter();
        let parameters: usize = slots
            .filter(|s| s.variable.kind == VariableKind::Parameter)
            .map(|s| s.range().len())
            .sum();
        let size = ByteSize((self.layout.state_len() * size_of::<f32>()) as u64);
        tracing::info!(
            "{parameters} parameters ({size}); {train_length} samples to train on, {eval_length} to evaluate"
        );
        let first_batch = (*train_length).min(batching.batch as u64) as usize;
        let leaves = first_batch.div_ceil(batching.micro_batch);
        tracing::info!(
            "global batch {} in {} of up to {}; cpu, {} of {}",
            batching.batch,
            counted(batching.leaves(), "micro-batch", "micro-batches"),
            batching.micro_batch,
            counted(args.ranks, "rank", "ranks"),
            counted(args.threads(), "thread", "threads"),
        );
        if args.ranks > leaves {
            let idle = counted(args.ranks - leaves, "rank", "ranks");
            tracing::warn!(
                "{idle} will be idle; a smaller train.micro_batch gives every rank work"
            );
        }
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
