//! Tasks with buffers and inputs of their own, which any device can run.

use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_core::graph::CheckedGraph;
use trainer_core::op::{Binary, Distribution};
use trainer_core::{Batch, DType, Form, Key, Named, Objective, Result, Tensor};
use trainer_cpu::Cpu;
use trainer_graph::{
    Buffer, Chain, Device, Instruction, Kernel, Layout, Link, Operand, OptimizerSpec, Place, Plan,
    Task,
};

/// The coarsest alignment that a library can tell from a finer one.
pub const ALIGNMENT: usize = 256;
const KEY: Key = Key(0);

/// The numbers, from -2 to 2, that [`Standalone::noise`] fills a buffer with.
#[derive(Clone, Copy)]
pub struct Noise(Key);

impl Noise {
    const SHIFT: f32 = -0.5;
    const SCALE: f32 = 4.0;

    pub fn at(self, index: usize) -> f32 {
        (self.0.uniform(index as u64) + Self::SHIFT) * Self::SCALE
    }
}

#[derive(Clone, Default)]
pub struct Standalone {
    end: usize,
    pub tasks: Vec<Task>,
    inputs: Vec<(Buffer, Tensor)>,
    outputs: Vec<Buffer>,
}

impl Standalone {
    pub fn buffer(&mut self, dtype: DType, count: usize) -> Buffer {
        self.skewed_buffer(dtype, count, 0)
    }

    /// One that starts `skew` bytes past an [`ALIGNMENT`].
    pub fn skewed_buffer(&mut self, dtype: DType, count: usize, skew: usize) -> Buffer {
        let start = self.end.next_multiple_of(ALIGNMENT) + skew;
        self.end = start + count * dtype.bytes();
        Buffer { place: Place::Arena(start), dtype, count, run: 1 }
    }

    pub fn upload(&mut self, buffer: Buffer, values: Tensor) {
        self.inputs.push((buffer, values));
    }

    pub fn input(&mut self, values: Tensor) -> Buffer {
        let buffer = self.buffer(values.dtype(), values.count());
        self.upload(buffer, values);
        buffer
    }

    /// Has the device fill a buffer, which may be larger than the host could hold.
    pub fn noise(&mut self, into: Buffer) -> Noise {
        let stream = self.tasks.len() as u64;
        let loads = [Noise::SHIFT, Noise::SCALE].map(|it| self.input(Tensor::vector(vec![it])));
        let steps = [
            (Kernel::Random { distribution: Distribution::Uniform, stream }, vec![]),
            (Kernel::Binary(Binary::Add), vec![Operand::Link(0), Operand::Load(0)]),
            (Kernel::Binary(Binary::Mul), vec![Operand::Link(1), Operand::Load(1)]),
        ];
        let links = steps.into_iter().enumerate().map(|(nth, (kernel, operands))| {
            let inputs = nth.checked_sub(1).map_or(vec![], |load| vec![into, loads[load]]);
            let instruction = Instruction { kernel, inputs, output: into };
            Link { instruction, operands, is_stored: nth == loads.len() }
        });
        let chain = Chain { count: into.count, links: links.collect(), loads: loads.into() };
        self.tasks.push(Task::Chain(chain));
        Noise(KEY.at(stream))
    }

    pub fn push(&mut self, kernel: Kernel, inputs: &[Buffer], output: Buffer) {
        self.tasks.push(Task::Single(Instruction { kernel, inputs: inputs.into(), output }));
    }

    pub fn fetch(&mut self, buffer: Buffer) {
        self.outputs.push(buffer);
    }

    pub fn plan(&self) -> (Plan, Batch) {
        let tensors = numbered(self.inputs.iter().map(|(_, values)| values.clone()));
        let inputs = numbered(self.inputs.iter().map(|(buffer, _)| *buffer));
        let plan = Plan::standalone(self.tasks.clone(), inputs, numbered(self.outputs.clone()));
        (plan, Batch { tensors, ..Batch::default() })
    }

    /// Gives what is fetched, end to end.
    pub fn run(&self, device: &mut impl Device) -> Result<Vec<f32>> {
        let ((plan, batch), mut values) = (self.plan(), Vec::new());
        device.forward(&plan, &batch, KEY)?;
        for nth in 0..self.outputs.len() {
            values.extend_from_slice(device.fetch(&plan, &nth.to_string())?.make_float());
        }
        Ok(values)
    }

    pub fn run_on_cpu(&self) -> Result<Vec<f32>> {
        self.run(&mut Cpu::new(no_variables()?, OptimizerSpec::PLAIN, Vec::new(), 1, &PROGRESS)?)
    }
}

fn numbered<T>(items: impl IntoIterator<Item = T>) -> Named<T> {
    items.into_iter().enumerate().map(|(nth, item)| (nth.to_string(), item)).collect()
}

pub fn no_variables() -> Result<Arc<Layout>> {
    let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
    Layout::new(&CheckedGraph::new(Vec::new()), &objective).map(Arc::new)
}
