//! Tasks with buffers and inputs of their own, which any device can run.

use std::sync::Arc;

use trainer_base::watch::PROGRESS;
use trainer_core::graph::CheckedGraph;
use trainer_core::op::{Binary, Distribution};
use trainer_core::{Batch, DType, Form, Key, Named, Objective, Result, Tensor};
use trainer_cpu::Cpu;
use trainer_graph::{
    Axis, Buffer, Chain, Device, ElementType, Function, Instruction, Kernel, Layout, Link, Operand,
    OptimizerSpec, Place, Plan, View,
};

/// The coarsest alignment that a library can tell from a finer one.
pub const ALIGNMENT: usize = 256;
const KEY: Key = Key(0);

/// The numbers, from -2 to 2, that [`Standalone::noise`] fills a buffer with.
#[derive(Clone, Copy)]
pub struct Noise(Key, ElementType);

impl Noise {
    const SHIFT: f32 = -0.5;
    const SCALE: f32 = 4.0;

    pub fn at(self, index: usize) -> f32 {
        let number = (trainer_graph::uniform(self.0, index as u32) + Self::SHIFT) * Self::SCALE;
        if self.1 == ElementType::BFloat16 { trainer_cpu::to_bf16(number) } else { number }
    }
}

#[derive(Clone, Default)]
pub struct Standalone {
    end: usize,
    pub tasks: Vec<Instruction>,
    inputs: Vec<(Buffer, Tensor)>,
    outputs: Vec<Buffer>,
}

impl Standalone {
    pub fn buffer(&mut self, element: ElementType, count: usize) -> Buffer {
        self.skewed_buffer(element, count, 0)
    }

    /// One that starts `skew` bytes past an [`ALIGNMENT`].
    pub fn skewed_buffer(&mut self, element: ElementType, count: usize, skew: usize) -> Buffer {
        let start = self.end.next_multiple_of(ALIGNMENT) + skew;
        self.end = start + count * element.bytes();
        Buffer { place: Place::Arena(start), element, count }
    }

    /// One that is aligned as another is.
    pub fn buffer_like(&mut self, other: &Buffer, count: usize) -> Buffer {
        self.skewed_buffer(other.element, count, other.place.start() % ALIGNMENT)
    }

    /// It is there before any task runs.
    pub fn upload(&mut self, buffer: Buffer, values: Tensor) {
        if !buffer.element.is_half() {
            return self.inputs.push((buffer, values));
        }
        let wide = self.input(values);
        self.tasks.insert(0, copy(View::whole(wide.count), wide, buffer));
    }

    pub fn input(&mut self, values: Tensor) -> Buffer {
        let buffer = self.buffer(values.dtype().into(), values.count());
        self.upload(buffer, values);
        buffer
    }

    /// Has the device fill a buffer, which may be larger than the host could hold.
    pub fn noise(&mut self, into: Buffer) -> Noise {
        let stream = self.tasks.len() as u64;
        let numbers = [Noise::SHIFT, Noise::SCALE].map(|it| self.input(Tensor::vector(vec![it])));
        let links = [
            (Function::Random { distribution: Distribution::Uniform, stream }, vec![]),
            (Function::Binary(Binary::Add), vec![Operand::Link(0), Operand::Load(0)]),
            (Function::Binary(Binary::Mul), vec![Operand::Link(1), Operand::Load(1)]),
        ];
        let chain = Chain {
            count: into.count,
            loads: vec![View::new(0, [Axis::new(into.count, 0)]); 2],
            links: links
                .map(|(function, operands)| Link { function, operands, dtype: DType::Float32 })
                .into(),
            stores: vec![Operand::Link(2)],
            ..Chain::default()
        };
        self.push(Kernel::Chain(chain), &numbers, &[into]);
        Noise(KEY.at(stream), into.element)
    }

    pub fn push(&mut self, kernel: Kernel, inputs: &[Buffer], outputs: &[Buffer]) {
        self.tasks.push(Instruction::new(kernel, inputs, outputs));
    }

    /// It comes after the tasks so far.
    pub fn fetch(&mut self, buffer: Buffer) {
        if !buffer.element.is_half() {
            return self.outputs.push(buffer);
        }
        let wide = self.buffer(ElementType::Float32, buffer.count);
        self.tasks.push(copy(View::whole(wide.count), buffer, wide));
        self.outputs.push(wide);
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
        self.run(&mut Cpu::new(no_variables()?, OptimizerSpec::PLAIN, 1, &PROGRESS)?)
    }
}

fn copy(view: View, from: Buffer, to: Buffer) -> Instruction {
    Instruction::new(Kernel::Chain(Chain::copy(view)), &[from], &[to])
}

fn numbered<T>(items: impl IntoIterator<Item = T>) -> Named<T> {
    items.into_iter().enumerate().map(|(nth, item)| (nth.to_string(), item)).collect()
}

pub fn no_variables() -> Result<Arc<Layout>> {
    let objective = Objective::new(Form::Graph).term("loss", 1.0, "count");
    Layout::new(&CheckedGraph::new(Vec::new()), &objective).map(Arc::new)
}
