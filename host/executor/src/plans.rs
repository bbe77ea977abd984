//! Builds a plan from the model's and loss's graphs. Plans are cached.

use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::CACHED_PLANS;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::graph::CheckedGraph;
use trainer_core::{Batch, Error, Form, LossValue, Mode, Named, TensorType};
use trainer_graph::{
    Layout, LossSource, Plan, PlanCache, PlanOptions, PlanRequest, check_objective,
};
use trainer_sandbox::{Binding, Kind, Loss, Model, Restartable};

use crate::library::Library;
use crate::run_spec::NetworkSpec;
use crate::transforms::Transforms;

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
    /// Which form of loss takes part, if any.
    pub loss: Option<Form>,
}

pub enum ModelSource {
    Plugin(Restartable<Model>),
    /// The same for every mode.
    Graph(CheckedGraph),
}

pub enum Criterion {
    Plugin(Restartable<Loss>, Box<Binding>),
    Graph(CheckedGraph),
    /// For a model that runs by itself: a loss in sandbox form whose totals and gradients are zero.
    Zero,
}

struct Planner {
    transforms: Transforms,
    model: ModelSource,
    criterion: Criterion,
    layout: Arc<Layout>,
    limits: Limits,
    options: PlanOptions,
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
            criterion,
            layout,
            limits,
            options,
        };
        Self { planner, cache: PlanCache::new(CACHED_PLANS), largest_arena: 0, recomputes: false }
    }

    /// For a run's model and loss.
    pub fn open(library: &Library, spec: &NetworkSpec, limits: Limits) -> Result<Self, Fault> {
        let (model_binding, loss_binding) = (library.bind(&spec.model), library.bind(&spec.loss));
        let mut model = Model::open(&model_binding, &spec.data)?;
        let (loss, objective) = Loss::open(&loss_binding, &spec.data)?;
        let graph = model.build(Mode::Train, spec.first_inputs.clone())?;
        check_objective(&objective).map_err(|error| loss.broke_contract(error))?;
        let layout = Layout::with(&graph, &objective, &spec.layout);
        let layout = layout.map_err(|error| model.broke_contract(error))?;
        let data = spec.data.clone();
        let model = Restartable::new(Some(model), move || Model::open(&model_binding, &data));
        let (binding, data) = (loss_binding.clone(), spec.data.clone());
        let loss = Restartable::new(Some(loss), move || Ok(Loss::open(&binding, &data)?.0));
        let criterion = Criterion::Plugin(loss, loss_binding.into());
        let mut plans = Self::new(ModelSource::Plugin(model), criterion, layout, limits);
        plans.planner.options = spec.options.clone();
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

    pub fn get(&mut self, key: &PlanKey) -> Result<Rc<StepPlan>, Fault> {
        let step = self.cache.get_or_try_insert(key, || self.planner.plan(key).map(Rc::new))?;
        self.largest_arena = self.largest_arena.max(step.plan.arena_bytes());
        self.recomputes |= step.plan.recomputes();
        Ok(step.clone())
    }

    /// Runs a loss in sandbox form. Its totals come back in the layout's order.
    pub fn compute_loss(
        &mut self,
        batch: Batch,
        mode: Mode,
    ) -> Result<(LossValue, Vec<f32>), Fault> {
        let names = self.planner.layout.total_names();
        let Criterion::Plugin(loss, _) = &mut self.planner.criterion else {
            let totals = names.iter().map(|name| (name.clone(), 0.0)).collect();
            return Ok((LossValue { totals, ..LossValue::default() }, vec![0.0; names.len()]));
        };
        loss.call(|loss| {
            let value = loss.compute(batch, mode == Mode::Train)?;
            let totals = names.iter().map(|name| {
                let total = trainer_core::find(&value.totals, name).copied();
                total.map_err(|_| loss.broke_contract(format_args!("it gave no total `{name}`")))
            });
            let totals = totals.collect::<Result<_, _>>()?;
            Ok((value, totals))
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
        let model = match &mut self.model {
            ModelSource::Plugin(model) => model.call(|it| it.build(key.mode, inputs))?,
            ModelSource::Graph(graph) => graph.clone(),
        };
        let form = (key.mode != Mode::Predict).then_some(self.layout.objective().form);
        let loss_graph = match (form, &mut self.criterion) {
            (Some(Form::Graph), Criterion::Plugin(loss, _)) => {
                Some(loss.call(|loss| loss.build(loss_inputs(&model)))?)
            }
            (Some(Form::Graph), Criterion::Graph(graph)) => Some(graph.clone()),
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
        Ok(StepPlan { plan, mode: key.mode, fetch, outputs: model.output_types(), loss: form })
    }
}

/// The model's outputs, and the fields that they do not hide.
fn loss_inputs(model: &CheckedGraph) -> Named<TensorType> {
    let outputs = model.output_types();
    let is_visible = |(field, _): &&(String, _)| outputs.iter().all(|(output, _)| output != field);
    let fields: Vec<_> = model.inputs().iter().filter(is_visible).cloned().collect();
    [outputs, fields].concat()
}
