//! Checks of calls into cuBLAS and cuDNN. These choose their code by shape and alignment, so a call
//! is made just as the plan would make it, and the CPU works out a sample of its outputs.

use trainer_core::{DType, Key, Result, Tensor};
use trainer_cuda::{Cost, Cuda};
use trainer_graph::{Buffer, Heads, Instruction, Kernel, Lines, Lookup, Place, Precision, Task};

use super::{is_close, terms};
use crate::Failure;
use crate::operations::tolerance;
use crate::standalone::{ALIGNMENT, Noise, Standalone};

/// The products that the CPU spends on one call, and the bounds on its samples.
const TERMS: usize = 1 << 22;
const SAMPLES: [usize; 2] = [8, 1024];
/// Vector loads need no more, so finer differences count as the same call.
const VECTOR_BYTES: usize = 16;

struct Sample {
    at: usize,
    expected: f32,
    /// What its error is measured against.
    scale: f32,
}

pub struct LibraryCall {
    /// The inputs' noise, and then the call.
    tasks: Standalone,
    instruction: Instruction,
    noise: Vec<Noise>,
}

impl LibraryCall {
    /// `None` for a task that calls no library.
    pub fn new(task: &Task) -> Option<Self> {
        use Kernel::*;
        let Task::Single(Instruction { kernel, inputs, output }) = task else { return None };
        let is_call = matches!(
            kernel,
            Matmul(_)
                | Attention(_)
                | AttentionGradient(_)
                | Conv(_)
                | ConvInputGradient(_)
                | ConvWeightGradient(_)
        );
        if !is_call || inputs.iter().any(|input| input.count == 0) {
            return None;
        }
        let mut tasks = Standalone::default();
        let mut like = |it: &Buffer| tasks.skewed_buffer(it.dtype, it.count, skew(it));
        let (inputs, output): (Vec<_>, _) = (inputs.iter().map(&mut like).collect(), like(output));
        let noise = inputs.iter().map(|&input| tasks.noise(input)).collect();
        // So that an element that is not written shows.
        tasks.noise(output);
        tasks.push(kernel.clone(), &inputs, output);
        Some(Self {
            tasks,
            instruction: Instruction { kernel: kernel.clone(), inputs, output },
            noise,
        })
    }

    pub fn task(&self) -> &Task {
        self.tasks.tasks.last().expect("it has the call")
    }

    /// Tasks like those that the check adds.
    pub fn helpers(&self) -> [Task; 2] {
        let tasks = self.picking(&[0]).tasks;
        [tasks[0].clone(), tasks[tasks.len() - 1].clone()]
    }

    pub fn subject(&self) -> String {
        let Instruction { kernel, inputs, output } = &self.instruction;
        let alignments =
            inputs.iter().chain([output]).map(|it| (skew(it) | VECTOR_BYTES).trailing_zeros());
        format!("{kernel:?} {:?}", Vec::from_iter(alignments))
    }

    pub fn check(&self, gpu: &mut Cuda, launches: &[Cost]) -> Result<(), Failure> {
        let precision = gpu.settings().precision;
        let algorithm = launches.iter().find_map(|it| it.algorithm.as_deref());
        let output = self.instruction.output.count;
        let depth = launches.iter().map(|it| it.flops).sum::<usize>() / 2 / output;
        let samples = match self.instruction.kernel {
            Kernel::Attention(heads) | Kernel::AttentionGradient(heads) => {
                self.outer_heads(heads)?
            }
            _ => self.sums_of_products((TERMS / depth.max(1)).clamp(SAMPLES[0], SAMPLES[1])),
        };
        let found = self.picking(&Vec::from_iter(samples.iter().map(|it| it.at))).run(gpu)?;

        // These transform their operands, which costs float32 a few bits.
        let transforms = algorithm.is_some_and(|it| it.contains("WINOGRAD") || it.contains("FFT"));
        let rounding = tolerance(if transforms && precision == Precision::F32 {
            Precision::Tf32
        } else {
            precision
        });
        let allowed = rounding + 4.0 * f32::EPSILON * (depth as f32).sqrt();
        for (&found, &Sample { at, expected, scale }) in found.iter().zip(&samples) {
            if !is_close(found, expected, allowed * scale.max(expected.abs())) {
                let library = algorithm.map_or("cuBLAS".into(), |it| format!("cuDNN ({it})"));
                return Err(Failure::Mismatch(format!(
                    "in {precision} through {library}, element {at} is {found}, and on the CPU {expected}"
                )));
            }
        }
        Ok(())
    }

    /// The tasks, and after them one that picks these outputs.
    fn picking(&self, places: &[usize]) -> Standalone {
        let (mut tasks, output) = (self.tasks.clone(), self.instruction.output);
        let indices = tasks.input(Tensor::vector(places.iter().map(|&at| at as i64).collect()));
        let picked = tasks.buffer(DType::Float32, places.len());
        let lines = Lines { outer: 1, length: output.count, inner: 1 };
        let lookup = Lookup { lines, picks: places.len(), shared: true };
        tasks.push(Kernel::Gather(lookup), &[output, indices], picked);
        tasks.fetch(picked);
        tasks
    }

    /// The first and the last element, which lie in the corner tiles, and others at random.
    fn sums_of_products(&self, samples: usize) -> Vec<Sample> {
        let (Instruction { kernel, inputs, output }, mut random) =
            (&self.instruction, Key(0).stream());
        let places: Vec<_> = match output.count {
            all if all <= samples => (0..all).collect(),
            all => (2..samples)
                .map(|_| random.below(all as u64) as usize)
                .chain([0, all - 1])
                .collect(),
        };
        let sums = places.into_iter().map(|at| {
            let bias = inputs.get(2).map_or(0.0, |bias| self.noise[2].at(at % bias.count));
            let (mut sum, mut squares) = (f64::from(bias), 0.0);
            terms::for_each(kernel, at, |left, right| {
                let term = f64::from(self.noise[0].at(left)) * f64::from(self.noise[1].at(right));
                (sum, squares) = (sum + term, squares + term * term);
            });
            Sample { at, expected: sum as f32, scale: squares.sqrt() as f32 }
        });
        // An algorithm may round an element as coarsely as its neighbours, however small it is itself.
        let samples: Vec<_> = sums.collect();
        let scale = samples.iter().map(|it| it.scale).fold(0.0, f32::max);
        samples.into_iter().map(|sample| Sample { scale, ..sample }).collect()
    }

    /// All outputs of the first and the last head.
    fn outer_heads(&self, heads: Heads) -> Result<Vec<Sample>> {
        let Instruction { kernel, inputs, .. } = &self.instruction;
        let one = Heads { count: 1, ..heads };
        let (kernel, rows) = match kernel {
            Kernel::Attention(_) => (Kernel::Attention(one), &[heads.queries][..]),
            _ => (Kernel::AttentionGradient(one), &[heads.queries, heads.keys, heads.keys][..]),
        };
        let mut samples = Vec::new();
        for head in [0, heads.count - 1] {
            let mut tasks = Standalone::default();
            let inputs = inputs.iter().zip(&self.noise).map(|(input, noise)| {
                let each = input.count / heads.count;
                tasks.input(Tensor::vector(
                    (head * each..).take(each).map(|at| noise.at(at)).collect(),
                ))
            });
            let inputs: Vec<_> = inputs.collect();
            let output = tasks.buffer(DType::Float32, rows.iter().sum::<usize>() * heads.width);
            tasks.push(kernel.clone(), &inputs, output);
            tasks.fetch(output);

            let (expected, mut places, mut start) = (tasks.run_on_cpu()?, Vec::new(), 0);
            for each in rows.iter().map(|rows| rows * heads.width) {
                places.extend((start + head * each..).take(each));
                start += heads.count * each;
            }
            let scale = expected.iter().fold(0.0, |most, it| it.abs().max(most));
            samples.extend(places.into_iter().zip(expected).map(|(at, expected)| Sample {
                at,
                expected,
                scale,
            }));
        }
        Ok(samples)
    }
}

/// How far a buffer starts past an [`ALIGNMENT`].
fn skew(buffer: &Buffer) -> usize {
    let start = match buffer.place {
        Place::Arena(bytes) => bytes,
        Place::State(floats) | Place::GradBuffer(floats) => floats * size_of::<f32>(),
        Place::Constant(_) => 0,
    };
    start % ALIGNMENT
}
