//! The steps of the optimizers that look at a whole tensor, and the cast of master weights, as
//! instructions that any device runs. The arithmetic is PyTorch's.

use std::collections::HashMap;

use trainer_core::op::{Binary, Compare, Unary};
use trainer_core::{Result, ensure};

use super::fusion;
use super::record::{self, Recording};
use super::schedule::Schedule;
use crate::ElementType::{BFloat16, Float32};
use crate::ops::matmul::{as_matrix, factor, product};
use crate::strided::row_major;
use crate::tape::{Tape, Tensor};
use crate::{
    Adafactor, AdjustLr, Buffer, Chain, Instruction, Kernel, Layout, Masters, Method, Muon,
    OptimizerSpec, Parameter, Place, PlanOptions, StateLayout, View,
};

/// It reads the gradient buffer and changes the state, once the other parameters have been stepped.
#[derive(Debug, Default)]
pub struct UpdatePlan {
    pub instructions: Vec<Instruction>,
    pub arena_bytes: usize,
    /// A device overwrites the first before each run, with a row of [`COLUMNS`](Self::COLUMNS) for
    /// each parameter: 1 if it is to change and else 0, the factor that clips the gradient's norm,
    /// its learning rate, and its count of steps.
    pub constants: Vec<trainer_core::Tensor>,
}

/// One parameter's step. All but the first two are scalars.
#[derive(Clone, Copy)]
struct Step<'t> {
    value: Tensor<'t>,
    gradient: Tensor<'t>,
    applies: Tensor<'t>,
    rate: Tensor<'t>,
    number: Tensor<'t>,
}

impl UpdatePlan {
    pub const COLUMNS: usize = 4;

    pub fn new(layout: &Layout, spec: &OptimizerSpec) -> Result<Self> {
        let (tape, state) = (Tape::default(), StateLayout::new(layout, &spec.method));
        tape.begin_backward();
        let zeros = vec![0f32; layout.parameters().len() * Self::COLUMNS];
        let (table, mut stores) = (tape.constant(trainer_core::Tensor::vector(zeros)), Vec::new());
        for (nth, (parameter, buffers)) in
            layout.parameters().iter().zip(&state.moments).enumerate()
        {
            let slot = &layout.slots()[parameter.slot];
            let (name, shape, (method, decay)) =
                (&slot.variable.name, &slot.variable.shape, slot.stepped_by(spec));
            if method.is_elementwise() || slot.buffer.count == 0 {
                continue;
            }
            let [applies, scale, rate, number] =
                [0, 1, 2, 3].map(|at| table.narrow(0, nth * Self::COLUMNS + at, 1).reshape(&[]));
            let mut gradient = gradient(&tape, layout, parameter) * scale;
            if let Some(limit) = spec.clip_value.map(|it| it as f32) {
                gradient = gradient.binary(Binary::Minimum, limit).binary(Binary::Maximum, -limit);
            }
            let (value, applies) =
                (tape.stored(slot.buffer, shape), applies.compare(Compare::Gt, 0.0));
            let step = Step { value, gradient, applies, rate, number };
            let shapes = method.moments(shape).into_iter().map(|(_, shape)| shape);
            let moments = buffers.iter().zip(shapes).map(|(&it, shape)| tape.stored(it, &shape));
            let mut moments = Vec::from_iter(moments);
            let change = match method {
                Method::Muon(muon) => {
                    ensure!(
                        shape.len() == 2,
                        "Muon trains only matrices, and `{name}` is {shape:?}"
                    );
                    step.muon(muon, &mut moments[0])
                }
                Method::Adafactor(adafactor) => step.adafactor(adafactor, &mut moments),
                _ => unreachable!("it is elementwise"),
            };
            let stepped = applies.select(value * (1.0 - rate * decay as f32) - change, value);
            stores.extend(moments.into_iter().zip(buffers.iter().map(|it| it.place)));
            stores.push((stepped, slot.buffer.place));
        }

        let (stores, (fetches, unreached)) =
            (record::stores(stores.into_iter()), Default::default());
        let (program, fields) = (tape.into_program(), HashMap::new());
        let mut recording = Recording { program, fields, fetches, totals: None, stores, unreached };
        let tasks = fusion::tasks(&mut recording, &PlanOptions::default());
        let schedule = Schedule::new(&recording, &tasks);
        let (arena_bytes, [.., mut instructions]) = (schedule.arena_bytes(), schedule.parts);
        instructions.extend(layout.masters().into_iter().flat_map(casts));
        Ok(Self { instructions, arena_bytes, constants: recording.program.constants })
    }
}

fn casts(Masters { weights, bf16_copies }: Masters) -> impl Iterator<Item = Instruction> {
    // A GPU's kernels count in 32 bits.
    const MOST: usize = 1 << 30;
    weights.pieces(MOST).zip(bf16_copies.pieces(MOST)).map(|(from, to)| {
        Instruction::new(Kernel::Chain(Chain::copy(View::whole(from.count))), &[from], &[to])
    })
}

/// Each gradient sum over its total, added up.
fn gradient<'t>(tape: &'t Tape, layout: &Layout, parameter: &Parameter) -> Tensor<'t> {
    let at = |offset, shape: &[usize]| {
        let (place, count) = (Place::GradBuffer(offset), shape.iter().product());
        tape.stored(Buffer { place, element: Float32, count }, shape)
    };
    let shares = layout.gradients().iter().map(|sum| {
        let total = at(layout.totals().start + sum.per, &[]).binary(Binary::Minimum, sum.most);
        let own =
            at(sum.offset + parameter.gradient, &layout.slots()[parameter.slot].variable.shape);
        total.compare(Compare::Ne, 0.0).select(own * (1.0 / total), 0.0)
    });
    shares.reduce(|sum, share| sum + share).expect("an objective has a term")
}

fn at_least(x: Tensor<'_>, least: f64) -> Tensor<'_> {
    x.binary(Binary::Maximum, least as f32)
}

fn mean<'t>(x: Tensor<'t>, axes: &[usize]) -> Tensor<'t> {
    x.sum(axes) / x.divisor(axes)
}

fn root_mean_square(x: Tensor<'_>) -> Tensor<'_> {
    mean(x * x, &row_major(x.rank())).unary(Unary::Sqrt)
}

impl<'t> Step<'t> {
    /// Moves a moment so far toward a target, if the step applies.
    fn approach(self, moment: &mut Tensor<'t>, target: Tensor<'t>, share: Tensor<'t>) {
        *moment = self.applies.select(*moment + share * (target - *moment), *moment);
    }

    /// Gives what is taken from the parameter.
    fn muon(self, muon: &Muon, buffer: &mut Tensor<'t>) -> Tensor<'t> {
        let Self { gradient, rate, .. } = self;
        self.approach(buffer, gradient, gradient.tape.full(&[], (1.0 - muon.momentum) as f32));
        let direction = match muon.nesterov {
            true => gradient + (*buffer - gradient) * muon.momentum as f32,
            false => *buffer,
        };
        let [rows, columns] = [0, 1].map(|axis| gradient.size(axis) as f64);
        let gain = match muon.adjust_lr_fn {
            AdjustLr::Original => (rows / columns).max(1.0).sqrt(),
            AdjustLr::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
            AdjustLr::SpectralUnclamped => (rows / columns).sqrt(),
        };
        orthogonalized(direction, muon).to(Float32) * (rate * gain as f32)
    }

    /// Likewise.
    fn adafactor(self, adafactor: &Adafactor, moments: &mut [Tensor<'t>]) -> Tensor<'t> {
        let (Self { value, gradient, rate, number, .. }, [tiny, least]) = (self, adafactor.eps);
        let (square, share) =
            (gradient * gradient, number.binary(Binary::Pow, adafactor.beta2_decay as f32));
        let variance = match moments {
            [rows, columns] => {
                let last = gradient.rank() - 1;
                self.approach(rows, mean(square, &[last]), share);
                self.approach(columns, mean(square, &[last - 1]), share);
                *rows * *columns / at_least(mean(*rows, &[last - 1]), tiny)
            }
            whole => {
                self.approach(&mut whole[0], square, share);
                whole[0]
            }
        };
        let update = gradient / at_least(variance, tiny * tiny).unary(Unary::Sqrt);
        let relative = rate.binary(Binary::Minimum, 1.0 / number.unary(Unary::Sqrt));
        let clipping = at_least(root_mean_square(update) / adafactor.d as f32, 1.0);
        update * (at_least(root_mean_square(value), least) * relative / clipping)
    }
}

/// By Newton and Schulz's iteration, which magnifies rounding. So it rounds to bfloat16 just where
/// PyTorch does.
fn orthogonalized<'t>(matrix: Tensor<'t>, muon: &Muon) -> Tensor<'t> {
    let upright = |x: Tensor<'t>| if matrix.size(0) > matrix.size(1) { x.transposed() } else { x };
    let narrow = |x: Tensor<'t>| factor(x, BFloat16);
    let plus = |times: f64, x: Tensor<'t>, y: Tensor<'t>| narrow(x.to(Float32) * times as f32 + y);
    let ([a, b, c], wide) = (muon.ns_coefficients, narrow(upright(as_matrix(matrix))));
    let squares = wide.to(Float32) * wide.to(Float32);
    let norm = squares.sum(&[1, 2]).unary(Unary::Sqrt);
    let mut x = narrow(wide / at_least(norm, muon.eps).to(BFloat16));
    for _ in 0..muon.ns_steps {
        let gram = product(x, x.transposed(), None, BFloat16);
        let polynomial = plus(b, gram, product(gram, gram, None, Float32) * c as f32);
        x = plus(a, x, product(polynomial, x, None, Float32));
    }
    upright(x).reshape(&matrix.shape())
}
