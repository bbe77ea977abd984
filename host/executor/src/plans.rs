//! Builds a plan from the model's and loss's graphs. Plans are cached.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::CACHED_PLANS;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::graph::{CheckedGraph, Node};
use trainer_core::{Batch, DType, Error, Form, Key, LossValue, Mode, Named, TensorType, find};
use trainer_graph::{
    Adapters, Layout, LossSource, Plan, PlanCache, PlanOptions, PlanRequest, check_objective,
};
use trainer_sandbox::{Binding, Kind, Model, Restartable};

use crate::library::Library;
use crate::loss::LossRunner;
use crate::run_spec::NetworkSpec;
use crate::transforms::Transforms;
use crate::whole_batch;

/// All that a plan depends on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PlanKey {
    pub mode: Mode,
    pub inputs: Named<TensorType>,
    /// Metrics need every output of the model.
    pub all_outputs: bool,
    /// Tensors that a sampler asked for. Those that are outputs are read back.
    pub wanted: Vec<String>,
    /// The groups of parameters that get no gradient.
    pub frozen: Vec<usize>,
}

impl PlanKey {
    /// With every output read back, and nothing frozen: the most that a mode can need.
    pub fn whole(mode: Mode, fields: &Batch) -> Self {
        Self { mode, all_outputs: true, ..Self::training(fields, &[], &[]) }
    }

    pub fn training(fields: &Batch, frozen: &[usize], wanted: &[String]) -> Self {
        let (wanted, frozen) = (wanted.into(), frozen.into());
        Self { mode: Mode::Train, inputs: fields.types(), all_outputs: false, wanted, frozen }
    }

    pub(crate) fn evaluation(fields: &Batch, wanted: &[String]) -> Self {
        Self { mode: Mode::Evaluate, ..Self::training(fields, &[], wanted) }
    }
}

pub struct StepPlan {
    pub plan: Plan,
    pub mode: Mode,
    /// The outputs to read back after the forward pass.
    pub fetch: Vec<String>,
    pub outputs: Named<TensorType>,
    /// The fields that the model reads.
    pub reads: Vec<String>,
    /// Which form of loss takes part, if any.
    pub loss: Option<Form>,
}

pub enum ModelSource {
    Plugin(Restartable<Model>),
    /// The same for every mode.
    Graph(CheckedGraph),
}

pub enum Criterion {
    Plugin(Box<Restartable<LossRunner>>, Box<Binding>),
    /// For a model that runs by itself: a loss in sandbox form whose totals and gradients are zero.
    Zero,
}

struct Planner {
    transforms: Transforms,
    model: ModelSource,
    adapters: Option<Adapters>,
    criterion: Criterion,
    layout: Arc<Layout>,
    limits: Limits,
    options: PlanOptions,
    /// The float outputs of the training graphs so far.
    learned: BTreeSet<String>,
}

pub struct Plans {
    planner: Planner,
    cache: PlanCache<PlanKey, Rc<StepPlan>>,
    /// The largest of any plan so far.
    pub largest_arena: usize,
    /// Whether any does.
    pub recomputes: bool,
}

impl Plans {
    pub fn new(model: ModelSource, criterion: Criterion, layout: Layout, limits: Limits) -> Self {
        let (layout, options) = (Arc::new(layout), PlanOptions::default());
        let planner = Planner {
            transforms: Transforms::default(),
            model,
            adapters: None,
            criterion,
            layout,
            limits,
            options,
            learned: BTreeSet::new(),
        };
        Self { planner, cache: PlanCache::new(CACHED_PLANS), largest_arena: 0, recomputes: false }
    }

    /// For a run's model and loss.
    pub fn open(library: &Library, spec: &NetworkSpec, limits: Limits) -> Result<Self, Fault> {
        let (model_binding, loss_binding) = (library.bind(&spec.model), library.bind(&spec.loss));
        let mut model = Model::open(&model_binding, &spec.data)?;
        let loss = LossRunner::open(&loss_binding, &spec.data, limits)?;
        let mut objective = loss.objective.clone();
        // It runs between the passes, whatever its own form.
        if objective.is_whole_batch() {
            objective.form = Form::Sandbox;
        }
        let mut graph = model.build(Mode::Train, spec.first_inputs.clone())?;
        let adapters = spec.lora.as_ref().map(|lora| Adapters::find(&graph, lora));
        let adapters = adapters.transpose().map_err(cannot_adapt)?;
        if let Some(adapters) = &adapters {
            graph = adapters.apply(&graph, true).map_err(cannot_adapt)?;
        }
        check_objective(&objective).map_err(|error| loss.loss.broke_contract(error))?;
        let layout = Layout::with(&graph, &objective, &spec.layout);
        let layout = layout.map_err(|error| match error.key {
            Some(_) => cannot_adapt(error),
            None => model.broke_contract(error),
        })?;
        let data = spec.data.clone();
        let model = Restartable::new(Some(model), move || Model::open(&model_binding, &data));
        let (binding, data) = (loss_binding.clone(), spec.data.clone());
        let loss = Restartable::new(Some(loss), move || LossRunner::open(&binding, &data, limits));
        let criterion = Criterion::Plugin(loss.into(), loss_binding.into());
        let mut plans = Self::new(ModelSource::Plugin(model), criterion, layout, limits);
        (plans.planner.options, plans.planner.adapters) = (spec.options.clone(), adapters);
        plans.planner.transforms = Transforms::new(library, &spec.transforms);
        Ok(plans)
    }

    /// Takes on the stored types and the options that `spec` has been given since it was opened.
    pub fn amend(&mut self, spec: &NetworkSpec) {
        Arc::make_mut(&mut self.planner.layout).place_variables(&spec.layout.stored);
        (self.planner.options, self.cache) = (spec.options.clone(), PlanCache::new(CACHED_PLANS));
        (self.largest_arena, self.recomputes) = (0, false);
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.planner.layout
    }

    pub fn adapters(&self) -> Option<&Adapters> {
        self.planner.adapters.as_ref()
    }

    pub fn get(&mut self, key: &PlanKey) -> Result<Rc<StepPlan>, Fault> {
        let step = self.cache.get_or_try_insert(key, || self.planner.plan(key).map(Rc::new))?;
        self.largest_arena = self.largest_arena.max(step.plan.arena_bytes());
        self.recomputes |= step.plan.recomputes();
        Ok(step.clone())
    }

    pub fn is_loss_sandboxed(&self) -> bool {
        !matches!(&self.planner.criterion, Criterion::Plugin(_, binding) if binding.python.is_some())
    }

    /// Those of a batch's fields and outputs that a loss in sandbox form reads.
    pub(crate) fn for_loss(&mut self, mut batch: Batch) -> Result<Batch, Fault> {
        if let Criterion::Plugin(loss, _) = &mut self.planner.criterion {
            let read = loss.call(|loss| loss.reads(batch.types()))?;
            batch.tensors.retain(|(name, _)| read.contains(name));
        }
        Ok(batch)
    }

    /// Runs a loss in sandbox form. It has every total of the layout.
    pub fn compute_loss(&mut self, batch: Batch, key: Key, mode: Mode) -> Result<LossValue, Fault> {
        let Planner { layout, criterion, learned, .. } = &mut self.planner;
        let names = layout.total_names();
        let Criterion::Plugin(runner, _) = criterion else {
            let totals = names.iter().map(|name| (name.clone(), 0.0)).collect();
            return Ok(LossValue { totals, ..LossValue::default() });
        };
        let is_wanted = |name: &&String| {
            mode == Mode::Train && batch.tensor(name).is_ok_and(|it| it.count() > 0)
        };
        let (learned, samples) =
            (Vec::from_iter(learned.iter().filter(is_wanted).cloned()), batch.size);
        runner.call(|runner| {
            let mut value = runner.evaluate(batch, key, &learned)?;
            if let Some(name) = names.iter().find(|name| find(&value.totals, name).is_err()) {
                return Err(runner.loss.broke_contract(format_args!("it gave no total `{name}`")));
            }
            whole_batch::weigh(&mut value, layout.objective(), samples);
            Ok(value)
        })
    }

    pub(crate) fn blame_loss(&self, error: Error) -> Fault {
        match &self.planner.criterion {
            Criterion::Plugin(_, binding) => binding.broke_contract(Kind::Loss, error),
            _ => Fault::new(FaultKind::Contract, error),
        }
    }
}

impl Planner {
    fn plan(&mut self, key: &PlanKey) -> Result<StepPlan, Fault> {
        let (transforms, inputs) = match key.mode {
            Mode::Train => self.transforms.graphs(&key.inputs)?,
            _ => (Vec::new(), key.inputs.clone()),
        };
        let mut model = match &mut self.model {
            ModelSource::Plugin(model) => model.call(|it| it.build(key.mode, inputs))?,
            ModelSource::Graph(graph) => graph.clone(),
        };
        if let Some(adapters) = &self.adapters {
            model = adapters.apply(&model, key.mode == Mode::Train).map_err(cannot_adapt)?;
        }
        let is_learned =
            |(_, it): &(_, TensorType)| key.mode == Mode::Train && it.dtype == DType::Float32;
        self.learned
            .extend(model.output_types().into_iter().filter(is_learned).map(|(name, _)| name));
        let form = (key.mode != Mode::Predict).then_some(self.layout.objective().form);
        let loss_graph = match (form, &mut self.criterion) {
            (Some(Form::Graph), Criterion::Plugin(loss, _)) => {
                Some(loss.call(|it| it.loss.build(loss_inputs(&model)))?)
            }

            _ => None,
        };

        let names = |graph: &CheckedGraph| graph.output_types().into_iter().map(|(name, _)| name);
        let all_outputs = key.all_outputs || form == Some(Form::Sandbox);
        let mut fetch: Vec<_> =
            names(&model).filter(|name| all_outputs || key.wanted.contains(name)).collect();
        fetch.extend(loss_graph.iter().flat_map(names).filter(|name| key.wanted.contains(name)));

        let plan = Plan::new(&PlanRequest {
            layout: &self.layout,
            transforms: &transforms,
            model: &model,
            loss: match (&loss_graph, form) {
                (Some(graph), _) => LossSource::Graph(graph),
                (None, Some(_)) => LossSource::Sandbox,
                (None, None) => LossSource::None,
            },
            backward: key.mode == Mode::Train,
            frozen: &key.frozen,
            fetch: &fetch,
            max_bytes: self.limits.plan_bytes(),
            options: &self.options,
        });
        let plan = plan.map_err(|error| {
            let what = match self.criterion {
                Criterion::Plugin(..) => "the model and loss",
                _ => "its graph",
            };
            Fault::new(FaultKind::Contract, format_args!("{what} cannot be run: {error}"))
        })?;
        let reads =
            model.graph().nodes.iter().filter_map(|it| {
                if let Node::Input(name) = it { Some(name.clone()) } else { None }
            });
        Ok(StepPlan {
            plan,
            mode: key.mode,
            fetch,
            outputs: model.output_types(),
            reads: reads.collect(),
            loss: form,
        })
    }
}

fn cannot_adapt(Error { message, key }: Error) -> Fault {
    let mut fault = Fault::new(FaultKind::Contract, message);
    fault.key = key.or_else(|| Some("lora".into()));
    fault
}

/// The model's outputs, and the fields that they do not hide.
fn loss_inputs(model: &CheckedGraph) -> Named<TensorType> {
    let outputs = model.output_types();
    let is_visible = |(field, _): &&(String, _)| outputs.iter().all(|(output, _)| output != field);
    let fields: Vec<_> = model.inputs().iter().filter(is_visible).cloned().collect();
    [outputs, fields].concat()
}
