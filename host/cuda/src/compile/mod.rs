//! Turns a plan's tasks into operations for a stream.

mod attention;
pub(crate) mod chain;
mod convolution;
pub(crate) mod cudnn;
mod lines;
mod movement;
pub(crate) mod product;
pub(crate) mod program;

use trainer_core::Result;
use trainer_core::op::Pool;
use trainer_graph::{Buffer, Instruction, Kernel, Place, Precision, Task};

use self::convolution::{Pass, windows_argument};
use crate::context::Context;
use crate::driver::Address;
use crate::modules::{Family, Modules};
use crate::operation::{At, Launch, Operation};

/// What the libraries want of any address, and what the best of their kernels need.
pub(crate) const ALIGNMENT: usize = 256;

/// Where a device keeps what does not move.
#[derive(Clone, Copy)]
pub(crate) struct Fixtures {
    pub state: Address,
    /// The micro-batch's random key, which is no argument so that a graph can be launched again.
    pub key: Address,
    /// A `Stray` of lookup.cu.
    pub stray: Address,
}

pub(crate) struct Compiler<'a> {
    pub context: &'a Context,
    pub modules: &'a mut Modules,
    pub fixtures: Fixtures,
    pub constants: &'a [Address],
    pub precision: Precision,
    pub operations: Vec<Operation>,
    /// The scratch memory that the current task has taken, and the most that any has.
    pub scratch: [usize; 2],
}

impl Compiler<'_> {
    pub fn task(&mut self, task: &Task) -> Result<()> {
        self.scratch[0] = 0;
        match task {
            Task::Chain(chain) => self.chain(chain),
            Task::Single(instruction) => self.instruction(instruction),
        }
    }

    fn instruction(&mut self, Instruction { kernel, inputs, output }: &Instruction) -> Result<()> {
        let (to, from) =
            (self.at(output), inputs.iter().map(|input| self.at(input)).collect::<Vec<_>>());
        match *kernel {
            Kernel::Place(ref view) => self.place(view, inputs, output),
            Kernel::Concat { rows } => self.concat(rows, inputs, output),
            // Any other kernel that makes something out of an empty input is a sum of nothing.
            _ if inputs.iter().any(|input| input.count == 0) => {
                self.push(Operation::Zero { at: to, bytes: output.bytes() })
            }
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
                let launch = self.launch(Family::Windows, "pool", output.count, to, &from)?;
                let launch = launch.value(windows_argument(&windows, [1, 1])?);
                self.push(Operation::Launch(launch.value(u32::from(function == Pool::Max))))
            }
            Kernel::MaxPoolGradient(windows) | Kernel::AveragePoolGradient(windows) => {
                let is_max = matches!(kernel, Kernel::MaxPoolGradient(_));
                let name = if is_max { "max_pool_gradient" } else { "average_pool_gradient" };
                let launch = self.launch(Family::Windows, name, output.count, to, &from)?;
                self.push(Operation::Launch(launch.value(windows_argument(&windows, [1, 1])?)))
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

    pub fn at(&self, buffer: &Buffer) -> At {
        match buffer.place {
            Place::Arena(bytes) => At::Arena(bytes),
            Place::State(floats) => {
                At::Fixed(self.fixtures.state + (floats * size_of::<f32>()) as u64)
            }
            Place::Sums(floats) => At::Sums(floats * size_of::<f32>()),
            Place::Constant(nth) => At::Fixed(self.constants[nth]),
        }
    }

    /// Memory that lasts to the end of the task.
    fn scratch(&mut self, bytes: usize) -> At {
        let start = self.scratch[0];
        let end = start + bytes.next_multiple_of(ALIGNMENT);
        self.scratch = [end, self.scratch[1].max(end)];
        At::Scratch(start)
    }

    /// Every kernel of a plan begins with its output and its inputs.
    fn launch(
        &mut self,
        family: Family,
        name: &str,
        threads: usize,
        to: At,
        from: &[At],
    ) -> Result<Launch> {
        let launch = Launch::over(self.modules.function(family, name)?, threads).pointer(to);
        Ok(from.iter().copied().fold(launch, Launch::pointer))
    }

    fn push(&mut self, operation: Operation) -> Result<()> {
        self.operations.push(operation);
        Ok(())
    }
}
