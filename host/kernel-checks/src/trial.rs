//! A case with its inputs drawn, ready for any device.

use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_core::graph::{CheckedGraph, Init, Node, Operation, Variable, VariableKind};
use trainer_core::op::{Binary, Op, Reduce};
use trainer_core::{DType, Form, Key, Objective, Result, Tensor};
use trainer_cpu::Cpu;
use trainer_cuda::{Cuda, Estimate, Gpu, Settings};
use trainer_graph::{
    Device, Layout, LayoutSpec, LossSource, OptimizerSpec, Plan, PlanOptions, PlanRequest,
};

use crate::cases::{Case, Input};

pub const OUTPUT: &str = "y";

pub struct Trial {
    pub layout: Arc<Layout>,
    model: CheckedGraph,
    /// If the output is float32.
    loss: Option<CheckedGraph>,
    optimizer: OptimizerSpec,
    state: Vec<f32>,
}

impl Trial {
    pub fn new(case: &Case, key: Key) -> Result<Self> {
        let model = model(case, key.named("inputs"))?;
        let is_float = model.output_types()[0].1.dtype == DType::Float32;
        let loss = is_float.then(|| projection(&model, key.named("weights"))).transpose()?;
        let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
        // So that the kernel which updates buffers has some.
        let spec =
            LayoutSpec { average: case.optimizer.as_ref().map(|_| 0.25), ..LayoutSpec::default() };
        let layout = Layout::with(&model, &objective, &spec)?;
        let (state, optimizer) =
            (layout.initial_variables(key), case.optimizer.clone().unwrap_or(OptimizerSpec::PLAIN));
        Ok(Self { layout: Arc::new(layout), model, loss, optimizer, state })
    }

    /// For a GPU with these settings, or else for the CPU in float32.
    pub fn plan(&self, gpu: Option<&Settings>) -> Result<Plan> {
        let precision = gpu.map(|it| it.precision).unwrap_or_default();
        self.plan_with(&PlanOptions {
            precision,
            channels_last_weights: gpu.is_some(),
            ..PlanOptions::default()
        })
    }

    pub fn plan_with(&self, options: &PlanOptions) -> Result<Plan> {
        Plan::new(&PlanRequest {
            transforms: &[],
            frozen: &[],
            layout: &self.layout,
            model: &self.model,
            loss: self.loss.as_ref().map_or(LossSource::None, LossSource::Graph),
            backward: self.loss.is_some(),
            fetch: &[OUTPUT.to_owned()],
            max_bytes: 4 << 30,
            options,
        })
    }

    /// The kinds of launch that it would make.
    pub fn kernels(&self, gpu: &Gpu, settings: &Settings) -> Result<Vec<String>> {
        let step = (&*self.layout, &self.optimizer, &self.plan(Some(settings))?);
        let estimate = Estimate::new(step, gpu, settings)?;
        Ok(estimate.launches.into_iter().map(|cost| cost.kind).collect())
    }

    pub fn on_cpu(&self) -> Result<Cpu> {
        let mut cpu = Cpu::new(self.layout.clone(), self.optimizer.clone(), 1, &PROGRESS)?;
        cpu.set_variables(&self.state).map(|()| cpu)
    }

    pub fn on_gpu(&self, settings: Settings) -> Result<Cuda> {
        let mut gpu = Cuda::new(self.layout.clone(), &self.optimizer, settings)?;
        gpu.set_variables(&self.state).map(|()| gpu)
    }
}

fn apply(graph: &mut CheckedGraph, op: Op, inputs: &[usize]) -> Result<usize> {
    graph.push(Node::Operation(Operation { op, inputs: inputs.to_vec() }))
}

fn drawn<T: trainer_core::Element>(shape: &[usize], draw: impl Fn(u64) -> T) -> Result<Node> {
    let count = shape.iter().product::<usize>() as u64;
    Tensor::new(shape, (0..count).map(draw).collect()).map(Node::Constant)
}

fn model(case: &Case, key: Key) -> Result<CheckedGraph> {
    let (mut graph, mut inputs) = (CheckedGraph::new(Vec::new()), Vec::new());
    for (nth, input) in case.inputs.iter().enumerate() {
        let (name, key) = (format!("input {}", nth + 1), key.at(nth as u64));
        let parameter = |shape: &[usize], bounds| {
            let (kind, init) = (VariableKind::Parameter, Init::Uniform(bounds));
            Node::Variable(Variable { name, kind, shape: shape.to_vec(), init })
        };
        inputs.push(graph.push(match input {
            Input::Signed(shape) => parameter(shape, (-2.0, 2.0)),
            Input::Positive(shape) => parameter(shape, (0.5, 2.0)),
            Input::Indices(shape, bound) => {
                drawn(shape, |at| (key.bits(at) % *bound as u64) as i64)?
            }
            Input::Number(number) => Node::Constant(Tensor::scalar(*number)),
            Input::Flags(shape) => drawn(shape, |at| (key.bits(at) % 2) as u8)?,
        })?);
    }
    let mut output = 0;
    for (op, operands) in &case.operations {
        output = apply(
            &mut graph,
            op.clone(),
            &Vec::from_iter(operands.iter().map(|&nth| inputs[nth])),
        )?;
        inputs.push(output);
    }
    graph.set_output(OUTPUT, output).map(|()| graph)
}

/// A loss in which every element of the output has a weight of its own.
fn projection(model: &CheckedGraph, key: Key) -> Result<CheckedGraph> {
    let (shape, mut graph) =
        (model.output_types().remove(0).1.shape, CheckedGraph::new(model.output_types()));
    let output = graph.push(Node::Input(OUTPUT.to_owned()))?;
    let weights = graph.push(drawn(&shape, |at| key.uniform(at) * 2.0 - 1.0)?)?;
    let weighted = apply(&mut graph, Op::Binary { function: Binary::Mul }, &[output, weights])?;
    let sum =
        Op::Reduce { function: Reduce::Sum, axes: (0..shape.len()).collect(), keep_axes: false };
    let loss = apply(&mut graph, sum, &[weighted])?;
    let count = graph.push(Node::Constant(Tensor::scalar(1f32)))?;
    graph.set_output("loss", loss)?;
    graph.set_output("count", count).map(|()| graph)
}
