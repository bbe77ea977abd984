//! Turns a plan's tasks into operations for a stream.

mod attention;
mod chain;
mod convolution;
mod lines;
mod matmul;
mod movement;
pub(crate) mod program;

use std::rc::Rc;

use trainer_core::Result;
use trainer_core::op::Pool;
use trainer_graph::{Buffer, Convolution, Instruction, Kernel, Place, Precision, Task};

use self::convolution::windows_argument;
use crate::conv_pass::Pass;
use crate::cudnn::Algorithm;
use crate::driver::Address;
use crate::modules::Family;
use crate::operation::{Call, Launch, Operation};
use crate::slice::{Base, Slice};

/// What the libraries want of any address, and what the best of their kernels need.
pub(crate) const ALIGNMENT: usize = 256;

/// A `Stray` of lookup.cu: an index, and the length of its dimension, which is 0 until there is
/// one.
pub(crate) type BadIndex = [i64; 2];

/// Where a device keeps what does not move.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fixtures {
    pub state: Address,
    /// The micro-batch's random key, which is no argument so that a graph can be launched again.
    pub key: Address,
    pub bad_index: Address,
}

impl Fixtures {
    fn bad_index(self) -> Slice {
        Slice::at(self.bad_index, size_of::<BadIndex>())
    }
}

/// All that compiling needs to know of a device.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub fixtures: Fixtures,
    pub constants: &'a [Address],
    pub precision: Precision,
    /// cuDNN's way to do a convolution, if it has one.
    pub choose: &'a dyn Fn(Pass, &Convolution) -> Result<Option<Algorithm>>,
}

pub(crate) struct Compiler<'a> {
    target: Target<'a>,
    calls: Vec<Call>,
    /// The scratch memory that the current task has taken, and the most that any has.
    scratch: usize,
    pub most_scratch: usize,
}

impl<'a> Compiler<'a> {
    pub fn new(target: Target<'a>) -> Self {
        Self { target, calls: Vec::new(), scratch: 0, most_scratch: 0 }
    }

    pub fn compile(&mut self, tasks: &[Task]) -> Result<Vec<Operation>> {
        let mut operations = Vec::new();
        for task in tasks {
            let name = Rc::<str>::from(task.to_string());
            self.scratch = 0;
            let compiled = match task {
                Task::Chain(chain) => self.chain(chain),
                Task::Single(instruction) => self.instruction(instruction),
            };
            compiled.map_err(|error| error.at(&name))?;
            operations
                .extend(self.calls.drain(..).map(|call| Operation { call, task: name.clone() }));
        }
        Ok(operations)
    }

    fn instruction(&mut self, Instruction { kernel, inputs, output }: &Instruction) -> Result<()> {
        let (to, from) =
            (self.at(output), inputs.iter().map(|input| self.at(input)).collect::<Vec<_>>());
        match *kernel {
            Kernel::Place(ref view) => self.place(view, inputs, output),
            Kernel::Concat { rows } => self.concat(rows, inputs, output),
            // Any other kernel that makes something out of an empty input is a sum of nothing.
            _ if inputs.iter().any(|input| input.count == 0) => self.push(Call::Zero(to)),
            Kernel::Copy(ref view) => self.read_view(to, from[0], view, output.dtype),

            Kernel::Reduce(fold, lines) => self.reduce(to, from[0], fold, lines),
            Kernel::Argmax(lines) => self.argmax(to, from[0], lines),
            Kernel::Softmax { log, lines } => self.softmax(to, from[0], log, lines),
            Kernel::LayerNorm(rows) => self.layer_norm("layer_norm", to, &from, rows),
            Kernel::LayerNormGradient(rows) => {
                self.layer_norm("layer_norm_gradient", to, &from, rows)
            }
            Kernel::LayerNormWeightGradient(rows) => {
                self.layer_norm_weight_gradient(to, &from, rows)
            }
            Kernel::Gather(lookup) => self.gather(output, &from, lookup),
            Kernel::ScatterAdd(lookup) => self.scatter_add(output, &from, lookup),

            Kernel::Matmul(product) => self.matmul(to, &from, product),
            Kernel::Attention(heads) => self.attention(to, &from, heads),
            Kernel::AttentionGradient(heads) => self.attention_gradient(to, &from, heads),
            Kernel::Conv(conv) => self.convolution(Pass::Forward, conv, to, &from),
            Kernel::ConvInputGradient(conv) => {
                self.convolution(Pass::InputGradient, conv, to, &from)
            }
            Kernel::ConvWeightGradient(conv) => {
                self.convolution(Pass::WeightGradient, conv, to, &from)
            }

            Kernel::Pool(function, windows) => {
                let launch = launch(Family::Windows, "pool", output.count, to, &from);
                let launch = launch.value(windows_argument(&windows, [1, 1])?);
                self.push(Call::Launch(launch.value(u32::from(function == Pool::Max))))
            }
            Kernel::MaxPoolGradient(windows) | Kernel::AveragePoolGradient(windows) => {
                let is_max = matches!(kernel, Kernel::MaxPoolGradient(_));
                let name = if is_max { "max_pool_gradient" } else { "average_pool_gradient" };
                let launch = launch(Family::Windows, name, output.count, to, &from);
                self.push(Call::Launch(launch.value(windows_argument(&windows, [1, 1])?)))
            }

            Kernel::Unary(_)
            | Kernel::Binary(_)
            | Kernel::Compare(_)
            | Kernel::Select
            | Kernel::Cast
            | Kernel::ReluGradient
            | Kernel::Gelu { .. }
            | Kernel::GeluGradient { .. }
            | Kernel::Random { .. } => unreachable!("an elementwise instruction is in a chain"),
        }
    }

    fn at(&self, buffer: &Buffer) -> Slice {
        let (Target { fixtures, constants, .. }, bytes) = (self.target, buffer.bytes());
        match buffer.place {
            Place::Arena(start) => Slice::new(Base::Arena, start, bytes),
            Place::State(floats) => {
                Slice::at(fixtures.state + (floats * size_of::<f32>()) as u64, bytes)
            }
            Place::GradBuffer(floats) => {
                Slice::new(Base::GradBuffer, floats * size_of::<f32>(), bytes)
            }
            Place::Constant(nth) => Slice::at(constants[nth], bytes),
        }
    }

    /// Memory that lasts to the end of the task.
    fn scratch(&mut self, bytes: usize) -> Slice {
        let start = self.scratch;
        self.scratch += bytes.next_multiple_of(ALIGNMENT);
        self.most_scratch = self.most_scratch.max(self.scratch);
        Slice::new(Base::Scratch, start, bytes)
    }

    fn push(&mut self, call: Call) -> Result<()> {
        if !matches!(&call, Call::Launch(launch) if launch.is_empty()) {
            self.calls.push(call);
        }
        Ok(())
    }
}

/// Every kernel of a plan begins with its output and its inputs.
fn launch(family: Family, name: &str, threads: usize, to: Slice, from: &[Slice]) -> Launch {
    from.iter().copied().fold(Launch::over(family.kernel(name), threads).writes(to), Launch::reads)
}
