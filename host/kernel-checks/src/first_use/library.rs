//! Checks of calls into cuBLAS and cuDNN. These choose their code by shape and alignment, so a call
//! is made just as the plan would make it, and the CPU works out a sample of its outputs.

use trainer_core::{DType, Key, Tensor};
use trainer_cuda::{Cost, Cuda};
use trainer_graph::{Buffer, ElementType, Instruction, Kernel, Lines, Lookup, Precision};

use super::{Sample, attention, is_close, terms};
use crate::Failure;
use crate::operations::tolerance;
use crate::standalone::{Noise, Standalone};

/// The products that the CPU spends on one call, and the bounds on its samples.
const TERMS: usize = 1 << 22;
const SAMPLES: [usize; 2] = [8, 1024];
/// Vector loads need no more, so finer differences count as the same call.
const VECTOR_BYTES: usize = 16;

pub struct LibraryCall {
    /// Fills every buffer with noise, so that an element that is not written shows.
    setup: Standalone,
    /// The call, and any epilogue.
    tasks: Vec<Instruction>,
    /// What each buffer holds at first.
    noise: Vec<(Buffer, Noise)>,
}

impl LibraryCall {
    /// `None` for a task that calls no library.
    pub fn new(task: &Instruction, epilogue: Option<&Instruction>) -> Option<Self> {
        use Kernel::*;
        let (Matmul(_)
        | Attention(_)
        | AttentionGradient(_)
        | Conv(_)
        | ConvInputGradient(_)
        | ConvWeightGradient(_)) = task.kernel
        else {
            return None;
        };
        let (mut setup, mut twins, mut noise) =
            (Standalone::default(), Vec::<(Buffer, Buffer)>::new(), Vec::new());
        for buffer in [task].into_iter().chain(epilogue).flat_map(Instruction::buffers) {
            if twins.iter().all(|(known, _)| known != buffer) {
                let twin = setup.buffer_like(buffer, buffer.count);
                twins.push((*buffer, twin));
                noise.extend(
                    (twin.element.dtype() == DType::Float32).then(|| (twin, setup.noise(twin))),
                );
            }
        }
        let twin =
            |buffer| twins.iter().find(|(known, _)| *known == buffer).expect("each has a twin").1;
        Some(Self {
            tasks: [task].into_iter().chain(epilogue).map(|it| it.moved(twin)).collect(),
            setup,
            noise,
        })
    }

    pub fn tasks(&self) -> &[Instruction] {
        &self.tasks
    }

    fn noise_of(&self, buffer: &Buffer) -> Noise {
        self.noise
            .iter()
            .find(|(known, _)| known == buffer)
            .expect("a library's operands are floats")
            .1
    }

    /// Tasks like those that the check adds.
    pub fn helpers(&self) -> Vec<Instruction> {
        self.picking(&[], &[(self.tasks[0].outputs[0], vec![0])]).tasks
    }

    pub fn subject(&self) -> String {
        let kinds = self.tasks.iter().map(|task| {
            let buffers = task
                .buffers()
                .map(|it| (it.element, (it.place.start() | VECTOR_BYTES).trailing_zeros()));
            // Layers differ in their streams of random numbers, which no library sees.
            let kernel = match task.kernel {
                Kernel::Attention(it) | Kernel::AttentionGradient(it) => {
                    format!("{} {:?}", task.kernel.name(), attention::with_first_stream(it))
                }
                ref other => format!("{other:?}"),
            };
            format!("{kernel} {:?}", Vec::from_iter(buffers))
        });
        kinds.collect()
    }

    pub fn check(&self, gpu: &mut Cuda, launches: &[Cost]) -> Result<(), Failure> {
        let call = &self.tasks[0];
        let precision = match gpu.settings().precision {
            Precision::Bf16 if call.inputs[0].element != ElementType::BFloat16 => Precision::F32,
            other => other,
        };
        let algorithm = launches.iter().find_map(|it| it.algorithm.as_deref());
        let library = algorithm.map_or("cuBLAS".into(), |it| format!("cuDNN ({it})"));
        let depth = launches.iter().map(|it| it.flops).sum::<usize>() / 2 / call.outputs[0].count;
        // These transform their operands, which costs float32 a few bits.
        let transforms = algorithm.is_some_and(|it| it.contains("Winograd") || it.contains("FFT"));
        let rounding = tolerance(if transforms && precision == Precision::F32 {
            Precision::Tf32
        } else {
            precision
        });
        let allowed = rounding + 4.0 * f32::EPSILON * (depth as f32).sqrt();
        let compare = |found: &[f32], samples: &[Sample], reference: &str| {
            let is_wrong = |(found, it): &(&f32, &Sample)| {
                !is_close(**found, it.expected, allowed * it.scale.max(it.expected.abs()))
            };
            let Some((found, Sample { at, expected, .. })) =
                found.iter().zip(samples).find(is_wrong)
            else {
                return Ok(());
            };
            Err(Failure::Mismatch(format!(
                "in {precision} through {library}, element {at} is {found}, and {reference} {expected}"
            )))
        };

        let (tasks, samples) = match call.kernel {
            Kernel::Attention(it) | Kernel::AttentionGradient(it) => {
                let noise = |buffer: &Buffer| self.noise_of(buffer);
                if algorithm.is_some() && it.dropout.is_some() {
                    attention::check_dropout(gpu, (self.setup.clone(), call), it)?;
                }
                attention::trial(call, it, algorithm.is_none(), &noise)?
            }
            _ => (
                vec![call.clone()],
                self.sums_of_products((TERMS / depth.max(1)).clamp(SAMPLES[0], SAMPLES[1])),
            ),
        };
        let picks = samples.chunk_by(|a, b| a.output == b.output);
        let picks =
            picks.map(|all| (call.outputs[all[0].output], all.iter().map(|it| it.at).collect()));
        compare(&self.picking(&tasks, &Vec::from_iter(picks)).run(gpu)?, &samples, "on the CPU")?;

        let [_, epilogue] = &self.tasks[..] else { return Ok(()) };
        let outputs = epilogue.outputs.iter().chain(&call.outputs);
        let picks = Vec::from_iter(
            outputs.map(|&output| (output, samples.iter().map(|it| it.at).collect())),
        );
        let apart = [call.clone(), Instruction { is_epilogue: false, ..epilogue.clone() }];
        let (found, expected) =
            (self.picking(&self.tasks, &picks).run(gpu)?, self.picking(&apart, &picks).run(gpu)?);
        // The epilogue may magnify a rounding without bound, so only most results must agree.
        let samples = samples
            .iter()
            .cycle()
            .zip(expected)
            .map(|(sample, expected)| Sample { expected, ..*sample });
        let samples = Vec::from_iter(samples);
        let wrong = (0..found.len())
            .map(|nth| compare(&found[nth..=nth], &samples[nth..=nth], "without its epilogue"));
        wrong.filter(Result::is_err).nth(found.len() / 8).unwrap_or(Ok(()))
    }

    /// The noise, these tasks, and then some that pick these elements of each buffer.
    fn picking(&self, tasks: &[Instruction], picks: &[(Buffer, Vec<usize>)]) -> Standalone {
        let mut all = self.setup.clone();
        all.tasks.extend_from_slice(tasks);
        for (output, places) in picks {
            let indices = all.input(Tensor::vector(places.iter().map(|&at| at as i64).collect()));
            let picked = all.buffer(output.element, places.len());
            let lines = Lines { outer: 1, length: output.count, inner: 1 };
            let lookup = Lookup { lines, picks: places.len(), shared: true };
            all.push(Kernel::Gather(lookup), &[*output, indices], &[picked]);
            all.fetch(picked);
        }
        all
    }

    /// The first and the last element, which lie in the corner tiles, and others at random.
    fn sums_of_products(&self, samples: usize) -> Vec<Sample> {
        let (Instruction { kernel, inputs, outputs, .. }, mut random) =
            (&self.tasks[0], Key(0).stream());
        let places: Vec<_> = match outputs[0].count {
            all if all <= samples => (0..all).collect(),
            all => (2..samples)
                .map(|_| random.below(all as u64) as usize)
                .chain([0, all - 1])
                .collect(),
        };
        let addend = inputs.get(2).or(outputs.first().filter(|_| kernel.updates_output()));
        let factors = [0, 1].map(|nth| self.noise_of(&inputs[nth]));
        let sums = places.into_iter().map(|at| {
            let addend = addend.map_or(0.0, |it| self.noise_of(it).at(at % it.count));
            let (mut sum, mut squares) = (f64::from(addend), f64::from(addend * addend));
            terms::for_each(kernel, at, |left, right| {
                let term = f64::from(factors[0].at(left)) * f64::from(factors[1].at(right));
                (sum, squares) = (sum + term, squares + term * term);
            });
            Sample { output: 0, at, expected: sum as f32, scale: squares.sqrt() as f32 }
        });
        // An algorithm may round an element as coarsely as its neighbours, however small it is itself.
        let samples: Vec<_> = sums.collect();
        let scale = samples.iter().map(|it| it.scale).fold(0.0, f32::max);
        samples.into_iter().map(|sample| Sample { scale, ..sample }).collect()
    }
}
