//! A loss that runs between the forward and the backward pass, on the host.

use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_base::{Fault, Limits};
use trainer_core::graph::{CheckedGraph, Init, Node, Variable, VariableKind};
use trainer_core::{
    Batch, Description, Error, Form, Gradient, Key, LossValue, Named, Objective, Tensor,
    TensorType, Term,
};
use trainer_cpu::Cpu;
use trainer_graph::{Device, Layout, LossSource, OptimizerSpec, Plan, PlanOptions, PlanRequest};
use trainer_loader::python::Python;
use trainer_sandbox::{Binding, Kind, Loss};

/// A loss of either form, or in Python, as if it were in sandbox form.
pub struct LossRunner {
    pub loss: Loss,
    pub objective: Objective,
    python: Option<Python>,
    limits: Limits,
}

impl LossRunner {
    pub fn open(binding: &Binding, data: &Description, limits: Limits) -> Result<Self, Fault> {
        let (loss, objective) = Loss::open(binding, data)?;
        Ok(Self { loss, objective, python: Python::of(binding, Kind::Loss), limits })
    }

    /// Which of these tensors it reads, as far as that is known. The rest need not be gathered.
    pub fn reads(&mut self, types: Named<TensorType>) -> Result<Vec<String>, Fault> {
        if self.objective.form == Form::Graph {
            let nodes = self.loss.build(types)?.into_graph().nodes.into_iter();
            return Ok(nodes
                .filter_map(|it| if let Node::Input(name) = it { Some(name) } else { None })
                .collect());
        }
        let is_read = |name: &String| {
            self.python.is_none() || ["loss.", "target"].iter().any(|it| name.starts_with(it))
        };
        Ok(types.into_iter().map(|(name, _)| name).filter(is_read).collect())
    }

    /// Its value on a batch with a model's outputs, and its gradients for those in `learned`.
    pub fn evaluate(
        &mut self,
        batch: Batch,
        key: Key,
        learned: &[String],
    ) -> Result<LossValue, Fault> {
        let mut value = match (&mut self.python, self.objective.form) {
            (Some(python), _) => python.compute(&batch, key, !learned.is_empty())?,
            (None, Form::Sandbox) => self.loss.compute(batch, !learned.is_empty())?,
            (None, Form::Graph) => {
                let graph = self.loss.build(batch.types())?;
                let value = self.run_graph(&graph, (&batch, key), learned);
                value.map_err(|error| self.loss.broke_contract(error))?
            }
        };
        value.totals.retain(|(name, _)| !Term::is_supplied(name));
        let supplied = self.objective.terms.iter().filter(|term| Term::is_supplied(&term.per));
        value.totals.extend(supplied.map(|term| (term.per.clone(), 1.0)));
        Ok(value)
    }

    /// On the CPU, behind a model whose parameters are the `learned` outputs themselves. Each term gets a
    /// count of its own, and so a gradient of its own.
    fn run_graph(
        &self,
        graph: &CheckedGraph,
        (batch, key): (&Batch, Key),
        learned: &[String],
    ) -> Result<LossValue, Error> {
        let (model, variables) = outputs_as_parameters(batch, learned)?;
        let Objective { terms, metrics, .. } = &self.objective;
        let apart =
            terms.iter().map(|term| Term { weight: 1.0, per: term.name.clone(), ..term.clone() });
        let objective = Objective { terms: apart.collect(), ..self.objective.clone() };
        let layout = Arc::new(Layout::new(&model, &objective)?);
        let fetch = Vec::from_iter(graph.output_types().into_iter().map(|(name, _)| name));
        let plan = Plan::new(&PlanRequest {
            layout: &layout,
            transforms: &[],
            model: &model,
            loss: LossSource::Graph(graph),
            backward: !learned.is_empty(),
            frozen: &[],
            fetch: &fetch,
            max_bytes: self.limits.plan_bytes(),
            options: &PlanOptions::default(),
        })?;
        let mut cpu = Cpu::new(layout.clone(), OptimizerSpec::PLAIN, 1, &PROGRESS)?;
        cpu.set_variables(&variables)?;
        cpu.forward(&plan, batch, key)?;

        let mut value = LossValue::default();
        for name in fetch {
            let tensor = cpu.fetch(&plan, &name)?;
            let is_total = terms.iter().any(|it| it.name == name || it.per == name)
                || metrics.iter().any(|it| it.name == name || it.per == name);
            match tensor.values::<f32>() {
                Ok(&[total]) if is_total && tensor.shape.is_empty() => {
                    value.totals.push((name, total))
                }
                _ => value.per_sample.push((name, tensor)),
            }
        }
        if !learned.is_empty() {
            let mut grads = vec![0.0; layout.grad_len()];
            cpu.backward(&plan, None, &mut grads)?;
            for (term, sum) in terms.iter().zip(layout.gradients()) {
                for (output, slot) in learned.iter().cloned().zip(layout.slots()) {
                    let own = grads[sum.offset..][slot.range()].to_vec();
                    let tensor = Tensor::new(slot.variable.shape.clone(), own)?;
                    value.gradients.push(Gradient { term: term.name.clone(), output, tensor });
                }
            }
        }
        Ok(value)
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
