//! A model, run by itself through the executor, on the CPU.

use std::collections::HashSet;

use trainer_base::Fault;
use trainer_core::graph::{CheckedGraph, Node, VariableKind};
use trainer_core::op::Op;
use trainer_core::{Batch, DType, Error, Form, Key, Mode, Named, Objective, Tensor};
use trainer_cpu::Cpu;
use trainer_executor::state::HostState;
use trainer_executor::{
    Criterion, Executor, Input, ModelSource, PlanKey, Plans, TrainOptions, cannot_start, on_device,
};
use trainer_graph::{Device, Layout, OptimizerSpec, StateLayout, read_variables};
use trainer_loader::Pipeline;
use trainer_sandbox::{Binding, Model, Restartable};
use trainer_setup::load_weights;

use crate::failure::Failure;
use crate::harness::Harness;

/// A model with its initial weights.
pub struct Network {
    pub executor: Executor<Cpu>,
    /// The outputs that training can change.
    pub learned: Vec<String>,
}

impl Network {
    /// The model's table, with the attributes of the fields that reach it.
    pub fn binding(harness: &Harness, training: &Pipeline) -> Binding {
        Binding { fields: training.attributes().clone(), ..harness.bind("model") }
    }

    /// `first` is the micro-batch whose training graph says which variables there are.
    pub fn open(harness: &Harness, training: &Pipeline, first: &Batch) -> Result<Self, Fault> {
        Self::open_with(harness, training, first, |_, _| Ok(HashSet::new()))
    }

    /// With the config's starting weights, if the harness loads them.
    pub fn pretrained(
        harness: &Harness,
        training: &Pipeline,
        first: &Batch,
    ) -> Result<Self, Failure> {
        Self::open_with(harness, training, first, |layout, state| match harness.loads_weights {
            true => load_weights(&harness.resolved, layout, state).map_err(Failure::BadInput),
            false => Ok(HashSet::new()),
        })
    }

    /// `load` gives the names of the variables that it has set.
    fn open_with<E: From<Fault>>(
        harness: &Harness,
        training: &Pipeline,
        first: &Batch,
        load: impl FnOnce(&Layout, &HostState) -> Result<HashSet<String>, E>,
    ) -> Result<Self, E> {
        let (binding, data) = (Self::binding(harness, training), training.description().clone());
        let limits = harness.limits();
        let mut model = Model::open(&binding, &data)?;
        let graph = model.build(Mode::Train, first.types())?;
        let layout = Layout::new(&graph, &Objective::new(Form::Sandbox).term("loss", 1.0, "count"))
            .and_then(|layout| layout.check_size(limits.plan_bytes()).map(|()| layout))
            .map_err(|error| model.broke_contract(error))?;
        let state =
            HostState::new(&StateLayout::new(&layout, &OptimizerSpec::PLAIN.method), &limits);
        let state = state.map_err(cannot_start)?;
        let loaded = load(&layout, &state)?;
        let start = (&layout, harness.seed(), Some(&binding));
        state.initialize(start, &loaded, |_| true)?;
        let model = Restartable::new(Some(model), move || Model::open(&binding, &data));
        let plans = Plans::new(ModelSource::Plugin(model), Criterion::Zero, layout, limits);
        let mut executor = Executor::on_cpu(plans)?;
        state.load_into(&mut executor.device).map_err(on_device)?;
        Ok(Self { executor, learned: learned_outputs(&graph) })
    }

    fn change_parameters(&mut self, mut change: impl FnMut(&mut [f32])) -> Result<(), Error> {
        let (device, layout) = (&mut self.executor.device, self.executor.plans.layout());
        let mut variables = read_variables(device, layout)?;
        for parameter in layout.parameters() {
            change(&mut variables[layout.slots()[parameter.slot].range()]);
        }
        device.set_variables(&variables)
    }

    /// Multiplies the parameters, so that the outputs are as far from 0 as a trained model's.
    pub fn magnify(&mut self, factor: f32) -> Result<(), Error> {
        self.change_parameters(|values| values.iter_mut().for_each(|value| *value *= factor))
    }

    /// Moves the parameters that start at 0, as training will. Until then they hide what lies behind.
    pub fn move_off_zero(&mut self) -> Result<(), Error> {
        let mut random = Key(0).stream();
        self.change_parameters(|values| {
            if values.iter().all(|value| *value == 0.0) {
                values.fill_with(|| 0.1 * random.normal());
            }
        })
    }

    /// The parameters, by name.
    pub fn parameters(&mut self) -> Result<Named<Tensor>, Error> {
        let (device, layout) = (&mut self.executor.device, self.executor.plans.layout());
        let variables = read_variables(device, layout)?;
        let slots = layout.parameters().iter().map(|parameter| &layout.slots()[parameter.slot]);
        let named = slots.map(|slot| {
            let tensor = Tensor::new(&*slot.variable.shape, variables[slot.range()].to_vec())?;
            Ok((slot.variable.name.clone(), tensor))
        });
        named.collect()
    }

    /// The fields, with the model's outputs among them.
    pub fn run(&mut self, mode: Mode, fields: &Batch) -> Result<Batch, Fault> {
        self.run_with_key(mode, fields, Key(0))
    }

    /// The outputs alone.
    pub fn outputs(
        &mut self,
        mode: Mode,
        fields: &Batch,
        key: Key,
    ) -> Result<Named<Tensor>, Fault> {
        let mut all = self.run_with_key(mode, fields, key)?.tensors;
        let program = self.executor.plans.get(&PlanKey::whole(mode, fields))?;
        all.retain(|(name, _)| program.outputs.iter().any(|(output, _)| output == name));
        Ok(all)
    }

    fn run_with_key(&mut self, mode: Mode, fields: &Batch, key: Key) -> Result<Batch, Fault> {
        let (executor, input) =
            (&mut self.executor, Input { key, ..Input::standalone(fields.clone()) });
        let output = match mode {
            Mode::Train => {
                let mut grads = vec![0.0; executor.plans.layout().grad_len()];
                executor.train_step(vec![input], TrainOptions::default(), &mut grads, &drop)
            }
            Mode::Evaluate => executor.eval_step(input, &drop),
            Mode::Predict => executor.predict_step(input, &drop),
        };
        output.map(|output| output.batch)
    }
}

fn learned_outputs(graph: &CheckedGraph) -> Vec<String> {
    let mut learned = HashSet::new();
    for (id, node) in graph.graph().nodes.iter().enumerate() {
        let is_learned = match node {
            Node::Variable(variable) => variable.kind == VariableKind::Parameter,
            Node::Operation(it) => {
                it.op != Op::StopGradient && it.inputs.iter().any(|input| learned.contains(input))
            }
            _ => false,
        };
        if is_learned && graph.types()[id].dtype == DType::Float32 {
            learned.insert(id);
        }
    }
    let outputs = graph.graph().outputs.iter().filter(|(_, id)| learned.contains(id));
    outputs.map(|(name, _)| name.clone()).collect()
}
