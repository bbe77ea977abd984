//! Asks the model and the loss for their graphs, and keeps the plans made from them.

use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::limits::CACHED_PLANS;
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::graph::CheckedGraph;
use trainer_core::{Batch, Error, Form, LossValue, Mode, Named, TensorType};
use trainer_graph::{Layout, LossSource, Plan, PlanCache, PlanRequest};
use trainer_sandbox::{Binding, Kind, Loss, Model, Restartable};

use crate::library::Library;
use crate::run_spec::NetworkSpec;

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
        let (wanted, frozen) = Default::default();
        Self { mode, inputs: fields.types(), all_outputs: true, wanted, frozen }
    }
}

pub struct StepPlan {
    pub plan: Plan,
    /// The outputs to read back after the forward pass.
    pub fetch: Vec<String>,
    pub outputs: Named<TensorType>,
    /// Which form of loss takes part, if any.
    pub loss: Option<Form>,
}

/// The two plugins that write graphs.
struct GraphBuilders {
    model: Restartable<Model>,
    loss: Restartable<Loss>,
    loss_binding: Binding,
    layout: Arc<Layout>,
    limits: Limits,
}

pub struct Plans {
    builders: GraphBuilders,
    cache: PlanCache<PlanKey, Rc<StepPlan>>,
    /// Of any plan so far.
    pub largest_arena: usize,
}

impl Plans {
    pub fn open(library: &Library, spec: &NetworkSpec, limits: Limits) -> Result<Self, Fault> {
        let (model_binding, loss_binding) = (library.bind(&spec.model), library.bind(&spec.loss));
        let mut model = Model::open(&model_binding, &spec.data)?;
        let (loss, objective) = Loss::open(&loss_binding, &spec.data)?;
        let graph = model.build(Mode::Train, spec.first_inputs.clone())?;
        let mut layout =
            Layout::new(&graph, &objective).map_err(|error| loss.broke_contract(error))?;
        layout.assign_groups(&spec.groups);
        if let Some(momentum) = spec.average {
            layout.add_averages(momentum).map_err(|error| model.broke_contract(error))?;
        }
        layout.check_size(limits.plan_bytes()).map_err(|error| model.broke_contract(error))?;
        let data = spec.data.clone();
        let model = Restartable::new(Some(model), move || Model::open(&model_binding, &data));
        let (binding, data) = (loss_binding.clone(), spec.data.clone());
        let loss = Restartable::new(Some(loss), move || Ok(Loss::open(&binding, &data)?.0));
        let builders =
            GraphBuilders { model, loss, loss_binding, layout: Arc::new(layout), limits };
        Ok(Self { builders, cache: PlanCache::new(CACHED_PLANS), largest_arena: 0 })
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.builders.layout
    }

    pub fn get(&mut self, plan_key: &PlanKey) -> Result<Rc<StepPlan>, Fault> {
        let write = || self.builders.write(plan_key).map(Rc::new);
        let program = self.cache.get_or_try_insert(plan_key, write)?;
        self.largest_arena = self.largest_arena.max(program.plan.arena_bytes());
        Ok(program.clone())
    }

    /// Runs a loss in sandbox form. Its totals come back in the layout's order.
    pub fn compute_loss(
        &mut self,
        batch: Batch,
        mode: Mode,
    ) -> Result<(LossValue, Vec<f32>), Fault> {
        let GraphBuilders { loss, layout, .. } = &mut self.builders;
        loss.call(|loss| {
            let value = loss.compute(batch, mode == Mode::Train)?;
            let totals = layout.total_names().iter().map(|name| {
                let total = trainer_core::find(&value.totals, name).copied();
                total.map_err(|_| loss.broke_contract(format_args!("it gave no total `{name}`")))
            });
            let totals = totals.collect::<Result<_, _>>()?;
            Ok((value, totals))
        })
    }

    pub fn blame_loss(&self, error: Error) -> Fault {
        self.builders.loss_binding.broke_contract(Kind::Loss, error)
    }
}

impl GraphBuilders {
    fn write(&mut self, plan_key: &PlanKey) -> Result<StepPlan, Fault> {
        let model = self.model.call(|model| model.build(plan_key.mode, plan_key.inputs.clone()))?;
        let form = (plan_key.mode != Mode::Predict).then_some(self.layout.objective().form);
        let loss_graph = match form {
            Some(Form::Graph) => Some(self.loss.call(|loss| loss.build(loss_inputs(&model)))?),
            _ => None,
        };

        let names = |graph: &CheckedGraph| graph.output_types().into_iter().map(|(name, _)| name);
        let all_outputs = plan_key.all_outputs || form == Some(Form::Sandbox);
        let mut fetch: Vec<_> =
            names(&model).filter(|name| all_outputs || plan_key.wanted.contains(name)).collect();
        fetch.extend(
            loss_graph.iter().flat_map(names).filter(|name| plan_key.wanted.contains(name)),
        );

        let plan = Plan::new(&PlanRequest {
            layout: &self.layout,
            model: &model,
            loss: match (&loss_graph, form) {
                (Some(graph), _) => LossSource::Graph(graph),
                (None, Some(_)) => LossSource::Sandbox,
                (None, None) => LossSource::None,
            },
            backward: plan_key.mode == Mode::Train,
            frozen: &plan_key.frozen,
            fetch: &fetch,
            max_bytes: self.limits.plan_bytes(),
        });
        let plan = plan.map_err(|error| {
            Fault::new(
                FaultKind::Contract,
                format_args!("the model and loss cannot be run: {error}"),
            )
        })?;
        Ok(StepPlan { plan, fetch, outputs: model.output_types(), loss: form })
    }
}

/// The model's outputs, and the fields that they do not hide.
fn loss_inputs(model: &CheckedGraph) -> Named<TensorType> {
    let outputs = model.output_types();
    let is_visible = |(field, _): &&(String, _)| outputs.iter().all(|(output, _)| output != field);
    let fields: Vec<_> = model.inputs().iter().filter(is_visible).cloned().collect();
    [outputs, fields].concat()
}
