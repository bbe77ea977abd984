//! Joins neighbouring elementwise instructions into chains, each of which a device can run as one
//! pass that keeps its intermediate values out of memory.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Buffer, Instruction, Place};

/// Keeps a chain within a kernel's registers and parameters.
pub const LONGEST_CHAIN: usize = 24;

#[derive(Clone, Debug)]
pub enum Task {
    Single(Instruction),
    Chain(Chain),
}

/// Links that make `count` elements each, element `i` from elements `i` alone.
#[derive(Clone, Debug)]
pub struct Chain {
    pub count: usize,
    /// What it reads from memory. Element `i` is at `i / run % count`.
    pub loads: Vec<Buffer>,
    pub links: Vec<Link>,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub instruction: Instruction,
    pub operands: Vec<Operand>,
    /// Whether anything outside the chain reads its output.
    pub is_stored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Load(usize),
    Link(usize),
}

impl Task {
    /// All that it reads or writes in memory.
    pub fn buffers(&self) -> Vec<Buffer> {
        match self {
            Self::Single(one) => one.inputs.iter().copied().chain([one.output]).collect(),
            Self::Chain(chain) => chain.loads.iter().copied().chain(chain.stores()).collect(),
        }
    }

    /// All that it writes in memory.
    pub fn outputs(&self) -> impl Iterator<Item = Buffer> {
        let (single, chain) = match self {
            Self::Single(one) => (Some(one.output), None),
            Self::Chain(chain) => (None, Some(chain)),
        };
        single.into_iter().chain(chain.into_iter().flat_map(Chain::stores))
    }

    /// The same work on other buffers.
    #[must_use]
    pub fn moved(&self, to: impl Fn(Buffer) -> Buffer) -> Self {
        let shift = |Instruction { inputs, output, .. }: &mut Instruction| {
            inputs.iter_mut().chain([output]).for_each(|buffer| *buffer = to(*buffer));
        };
        let mut task = self.clone();
        match &mut task {
            Self::Single(one) => shift(one),
            Self::Chain(Chain { loads, links, .. }) => {
                loads.iter_mut().for_each(|load| *load = to(*load));
                links.iter_mut().for_each(|link| shift(&mut link.instruction));
            }
        }
        task
    }
}

impl Chain {
    pub fn stores(&self) -> impl Iterator<Item = Buffer> {
        self.links.iter().filter(|link| link.is_stored).map(|link| link.instruction.output)
    }

    /// The arena was planned for one instruction at a time, so a later link may store where an
    /// earlier one loads. That is safe only if each element stays with its own thread.
    fn is_safe(&self) -> bool {
        self.stores().all(|store| {
            let is_aligned = |load: &Buffer| {
                load.place == store.place && (load.dtype, load.count) == (store.dtype, store.count)
            };
            self.loads.iter().all(|load| !overlap(load, &store) || is_aligned(load))
        })
    }
}

fn overlap(a: &Buffer, b: &Buffer) -> bool {
    match (a.place, b.place) {
        (Place::Arena(at), Place::Arena(other)) => at < other + b.bytes() && other < at + a.bytes(),
        _ => false,
    }
}

fn is_elementwise(instruction: &Instruction) -> bool {
    instruction.kernel.is_elementwise() && instruction.inputs.iter().all(|input| input.count > 0)
}

/// The forward part's tasks and the backward part's. Between them the host reads some places, and
/// writes others.
pub(crate) fn fuse(
    [forward, backward]: [&[Instruction]; 2],
    in_pause: [&[Place]; 2],
) -> [Vec<Task>; 2] {
    let (all, pause) = (Vec::from_iter(forward.iter().chain(backward)), forward.len());
    let flow = Flow::new(in_pause, &all, pause);
    [0..pause, pause..all.len()].map(|part| flow.tasks(part))
}

/// Which instruction made each operand, and when each output is last read.
struct Flow<'a, 'p> {
    instructions: &'a [&'p Instruction],
    makers: Vec<Vec<Option<usize>>>,
    last_reads: Vec<usize>,
}

impl<'a, 'p> Flow<'a, 'p> {
    fn new(
        [read_in_pause, written_in_pause]: [&[Place]; 2],
        instructions: &'a [&'p Instruction],
        pause: usize,
    ) -> Self {
        let (mut latest, mut makers) = (HashMap::<Place, usize>::new(), Vec::new());
        let mut last_reads = vec![0; instructions.len()];
        for at in 0..=instructions.len() {
            if at == pause {
                let read = read_in_pause.iter().filter_map(|place| latest.get(place));
                read.for_each(|&maker| last_reads[maker] = usize::MAX);
                written_in_pause.iter().for_each(|place| _ = latest.remove(place));
            }
            let Some(Instruction { inputs, output, .. }) = instructions.get(at) else { break };
            let found: Vec<_> =
                inputs.iter().map(|input| latest.get(&input.place).copied()).collect();
            found.iter().flatten().for_each(|&maker| last_reads[maker] = last_reads[maker].max(at));
            makers.push(found);
            latest.insert(output.place, at);
            if let Place::GradBuffer(_) = output.place {
                last_reads[at] = usize::MAX;
            }
        }
        Self { instructions, makers, last_reads }
    }

    fn tasks(&self, part: Range<usize>) -> Vec<Task> {
        let (mut tasks, mut start) = (Vec::new(), part.start);
        while start < part.end {
            let first = self.instructions[start];
            let fits = |&at: &usize| {
                let next = self.instructions[at];
                is_elementwise(next) && next.output.count == first.output.count
            };
            let longest = (start..part.end).take(LONGEST_CHAIN).take_while(fits).count();
            let mut chains = (1..=longest).rev().map(|length| self.chain(start..start + length));
            let chain = chains.find(Chain::is_safe);
            start += chain.as_ref().map_or(1, |chain| chain.links.len());
            tasks.push(chain.map_or_else(|| Task::Single(first.clone()), Task::Chain));
        }
        tasks
    }

    fn chain(&self, span: Range<usize>) -> Chain {
        let mut loads = Vec::new();
        let links = span.clone().map(|at| {
            let instruction = self.instructions[at];
            let operands = instruction.inputs.iter().zip(&self.makers[at]).map(|(input, maker)| {
                if let Some(maker) = maker.filter(|maker| span.contains(maker)) {
                    return Operand::Link(maker - span.start);
                }
                Operand::Load(loads.iter().position(|load| load == input).unwrap_or_else(|| {
                    loads.push(*input);
                    loads.len() - 1
                }))
            });
            Link {
                instruction: instruction.clone(),
                operands: operands.collect(),
                is_stored: self.last_reads[at] >= span.end,
            }
        });
        let links = links.collect();
        Chain { count: self.instructions[span.start].output.count, loads, links }
    }
}
