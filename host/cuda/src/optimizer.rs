//! The tables and launches of optimizer.cu.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use trainer_core::Result;
use trainer_graph::{
    BufferRule, Layout, Method, Momentum, OptimizerSpec, StateLayout, UpdatePlan, UpdateStage,
};

use crate::compile::program::pack_constants;
use crate::compile::{Compiler, Target};
use crate::cost::Cost;
use crate::driver::Address;
use crate::modules::Family;
use crate::operation::{Call, Launch, Operation};
use crate::slice::{Base, Bases, Slice};

/// The elements that one block takes.
const PIECE: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
struct Piece {
    gradient: u64,
    values: u64,
    moments: [u64; 2],
    flag: u64,
    rate_scale: f64,
    decay: f64,
    betas: [f64; 2],
    eps: f64,
    /// The length, the parameter, its group, and its method.
    rest: [u32; 4],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Share {
    offset: u64,
    total: u64,
    most: f32,
    padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Move {
    state: u64,
    source: u64,
    weight: u64,
    length: u32,
    rule: u32,
    momentum: f32,
    rate: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct StepStatus {
    pub norm: f64,
    scale: f32,
    pub applied: u32,
}

macro_rules! plain_data {
    ($($type:ty),*) => {$(
        // SAFETY: it is `repr(C)` and all numbers, with its padding spelt out.
        unsafe impl Zeroable for $type {}
        // SAFETY: likewise.
        unsafe impl Pod for $type {}
    )*};
}
plain_data!(Piece, Share, Move, StepStatus);

/// Gives the address of so many bytes of device memory, which hold these and then zeros.
pub(crate) type Allocate<'a> = &'a mut dyn FnMut(usize, &[u8]) -> Result<Address>;

/// The parts of an update, between which a sharded run's ranks exchange results.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Measure,
    Parameters,
    Buffers,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Measure, Self::Parameters, Self::Buffers];
}

pub(crate) struct Optimizer {
    /// They must be in place before the operations run.
    pub rates: Slice,
    pub status: Slice,
    /// For each parameter, the sum of its gradient's squares. There is room for one at the least.
    pub squares: Slice,
    stages: [Vec<Operation>; 3],
    /// What the operations need of each.
    pub arena_bytes: usize,
    pub scratch_bytes: usize,
}

impl Optimizer {
    pub fn stage(&self, stage: Stage) -> &[Operation] {
        &self.stages[stage as usize]
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.stages.iter().flatten()
    }

    pub fn new(
        layout: &Layout,
        spec: &OptimizerSpec,
        target: Target,
        allocate: Allocate,
    ) -> Result<Self> {
        spec.check()?;
        let (state_layout, parameters) =
            (StateLayout::new(layout, &spec.method), layout.parameters());
        let (pieces, state) = (pieces(layout, &state_layout, spec), target.fixtures.state);
        let edge = |nth| pieces.partition_point(|piece| (piece.rest[1] as usize) < nth) as u32;
        let edges = Vec::from_iter((0..=parameters.len()).map(edge));
        let shares = Vec::from_iter(layout.gradients().iter().map(|sum| Share {
            offset: sum.offset as u64,
            total: (layout.totals().start + sum.per) as u64,
            most: sum.most,
            padding: 0,
        }));

        let float = size_of::<f32>();
        let steps = Slice::at(state, state_layout.bytes)
            .part(state_layout.floats * float, parameters.len() * size_of::<u64>());
        let mut zeros = |bytes| allocate(bytes, &[]).map(|at| Slice::at(at, bytes));
        let rates = zeros(layout.rate_count() * size_of::<f64>())?;
        let status = zeros(size_of::<StepStatus>())?;
        let square_count = parameters.len().max(1);
        let piece_squares = zeros(pieces.len() * size_of::<f64>())?;
        let squares = zeros(square_count * size_of::<f64>())?;
        let mut table =
            |bytes: &[u8]| allocate(bytes.len(), bytes).map(|at| Slice::at(at, bytes.len()));
        let (share_table, piece_table) = (table(cast_slice(&shares))?, table(cast_slice(&pieces))?);

        let sums = |start: usize, floats: usize| {
            Slice::new(Base::GradBuffer, start * float, floats * float)
        };
        let (rest, flags) = (layout.tail().start, parameters.first().map_or(0, |first| first.flag));
        let launch = |name, blocks| Launch::of_blocks(Family::Optimizer.kernel(name), blocks);
        let of_gradients = |launch: Launch| {
            launch.reads(sums(0, rest)).reads(piece_table).reads(share_table).count(shares.len())
        };
        let decide = launch("decide", 1).writes(status).updates(steps).reads(squares);
        let decide = decide.count(square_count).reads(sums(rest, layout.grad_len() - rest));
        let decide = decide.count(layout.grad_len() - rest).reads(sums(flags, parameters.len()));
        let plan = UpdatePlan::new(layout, spec)?;
        let (packed, mut constants) = pack_constants(&plan.constants);
        let coefficients = table(&packed)?.at_most(plan.constants[0].bytes());
        constants.iter_mut().for_each(|start| *start += coefficients.address(&Bases::default()));
        let stepped = parameters.iter().zip(&state_layout.moments).map(|(each, moments)| {
            let slot = &layout.slots()[each.slot];
            usize::from(slot.stepped_by(spec).0.is_elementwise())
                * (1 + moments.len())
                * slot.buffer.bytes()
        });
        let descend = launch("descend", pieces.len()).updates(Slice::at(state, stepped.sum()));
        let [clip_norm, clip_value] =
            [spec.clip_norm, spec.clip_value].map(|limit| limit.unwrap_or(f64::INFINITY));
        let descend = of_gradients(descend.writes(coefficients).reads(steps));
        let add_squares =
            launch("add_squares", parameters.len()).writes(squares).reads(piece_squares);
        let mut moves = |stage| {
            let launches = rounds_of_moves(layout, stage).into_iter().map(|moves| {
                let moved: usize = moves.iter().map(|it| it.length as usize).sum();
                let launch =
                    launch("move_buffers", moves.len()).updates(Slice::at(state, moved * float));
                let launch = launch.reads(sums(0, moved)).reads(table(cast_slice(&moves))?);
                Ok(launch.reads(rates).reads(status))
            });
            launches.collect::<Result<Vec<_>>>()
        };
        let (before, after) = (moves(UpdateStage::BeforeStep)?, moves(UpdateStage::AfterStep)?);
        let decide = decide.count(parameters.len()).value(clip_norm);
        let descend = descend.reads(rates).reads(status).value(clip_value as f32);
        let launches = [
            vec![
                of_gradients(launch("measure", pieces.len()).writes(piece_squares)),
                add_squares.reads(table(cast_slice(&edges))?),
            ],
            [decide].into_iter().chain(before).chain([descend]).collect(),
            after,
        ];
        let mut calls = launches.map(|all| {
            Vec::from_iter(all.into_iter().filter(|it| !it.is_empty()).map(Call::Launch))
        });
        let mut compiler = Compiler::new(Target { constants: &constants, ..target });
        calls[Stage::Parameters as usize]
            .extend(compiler.compile(&plan.instructions)?.into_iter().map(|it| it.call));
        let operation = |call| Operation { call, task: Cost::UPDATE.into() };
        let stages = calls.map(|all| all.into_iter().map(operation).collect());
        let (arena_bytes, scratch_bytes) = (plan.arena_bytes, compiler.most_scratch);
        Ok(Self { rates, status, squares, stages, arena_bytes, scratch_bytes })
    }
}

fn cut(length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(PIECE).map(move |start| start..length.min(start + PIECE))
}

fn pieces(layout: &Layout, state: &StateLayout, spec: &OptimizerSpec) -> Vec<Piece> {
    let pieces = layout.parameters().iter().enumerate().flat_map(|(nth, parameter)| {
        let slot = &layout.slots()[parameter.slot];
        let (method, decay) = slot.stepped_by(spec);
        let (method, betas, eps) = match *method {
            Method::Sgd { momentum: 0.0, .. } => (0, [0.0; 2], 0.0),
            Method::Sgd { momentum, dampening, nesterov } => {
                (1 + usize::from(nesterov), [momentum, dampening], 0.0)
            }
            Method::Adam { betas, eps, decoupled } => (3 + usize::from(decoupled), betas, eps),
            Method::Muon(_) | Method::Adafactor(_) => (5, [0.0; 2], 0.0),
        };
        let moments = [0, 1].map(|at| state.moments[nth].get(at).map_or(0, |it| it.place.start()));
        cut(slot.buffer.count).map(move |part| Piece {
            gradient: (parameter.gradient + part.start) as u64,
            values: (slot.range().start + part.start) as u64,
            moments: moments.map(|bytes| (bytes / size_of::<f32>() + part.start) as u64),
            flag: parameter.flag as u64,
            rate_scale: slot.rate_scale,
            decay,
            betas,
            eps,
            rest: [part.len(), nth, slot.group, method].map(|number| number as u32),
        })
    });
    pieces.collect()
}

/// Buffers change in the layout's order. Those that do not depend on each other share a round.
fn rounds_of_moves(layout: &Layout, stage: UpdateStage) -> Vec<Vec<Move>> {
    let (mut rounds, mut round, mut written, mut read) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for update in layout.updates_at(stage) {
        let own = layout.slots()[update.slot].range();
        let (rule, source, momentum, followed) = match update.rule {
            BufferRule::Average { offset, momentum } => {
                (0, offset, Momentum::Constant(momentum), None)
            }
            BufferRule::Follow { slot, momentum } => {
                (1, layout.slots()[slot].range().start, momentum, Some(slot))
            }
            BufferRule::Count => (2, 0, Momentum::Constant(0.0), None),
        };
        let (momentum, rate) = match momentum {
            Momentum::Constant(momentum) => (momentum, u32::MAX),
            Momentum::Rate(at) => (0.0, at as u32),
        };
        if read.contains(&update.slot) || followed.is_some_and(|slot| written.contains(&slot)) {
            rounds.push(std::mem::take(&mut round));
            (written, read) = Default::default();
        }
        written.push(update.slot);
        read.extend(followed);
        let moves = cut(own.len()).map(|part| Move {
            state: (own.start + part.start) as u64,
            source: (source + part.start) as u64,
            weight: (source + own.len()) as u64,
            length: part.len() as u32,
            rule,
            momentum,
            rate,
        });
        round.extend(moves);
    }
    rounds.push(round);
    rounds
}
