//! A model and a loss, each run by itself through the executor, on the CPU.

use std::collections::HashSet;

use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::graph::{CheckedGraph, Init, Node, Variable, VariableKind};
use trainer_core::op::Op;
use trainer_core::{
    Batch, DType, Description, Error, Form, Gradient, LossValue, Mode, Objective, Tensor,
};
use trainer_cpu::Cpu;
use trainer_executor::state::HostState;
use trainer_executor::{
    Criterion, Executor, Input, ModelSource, Plans, TrainOptions, cannot_start, on_device,
};
use trainer_graph::{Device, Layout, OptimizerSpec, StateLayout, read_variables};
use trainer_sandbox::{Binding, Loss, Model, Restartable};

use super::harness::Harness;

/// A model with its initial weights.
pub struct Network {
    pub executor: Executor<Cpu>,
    /// The outputs that training can change.
    pub learned: Vec<String>,
}

impl Network {
    /// `first` is the micro-batch whose training graph says which variables there are.
    pub fn open(harness: &Harness, data: &Description, first: &Batch) -> Result<Self, Fault> {
        let (binding, data, limits) =
            (harness.resolved.bind("model"), data.clone(), harness.limits());
        let mut model = Model::open(&binding, &data)?;
        let graph = model.build(Mode::Train, first.types())?;
        let layout = Layout::new(&graph, &Objective::new(Form::Sandbox).term("loss", 1.0, "count"))
            .and_then(|layout| layout.check_size(limits.plan_bytes()).map(|()| layout))
            .map_err(|error| model.broke_contract(error))?;
        let state =
            HostState::new(&StateLayout::new(&layout, &OptimizerSpec::PLAIN.method), &limits);
        let state = state.map_err(cannot_start)?;
        state.initialize((&layout, harness.seed(), Some(&binding)), &HashSet::new(), |_| true)?;
        let model = Restartable::new(Some(model), move || Model::open(&binding, &data));
        let plans = Plans::new(ModelSource::Plugin(model), Criterion::Zero, layout, limits);
        let mut executor = Executor::on_cpu(plans)?;
        state.load_into(&mut executor.device).map_err(on_device)?;
        Ok(Self { executor, learned: learned_outputs(&graph) })
    }

    /// Multiplies the parameters, so that the outputs are as far from 0 as a trained model's.
    pub fn magnify(&mut self, factor: f32) -> Result<(), Error> {
        let (device, layout) = (&mut self.executor.device, self.executor.plans.layout());
        let mut variables = read_variables(device, layout)?;
        for parameter in layout.parameters() {
            let values = &mut variables[layout.slots()[parameter.slot].range()];
            values.iter_mut().for_each(|value| *value *= factor);
        }
        device.set_variables(&variables)
    }

    /// The fields, with the model's outputs among them.
    pub fn run(&mut self, mode: Mode, fields: &Batch) -> Result<Batch, Fault> {
        let (executor, input) = (&mut self.executor, Input::standalone(fields.clone()));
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

/// A loss of either form, as if it were in sandbox form.
pub struct LossRunner {
    pub loss: Loss,
    pub objective: Objective,
    limits: Limits,
}

impl LossRunner {
    pub fn open(binding: &Binding, data: &Description, limits: Limits) -> Result<Self, Fault> {
        Loss::open(binding, data).map(|(loss, objective)| Self { loss, objective, limits })
    }

    /// Its value on a batch with a model's outputs, and its gradients for those in `learned`.
    pub fn evaluate(&mut self, batch: &Batch, learned: &[String]) -> Result<LossValue, Fault> {
        if self.objective.form == Form::Sandbox {
            return self.loss.compute(batch.clone(), !learned.is_empty());
        }
        let graph = self.loss.build(batch.types())?;
        let value = || {
            let mut value = self.value(&graph, batch)?;
            for term in self.objective.terms.iter().filter(|_| !learned.is_empty()) {
                let alone = Objective::new(Form::Graph).term(&term.name, 1.0, &term.per);
                value.gradients.extend(self.gradients(&graph, &alone, batch, learned)?);
            }
            Ok(value)
        };
        value().map_err(|fault: Fault| self.loss.broke_contract(&fault.message))
    }

    fn value(&self, graph: &CheckedGraph, batch: &Batch) -> Result<LossValue, Fault> {
        let mut executor = self.executor(graph, &self.objective, batch, &[])?;
        let names = executor.plans.layout().total_names().to_vec();
        let outputs = graph.output_types().into_iter().map(|(name, _)| name);
        let wanted: Vec<_> = outputs.filter(|name| !names.contains(name)).collect();
        let output = executor.score_step(Input::standalone(batch.clone()), &wanted, &drop)?;
        let per_sample = output.batch.tensors.into_iter().filter(|(name, _)| wanted.contains(name));
        let totals = names.into_iter().zip(output.pass.totals).collect();
        Ok(LossValue { totals, per_sample: per_sample.collect(), ..LossValue::default() })
    }

    /// Those of the objective's only term.
    fn gradients(
        &self,
        graph: &CheckedGraph,
        objective: &Objective,
        batch: &Batch,
        learned: &[String],
    ) -> Result<Vec<Gradient>, Fault> {
        let mut executor = self.executor(graph, objective, batch, learned)?;
        let (layout, input) = (executor.plans.layout().clone(), Input::standalone(batch.clone()));
        let mut grads = vec![0.0; layout.grad_len()];
        executor.train_step(vec![input], TrainOptions::default(), &mut grads, &drop)?;
        let grads = &grads[layout.gradients()[0].offset..];
        let gradients = learned.iter().cloned().zip(layout.slots()).map(|(output, slot)| {
            let tensor = Tensor::new(slot.variable.shape.clone(), grads[slot.range()].to_vec())?;
            Ok(Gradient { term: objective.terms[0].name.clone(), output, tensor })
        });
        gradients.collect::<Result<_, _>>().map_err(invalid)
    }

    /// The graph, behind a model whose parameters are the `learned` outputs themselves.
    fn executor(
        &self,
        graph: &CheckedGraph,
        objective: &Objective,
        batch: &Batch,
        learned: &[String],
    ) -> Result<Executor<Cpu>, Fault> {
        let (model, variables) = outputs_as_parameters(batch, learned).map_err(invalid)?;
        let layout = Layout::new(&model, objective).map_err(invalid)?;
        let (model, loss) = (ModelSource::Graph(model), Criterion::Graph(graph.clone()));
        let mut executor = Executor::on_cpu(Plans::new(model, loss, layout, self.limits))?;
        executor.device.set_variables(&variables).map_err(on_device).map(|()| executor)
    }
}

fn outputs_as_parameters(
    batch: &Batch,
    names: &[String],
) -> Result<(CheckedGraph, Vec<f32>), Error> {
    let (mut model, mut variables) = (CheckedGraph::new(batch.types()), Vec::new());
    for name in names {
        let (tensor, kind) = (batch.tensor(name)?, VariableKind::Parameter);
        let (shape, init) = (tensor.shape.clone(), Init::Constant(0.0));
        let id = model.push(Node::Variable(Variable { name: name.clone(), kind, shape, init }))?;
        model.set_output(name, id)?;
        variables.extend(tensor.values::<f32>()?);
    }
    Ok((model, variables))
}

fn invalid(error: Error) -> Fault {
    Fault::new(FaultKind::Contract, error)
}
