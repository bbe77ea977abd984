//! A model and a loss, each run by itself on the processor.

use std::collections::HashSet;
use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_base::{Fault, Limits};
use trainer_core::graph::{CheckedGraph, Init, Node, Variable, VariableKind};
use trainer_core::op::Op;
use trainer_core::{
    Batch, DType, Description, Error, Form, Gradient, Key, LossValue, Mode, Objective, Tensor,
};
use trainer_cpu::Cpu;
use trainer_graph::{Device, Layout, LossSource, OptimizerSpec, Plan, PlanRequest};
use trainer_sandbox::{Binding, Loss, Model};

use super::harness::Harness;

/// A model with its first weights.
pub struct Network {
    model: Model,
    pub layout: Arc<Layout>,
    cpu: Cpu,
    limits: Limits,
    /// The outputs that training can change.
    pub learned: Vec<String>,
}

impl Network {
    /// `first` is the micro-batch whose training graph says which variables there are.
    pub fn open(harness: &Harness, data: &Description, first: &Batch) -> Result<Self, Fault> {
        let (mut model, limits) =
            (Model::open(&harness.resolved.bind("model"), data)?, harness.limits());
        let graph = model.build(Mode::Train, first.types())?;
        let objective = Objective::new(Form::Sandbox).term("loss", 1.0, "count");
        let prepare = || {
            let layout = Arc::new(Layout::new(&graph, &objective)?);
            layout.check_size(limits.plan_bytes())?;
            Ok((processor(&layout, layout.initial_variables(harness.seed()))?, layout))
        };
        let (cpu, layout) = prepare().map_err(|error: Error| model.broke_contract(error))?;
        Ok(Self { model, layout, cpu, limits, learned: learned_outputs(&graph) })
    }

    /// Multiplies the parameters, so that the outputs are as far from 0 as a trained model's.
    pub fn magnify(&mut self, factor: f32) -> Result<(), Error> {
        let mut state = self.cpu.state()?.to_vec();
        for parameter in self.layout.parameters() {
            state[self.layout.slots()[parameter.slot].range()]
                .iter_mut()
                .for_each(|it| *it *= factor);
        }
        self.cpu.set_variables(&state)
    }

    /// A training plan has a backward pass from every output.
    pub fn plan(&mut self, mode: Mode, fields: &Batch) -> Result<(Plan, Vec<String>), Fault> {
        let graph = self.model.build(mode, fields.types())?;
        let fetch: Vec<_> = graph.output_types().into_iter().map(|(name, _)| name).collect();
        let plan = Plan::new(&PlanRequest {
            layout: &self.layout,
            model: &graph,
            loss: LossSource::Sandbox,
            backward: mode == Mode::Train,
            frozen: &[],
            fetch: &fetch,
            max_bytes: self.limits.plan_bytes(),
        });
        Ok((plan.map_err(|error| self.model.broke_contract(error))?, fetch))
    }

    /// The fields, with the model's outputs among them.
    pub fn run(&mut self, mode: Mode, fields: &Batch) -> Result<Batch, Fault> {
        let ((plan, outputs), mut batch) = (self.plan(mode, fields)?, fields.clone());
        let ran = self.cpu.forward(&plan, fields, Key(0)).and_then(|()| {
            outputs.iter().try_for_each(|name| {
                self.cpu.fetch(&plan, name).map(|tensor| batch.set(name, tensor))
            })
        });
        ran.map(|()| batch).map_err(|error| self.model.broke_contract(error))
    }
}

fn processor(layout: &Arc<Layout>, state: Vec<f32>) -> Result<Cpu, Error> {
    Cpu::new(layout.clone(), OptimizerSpec::PLAIN, state, 1, &PROGRESS)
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
            let mut value = self.run(&graph, &self.objective, batch, &[])?;
            for term in self.objective.terms.iter().filter(|_| !learned.is_empty()) {
                let alone = Objective::new(Form::Graph).term(&term.name, 1.0, &term.per);
                value.gradients.extend(self.run(&graph, &alone, batch, learned)?.gradients);
            }
            Ok(value)
        };
        value().map_err(|error: Error| self.loss.broke_contract(error))
    }

    /// Runs the graph behind a model whose parameters are the `learned` outputs themselves. The
    /// gradients are those of the objective's first term.
    fn run(
        &self,
        graph: &CheckedGraph,
        objective: &Objective,
        batch: &Batch,
        learned: &[String],
    ) -> Result<LossValue, Error> {
        let (mut model, mut state) = (CheckedGraph::new(batch.types()), Vec::new());
        for name in learned {
            let (tensor, kind) = (batch.tensor(name)?, VariableKind::Parameter);
            let (shape, init) = (tensor.shape.clone(), Init::Constant(0.0));
            let id =
                model.push(Node::Variable(Variable { name: name.clone(), kind, shape, init }))?;
            model.set_output(name, id)?;
            state.extend(tensor.values::<f32>()?);
        }
        let layout = Arc::new(Layout::new(&model, objective)?);
        let outputs = graph.output_types().into_iter().map(|(name, _)| name);
        let fetch: Vec<_> = outputs.filter(|name| !layout.total_names().contains(name)).collect();
        let plan = Plan::new(&PlanRequest {
            layout: &layout,
            model: &model,
            loss: LossSource::Graph(graph),
            backward: !learned.is_empty(),
            frozen: &[],
            fetch: &fetch,
            max_bytes: self.limits.plan_bytes(),
        })?;

        let (mut cpu, mut value) = (processor(&layout, state)?, LossValue::default());
        let mut totals = vec![0.0; layout.total_names().len()];
        cpu.forward(&plan, batch, Key(0))?;
        cpu.totals(&plan, &mut totals)?;
        value.totals = layout.total_names().iter().cloned().zip(totals).collect();
        for name in fetch {
            value.per_sample.push((name.clone(), cpu.fetch(&plan, &name)?));
        }
        if !learned.is_empty() {
            let mut grads = vec![0.0; layout.grad_len()];
            cpu.backward(&plan, None, &mut grads)?;
            for (output, slot) in learned.iter().cloned().zip(layout.slots()) {
                let all = &grads[layout.gradients()[0].offset..];
                let tensor = Tensor::new(slot.variable.shape.clone(), all[slot.range()].to_vec())?;
                let term = objective.terms[0].name.clone();
                value.gradients.push(Gradient { term, output, tensor });
            }
        }
        Ok(value)
    }
}
