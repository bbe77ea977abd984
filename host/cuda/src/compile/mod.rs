//! Turns a plan's instructions into operations for a stream.

mod attention;
mod chain;
mod convolution;
pub(crate) mod detection;
mod lines;
mod matmul;
mod movement;
mod pooling;
pub(crate) mod program;

use std::rc::Rc;

use trainer_core::Result;
use trainer_graph::{Buffer, ElementType, Instruction, Kernel, Place, Precision};

use crate::blas::Gemm;
use crate::conv_pass::Pass;
use crate::cost::Cost;
use crate::cudnn::{Engine, Graph, GraphCall};
use crate::driver::Address;
use crate::modules::{Family, KernelName, Variant};
use crate::operation::{Call, Launch, Operation};
use crate::slice::{ALIGNMENT, Base, LANES, Slice, Typed};

/// As in common.cu: an index, and the length of its dimension, which is 0 until there is
/// one.
pub(crate) type BadIndex = [i64; 2];

/// Where a device keeps what does not move.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fixtures {
    pub state: Address,
    pub frozen: Address,
    /// The micro-batch's random key, which is no argument so that a graph can be launched again.
    pub key: Address,
    pub bad_index: Address,
}

impl Fixtures {
    fn key(self) -> Slice {
        Slice::at(self.key, size_of::<u64>())
    }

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
    /// cuDNN's way to run a graph, if it has one.
    pub choose: &'a dyn Fn(&Graph) -> Result<Option<Engine>>,
    /// Whether cuBLAS has a way to run a matmul with all its epilogue.
    pub supports: &'a dyn Fn(&Gemm) -> Result<bool>,
}

impl<'a> Target<'a> {
    /// cuBLAS answers only on a GPU, so it is taken to serve every matmul.
    pub fn without_gpu(
        constants: &'a [Address],
        precision: Precision,
        choose: &'a dyn Fn(&Graph) -> Result<Option<Engine>>,
    ) -> Self {
        Self {
            fixtures: Fixtures::default(),
            constants,
            precision,
            choose,
            supports: &|_| Ok(true),
        }
    }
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

    pub fn compile(&mut self, instructions: &[Instruction]) -> Result<Vec<Operation>> {
        let mut operations = Vec::new();
        for (first, mut epilogue) in Instruction::with_epilogues(instructions) {
            operations.extend(self.task(first, &mut epilogue)?);
            if let Some(epilogue) = epilogue {
                operations.extend(self.task(epilogue, &mut None)?);
            }
        }
        Ok(operations)
    }

    /// It takes the epilogue if it runs that too.
    fn task(
        &mut self,
        instruction: &Instruction,
        epilogue: &mut Option<&Instruction>,
    ) -> Result<Vec<Operation>> {
        let name = Rc::<str>::from(instruction.to_string());
        self.scratch = 0;
        self.instruction(instruction, epilogue).map_err(|error| error.at(&name))?;
        Ok(self.calls.drain(..).map(|call| Operation { call, task: name.clone() }).collect())
    }

    fn instruction(
        &mut self,
        instruction: &Instruction,
        epilogue: &mut Option<&Instruction>,
    ) -> Result<()> {
        let [from, to] = &self.operands(instruction);
        match instruction.kernel {
            Kernel::Chain(ref chain) => self.chain(chain, from, to),
            Kernel::Place(ref view) => self.place(view, from, to[0]),
            Kernel::Concat { rows } => self.concat(rows, from, to[0]),
            Kernel::Argmax(lines) => self.argmax(to[0], from[0], lines),
            Kernel::TopK(ranking) => self.top_k(ranking, from, to),
            Kernel::Softmax { log, lines } => self.softmax(to[0], from[0], log, lines),
            Kernel::LayerNorm(rows) => self.layer_norm(rows, from, to),
            Kernel::LayerNormGradient(rows) => self.layer_norm_gradient(rows, from, to),
            Kernel::CrossEntropy(logits) | Kernel::CrossEntropyGradient(logits) => {
                self.cross_entropy(logits, from, to)
            }
            Kernel::Gather(lookup) => self.gather(to[0], from, lookup),
            Kernel::ScatterAdd(lookup) => self.scatter_add(to[0], from, lookup),
            Kernel::RoiAlign(regions) => self.roi_align("roi_align", regions, from, to[0]),
            Kernel::RoiAlignGradient(regions) => {
                self.roi_align("roi_align_gradient", regions, from, to[0])
            }
            Kernel::Nms(suppression) => self.nms(suppression, from, to),
            Kernel::Matmul(product) => return self.matmul(product, from, to[0], epilogue),
            Kernel::Attention(ref it) | Kernel::AttentionGradient(ref it) => {
                return self.attention(instruction, it);
            }
            Kernel::Conv(conv) => {
                return self.convolution(instruction, Pass::Forward, &conv, epilogue);
            }
            Kernel::ConvInputGradient(conv) => {
                return self.convolution(instruction, Pass::InputGradient, &conv, &mut None);
            }
            Kernel::ConvWeightGradient(conv) => {
                return self.convolution(instruction, Pass::WeightGradient, &conv, &mut None);
            }
            Kernel::Pool(_, windows)
            | Kernel::MaxPoolGradient(windows)
            | Kernel::AveragePoolGradient(windows) => {
                return self.pooling(&instruction.kernel, &windows, from, to[0]);
            }
        }
        Ok(())
    }

    /// Its inputs and its outputs.
    fn operands(&self, instruction: &Instruction) -> [Vec<Typed>; 2] {
        let typed = |buffer: &Buffer| Typed { at: self.at(buffer), element: buffer.element };
        [&instruction.inputs, &instruction.outputs].map(|all| all.iter().map(typed).collect())
    }

    fn at(&self, buffer: &Buffer) -> Slice {
        let (Target { fixtures, constants, .. }, bytes) = (self.target, buffer.bytes());
        match buffer.place {
            Place::Arena(start) => Slice::new(Base::Arena, start, bytes),
            Place::State(floats) => {
                Slice::at(fixtures.state + (floats * size_of::<f32>()) as u64, bytes)
            }
            Place::Frozen(start) => Slice::at(fixtures.frozen + start as u64, bytes),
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

    fn scratch_of(&mut self, element: ElementType, count: usize) -> Typed {
        Typed { at: self.scratch(count * element.bytes()), element }
    }

    fn launch(&mut self, launch: Launch) {
        if !launch.is_empty() {
            self.calls.push(Call::Launch(launch));
        }
    }

    fn run_graph(&mut self, graph: Graph, engine: Engine, cost: Cost) {
        let workspace = self.scratch(engine.workspace);
        self.calls.push(Call::Cudnn(GraphCall { graph, engine, workspace, cost }));
    }
}

impl Launch {
    /// Every kernel of a plan begins with its outputs and its inputs.
    fn on(self, to: &[Typed], from: &[Typed]) -> Self {
        from.iter().fold(to.iter().fold(self, |launch, it| launch.writes(it.at)), |launch, it| {
            launch.reads(it.at)
        })
    }
}

/// A kernel for activations like the first of these buffers, which lie in rows of `width`, and how
/// many elements a thread of it takes at a time.
fn variant(family: Family, name: &str, width: usize, buffers: &[Typed]) -> (KernelName, usize) {
    let has_lanes = width.is_multiple_of(LANES) && buffers.iter().all(|it| it.at.has_lanes());
    (
        family.variant(name, Variant { is_bf16: buffers[0].is_bf16(), has_lanes }),
        if has_lanes { LANES } else { 1 },
    )
}
