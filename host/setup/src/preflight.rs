//! Opens every plugin, loads a sample and plans a step, so that bad input is found before any rank
//! starts, and is reported once.

use std::collections::HashSet;
use std::sync::Arc;

use trainer_base::ConfigError;
use trainer_checkpoint::{Adaptation, DataFingerprints, Preparation};
use trainer_config::{Switch, check_parameters};
use trainer_control::{LossFormula, RankFacts, Schedule};
use trainer_core::{Batch, DType, Description, Field, Figure, Form, Group, Key, Mode};
use trainer_executor::{Hardware, NetworkSpec, PlanKey, Plans, RunSpec, rank_facts};
use trainer_graph::{Adapters, Layout, Role, StateLayout};
use trainer_loader::{Load, Source};
use trainer_sandbox::{Binding, Digests, Sampler, Scheduler};

use crate::datasets::{OpenData, Sets, fingerprints, open_sets, repeated};
use crate::eval_order::eval_order;
use crate::identity::Identity;
use crate::memory::{Job, MemoryPlan, Ranks};
use crate::micro_batch;
use crate::observed::check_observed;
use crate::plans::open_plans;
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
    pub preparation: Preparation,
    pub adapters: Option<Adapters>,
    /// Every metric that an evaluation can report, with dummy values; `None` if that is not known.
    pub trial_metrics: Option<Vec<Figure>>,
    /// Loading one evaluation sample twice gave different results.
    pub is_evaluation_random: bool,
}

impl Run {
    pub fn adaptation(&self) -> Option<Adaptation> {
        let changing = self.state_layout.variables.iter().filter(|it| it.role != Role::Frozen);
        let added = self.layout.slots().iter().filter(|it| it.is_added);
        let added = HashSet::<_>::from_iter(added.map(|it| &it.variable.name));
        Some(Adaptation {
            adapters: self.adapters.clone()?,
            changing: changing.map(|it| it.name.clone()).filter(|it| !added.contains(it)).collect(),
        })
    }

    pub fn sampler(&self, resolved: &Resolved) -> Binding {
        resolved.sampler(self.schedule.batching, self.layout.objective())
    }

    /// The training set as its sampler sees it.
    pub fn sampler_data(&self, resolved: &Resolved) -> Description {
        sampler_data(resolved, &self.raw)
    }
}

fn sampler_data(resolved: &Resolved, raw: &Description) -> Description {
    let mut data = raw.clone();
    let hash = Field::tensor(Field::SAMPLE_HASH, DType::Int64, &[]);
    data.fields.extend(resolved.config.data.train.rescan.then_some(hash));
    data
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
    let Sets { mut train, mut eval, preparation } = open_sets(resolved, earlier)?;

    let mut batching = config.train.batching();
    if let Some(gpus) = hardware.gpus().filter(|_| config.train.is_micro_batch_open()) {
        batching = micro_batch::fit(
            resolved,
            (gpus, ranks),
            (train.pipeline.description(), train.pipeline.attributes()),
            &train.batch,
        )?;
        eval.iter_mut().chain([&mut train]).for_each(|set| set.keep_rows(batching.micro_batch));
    }
    let graph_transforms = train.graph_transforms(resolved)?;
    let data = train.pipeline.description();
    let mut network = resolved.network(
        (data.clone(), train.pipeline.attributes().clone()),
        train.batch.types(),
        hardware.gpus().is_some(),
    );
    let mut plans = open_plans(resolved, &mut network, limits)?;
    let (layout, optimizer) = (plans.layout().clone(), config.optimizer.spec());
    check_parameters(&network.layout, &optimizer, &layout)
        .map_err(|error| resolved.source.refuse_error("", &error))?;
    let state_layout = StateLayout::new(&layout, &optimizer.method);
    let job = Job {
        resolved,
        hardware: &hardware,
        layout: &layout,
        method: &optimizer.method,
        batching,
        ranks,
    };
    let mut memory = choose_savings(&job, &mut network, &mut plans, &train.batch)?;
    check_network(resolved, &mut plans, &train, eval.as_ref())?;

    let evaluated = eval.as_ref().map(|eval| (Mode::Evaluate, eval));
    let metrics = check_metrics(resolved, &mut plans, data, evaluated)?;
    let sampler = resolved.sampler(batching, layout.objective());
    let sampled = sampler_data(resolved, train.pipeline.raw_description());
    Sampler::open(&sampler, &sampled).map_err(|fault| resolved.refuse("sampler", &fault))?;
    check_observed(resolved, (sampler, &sampled), &mut plans, &train)?;
    let (groups, freezes) = config.optimizer.all_groups();
    resolved.open("scheduler", |plugin| Scheduler::open(plugin, &groups))?;

    // A loss in sandbox form is given the fields too.
    if layout.objective().form == Form::Graph {
        network.transforms = graph_transforms;
    }

    let schedule = Schedule {
        key: Key(config.seed),
        batching,
        eval_length: eval.as_ref().map_or(0, |eval| eval.pipeline.description().length),
        eval_order: eval
            .as_ref()
            .map(|eval| eval_order(eval, layout.objective(), batching))
            .unwrap_or_default(),
        eval_every_epochs: config.train.eval_every_epochs,
        eval_every_steps: config.train.eval_every_steps,
        early_stopping: config.train.early_stopping.clone(),
        groups: freezes,
        decays: config.decays().expect("a config has been checked"),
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
        optimizer: optimizer.clone(),
        leaves: schedule.batching.leaves(),
        loader_threads,
        hardware: hardware.clone(),
    };
    let rank_facts = rank_facts(&described, &layout);
    let workspaces = run_spec.hardware.gpus().map_or(Ok(0), |gpus| {
        let program = plans.get(&PlanKey::training(&train.batch, &[], &[]));
        let plan = &program.map_err(|fault| resolved.refuse_network(&fault))?.plan;
        let estimate = gpus.estimate((&layout, &run_spec.optimizer, plan));
        estimate.map(|it| it.memory.workspaces).map_err(|why| resolved.source.refuse("model", why))
    })?;
    (memory.activations, memory.recomputes) = (plans.largest_arena + workspaces, plans.recomputes);
    job.check(&memory)?;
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
        preparation,
        adapters: plans.adapters().cloned(),
        trial_metrics,
        is_evaluation_random: eval.as_ref().is_some_and(OpenData::varies),
    };
    let left_out = run.run_spec.network.transforms.len();
    let load = Load { left_out, ..repeated(0, train.batch.size) };
    let raw = (left_out > 0).then(|| train.pipeline.load(&load).ok()).flatten();
    Ok((run, raw.unwrap_or(train.batch)))
}

/// Sets how plans recompute and whether they shard. Sharding comes last, since ranks then no longer
/// hold each other's state.
fn choose_savings(
    job: &Job,
    network: &mut NetworkSpec,
    plans: &mut Plans,
    batch: &Batch,
) -> Result<MemoryPlan, ConfigError> {
    let mut adopt = |memory: &MemoryPlan, plans: &mut Plans| {
        network.options.recompute_above = job.recompute_above(memory);
        network.options.is_sharded = memory.is_sharded;
        plans.amend(network);
    };
    let (whole, setting) = (job.memory(false), job.resolved.config.train.shard);
    adopt(&whole, plans);
    // A plan that cannot be made is reported by the checks that follow.
    let mut fits = |room: usize| {
        room > 0
            && plans
                .get(&PlanKey::training(batch, &[], &[]))
                .map_or(true, |it| it.plan.arena_bytes() <= room)
    };
    let memory = match setting {
        _ if !job.ranks.may_shard(setting) => whole,
        Switch::Auto(_) if fits(job.room_beside(&whole)) => whole,
        _ => job.memory(true),
    };
    if memory.is_sharded {
        adopt(&memory, plans);
    }
    job.check(&memory).map(|()| memory)
}
