//! A device with its layout, driven as a rank drives it.

use std::sync::Arc;

use trainer_core::graph::CheckedGraph;
use trainer_core::{Batch, Form, Key, LossValue, Objective, Tensor};
use trainer_cpu::Cpu;
use trainer_graph::{
    Device, Layout, LossSource, Method, OptimizerSpec, Plan, PlanOptions, PlanRequest, StepResult,
    read_variables,
};

use super::Net;
use super::devices::{open, open_cpu, options};

pub const KEY: Key = Key(7);
pub const SGD: OptimizerSpec = OptimizerSpec {
    method: Method::Sgd { momentum: 0.0, dampening: 0.0, nesterov: false },
    weight_decay: 0.0,
    clip_norm: None,
    clip_value: None,
};
pub const ADAMW: OptimizerSpec = OptimizerSpec {
    method: Method::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true },
    weight_decay: 0.1,
    clip_norm: Some(1.0),
    clip_value: None,
};

/// The objective `loss / count`.
pub fn one_term(form: Form) -> Objective {
    Objective::new(form).term("loss", 1.0, "count")
}

pub struct Harness<D: ?Sized = dyn Device<GradBuffer = [f32]>> {
    pub layout: Arc<Layout>,
    pub device: Box<D>,
    pub options: PlanOptions,
}

impl Harness {
    pub fn new(
        model: &CheckedGraph,
        objective: &Objective,
        optimizer: OptimizerSpec,
        threads: usize,
    ) -> Self {
        let layout = Arc::new(Layout::new(model, objective).unwrap());
        let state = layout.initial_variables(KEY);
        Self { device: open(layout.clone(), optimizer, state, threads), layout, options: options() }
    }

    /// One thread, one term in graph form, and plain SGD.
    pub fn plain(model: &CheckedGraph) -> Self {
        Self::new(model, &one_term(Form::Graph), SGD, 1)
    }
}

impl Harness<Cpu> {
    /// Always on the CPU, whichever device is under test.
    pub fn on_cpu(
        model: &CheckedGraph,
        objective: &Objective,
        optimizer: OptimizerSpec,
        threads: usize,
    ) -> Self {
        let layout = Arc::new(Layout::new(model, objective).unwrap());
        let state = layout.initial_variables(KEY);
        Self {
            device: open_cpu(layout.clone(), optimizer, state, threads),
            layout,
            options: PlanOptions::default(),
        }
    }
}

impl<D: Device<GradBuffer = [f32]> + ?Sized> Harness<D> {
    /// A plan that fetches output `y`, and has a backward pass if it has a loss.
    pub fn plan(&self, model: &CheckedGraph, loss: LossSource) -> Plan {
        self.plan_fetching(model, loss, &["y".to_owned()])
    }

    /// A plan as a training step has it: with nothing fetched, the most can be fused.
    pub fn training_plan(&self, model: &CheckedGraph, loss: &CheckedGraph) -> Plan {
        self.plan_fetching(model, LossSource::Graph(loss), &[])
    }

    /// A training plan whose loss is `sum(y) / count`.
    pub fn summing_plan(&self, model: &CheckedGraph, count: f32) -> Plan {
        let net = Net::after(model);
        let loss = net.finish(&[("loss", net.sum(net.input("y"))), ("count", net.scalar(count))]);
        self.training_plan(model, &loss)
    }

    pub fn plan_fetching(&self, model: &CheckedGraph, loss: LossSource, fetch: &[String]) -> Plan {
        let (layout, backward) = (&*self.layout, !matches!(loss, LossSource::None));
        Plan::new(&PlanRequest {
            transforms: &[],
            layout,
            model,
            loss,
            backward,
            frozen: &[],
            fetch,
            max_bytes: 1 << 30,
            options: &self.options,
        })
        .unwrap()
    }

    pub fn output(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Tensor {
        self.device.forward(plan, batch, key).unwrap();
        self.device.fetch(plan, "y").unwrap()
    }

    /// The gradient buffer starts as NaN, so whatever the device fails to overwrite shows.
    pub fn backward(&mut self, plan: &Plan, sandbox: Option<&LossValue>) -> Vec<f32> {
        let mut grads = vec![f32::NAN; self.layout.grad_len()];
        self.device.backward(plan, sandbox, &mut grads).unwrap();
        grads
    }

    pub fn grads(&mut self, plan: &Plan, batch: &Batch) -> Vec<f32> {
        self.device.forward(plan, batch, KEY).unwrap();
        self.backward(plan, None)
    }

    /// Each parameter's part of the first gradient in `grads`.
    pub fn gradients<'a>(&self, grads: &'a [f32]) -> Vec<&'a [f32]> {
        let grads = &grads[self.layout.gradients()[0].offset..];
        let length = |slot: usize| self.layout.slots()[slot].range().len();
        let parameters = self.layout.parameters().iter();
        parameters.map(|each| &grads[each.gradient..][..length(each.slot)]).collect()
    }

    /// Gives the step's result and its totals.
    pub fn update(&mut self, grads: &[f32], rate: f64) -> (StepResult, Vec<f32>) {
        let mut totals = vec![f32::NAN; self.layout.total_names().len()];
        (self.device.update(grads, &[rate], &mut totals).unwrap(), totals)
    }

    pub fn step(&mut self, micro_batches: &[(&Plan, &Batch)], rate: f64) -> (StepResult, Vec<f32>) {
        let mut grads = vec![0.0; self.layout.grad_len()];
        for (plan, batch) in micro_batches {
            let share = self.grads(plan, batch);
            self.device.add(&mut grads, &share).unwrap();
        }
        self.update(&grads, rate)
    }

    pub fn state(&mut self) -> Vec<f32> {
        read_variables(&mut *self.device, &self.layout).unwrap()
    }

    pub fn variable(&mut self, name: &str) -> Vec<f32> {
        let slot = self.layout.slots().iter().find(|slot| slot.variable.name == name).unwrap();
        read_variables(&mut *self.device, &self.layout).unwrap()[slot.range()].to_vec()
    }
}
