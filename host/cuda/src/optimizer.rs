//! The tables and launches of optimizer.cu.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use trainer_core::Result;
use trainer_graph::{BufferRule, Layout, Method, OptimizerSpec};

use crate::driver::{Address, Memory, Stream};
use crate::modules::{Family, Modules};
use crate::operation::{At, Bases, Launch};
use crate::transfer::Transfer;

/// The elements that one block takes.
const PIECE: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(C)]
struct Piece {
    gradient: u64,
    state: u64,
    flag: u64,
    decay: f64,
    /// The length, the parameter, its group, and padding.
    rest: [u32; 4],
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
    padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Rule {
    betas: [f64; 2],
    eps: f64,
    clip_norm: f64,
    clip_value: f64,
    method: u32,
    padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Verdict {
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
plain_data!(Piece, Move, Rule, Verdict);

pub(crate) struct Optimizer {
    /// Its parts of the image, in order: two moments, which may be empty, and the step counts.
    pub memory: [Memory; 3],
    pub rates: Memory,
    pub verdict: Memory,
    launches: Vec<Launch>,
    _tables: Vec<Memory>,
}

impl Optimizer {
    pub fn new(
        layout: &Layout,
        spec: &OptimizerSpec,
        state: Address,
        modules: &mut Modules,
        (stream, transfer): (&Stream, &mut Transfer),
    ) -> Result<Self> {
        let mut tables = Vec::new();
        let mut table = |bytes: &[u8]| -> Result<At> {
            let memory = Memory::new(bytes.len())?;
            transfer.upload_large(stream, memory.address, bytes)?;
            let at = At::Fixed(memory.address);
            tables.push(memory);
            Ok(at)
        };
        let zeros = |bytes| -> Result<Memory> {
            let memory = Memory::new(bytes)?;
            stream.zero(memory.address, bytes.max(1)).map(|()| memory)
        };
        let (pieces, parameters, rule) = (pieces(layout, spec), layout.parameters(), rule(spec)?);
        let length: usize = pieces.iter().map(|piece| piece.rest[0] as usize).sum();
        let moment = |nth| {
            zeros(if nth < spec.method.moments().len() { length * size_of::<f32>() } else { 0 })
        };
        let memory = [moment(0)?, moment(1)?, zeros(parameters.len() * size_of::<u64>())?];
        let groups = 1 + layout.slots().iter().map(|slot| slot.group).max().unwrap_or(0);
        let (rates, verdict) = (zeros(groups * size_of::<f64>())?, zeros(size_of::<Verdict>())?);

        let total = |per| (layout.totals().start + per) as u64;
        let shares: Vec<_> =
            layout.gradients().iter().map(|sum| [sum.offset as u64, total(sum.per)]).collect();
        let (share_table, piece_table) =
            (table(bytemuck::cast_slice(&shares))?, table(bytemuck::cast_slice(&pieces))?);
        let squares = table(&vec![0; pieces.len() * size_of::<f64>()])?;
        let [first, second, steps, rate_table, outcome] =
            [&memory[0], &memory[1], &memory[2], &rates, &verdict].map(|it| At::Fixed(it.address));
        let (sums, state, floats) =
            (At::Sums(0), At::Fixed(state), |at: usize| At::Sums(at * size_of::<f32>()));
        let (rest, flags) =
            (length * shares.len(), parameters.first().map_or(0, |first| first.flag));

        let mut launch = |name, blocks, pointers: &[At]| -> Result<Launch> {
            let launch = Launch::of_blocks(modules.function(Family::Optimizer, name)?, blocks);
            Ok(pointers.iter().copied().fold(launch, Launch::pointer))
        };
        let measure = launch("measure", pieces.len(), &[squares, sums, piece_table, share_table])?;
        let decide = launch("decide", 1, &[outcome, steps, squares])?.count(pieces.len());
        let decide = decide.pointer(floats(rest)).count(layout.sums_len() - rest);
        let descend = launch(
            "descend",
            pieces.len(),
            &[state, first, second, steps, sums, piece_table, share_table],
        )?;
        let mut launches = vec![
            measure.count(shares.len()),
            decide.pointer(floats(flags)).count(parameters.len()).value(rule),
            descend.count(shares.len()).pointer(rate_table).pointer(outcome).value(rule),
        ];
        for moves in rounds_of_moves(layout) {
            let pointers = [state, sums, table(bytemuck::cast_slice(&moves))?, outcome];
            launches.push(launch("move_buffers", moves.len(), &pointers)?);
        }
        Ok(Self { memory, rates, verdict, launches, _tables: tables })
    }

    /// The rates must be in place.
    pub fn enqueue(&self, stream: &Stream, sums: Address) -> Result<()> {
        let bases = Bases { sums, ..Bases::default() };
        self.launches.iter().try_for_each(|launch| launch.enqueue(stream, &bases))
    }
}

fn cut(length: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(PIECE).map(move |start| start..length.min(start + PIECE))
}

fn pieces(layout: &Layout, spec: &OptimizerSpec) -> Vec<Piece> {
    let pieces = layout.parameters().iter().enumerate().flat_map(|(nth, parameter)| {
        let slot = &layout.slots()[parameter.slot];
        cut(slot.range().len()).map(move |part| Piece {
            gradient: (parameter.gradient + part.start) as u64,
            state: (slot.offset + part.start) as u64,
            flag: parameter.flag as u64,
            decay: slot.weight_decay.unwrap_or(spec.weight_decay),
            rest: [part.len(), nth, slot.group, 0].map(|number| number as u32),
        })
    });
    pieces.collect()
}

/// Buffers change in the layout's order. Those that do not depend on each other share a round.
fn rounds_of_moves(layout: &Layout) -> Vec<Vec<Move>> {
    let (mut rounds, mut round, mut written, mut read) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for update in layout.updates() {
        let own = layout.slots()[update.slot].range();
        let (rule, source, momentum, followed) = match update.rule {
            BufferRule::Average { offset, momentum } => (0, offset, momentum, None),
            BufferRule::Follow { slot, momentum } => {
                (1, layout.slots()[slot].offset, momentum, Some(slot))
            }
            BufferRule::Count => (2, 0, 0.0, None),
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
            padding: 0,
        });
        round.extend(moves);
    }
    rounds.push(round);
    rounds
}

fn rule(spec: &OptimizerSpec) -> Result<Rule> {
    spec.check()?;
    let [clip_norm, clip_value] =
        [spec.clip_norm, spec.clip_value].map(|limit| limit.unwrap_or(f64::INFINITY));
    let (method, betas, eps) = match spec.method {
        Method::Sgd { momentum: 0.0, .. } => (0, [0.0; 2], 0.0),
        Method::Sgd { momentum, dampening, nesterov } => {
            (1 + u32::from(nesterov), [momentum, dampening], 0.0)
        }
        Method::Adam { betas, eps, decoupled } => (3 + u32::from(decoupled), betas, eps),
    };
    Ok(Rule { betas, eps, clip_norm, clip_value, method, padding: 0 })
}
