//! Gives each value a place for as long as it is read.

use super::arena::Arena;
use super::fusion::Task;
use super::record::Recording;
use crate::tape::{Phase, Program, Source, Value, Work};
use crate::{Buffer, Chain, Instruction, Kernel, Operand, Place, View};

/// Task `n` runs at `2n + 1`, so that the pause has a time between two tasks.
type Time = usize;
const END: Time = Time::MAX;

fn time_of(task: usize) -> Time {
    2 * task + 1
}

pub(super) struct Schedule<'a> {
    program: &'a Program,
    /// The prologue, the forward part and the backward part.
    pub parts: [Vec<Instruction>; 3],
    last_reads: Vec<Option<Time>>,
    places: Vec<Option<Place>>,
    arena: Arena,
}

impl<'a> Schedule<'a> {
    pub fn new(recording: &'a Recording, tasks: &[Task]) -> Self {
        let (program, (parts, arena)) = (&recording.program, Default::default());
        let count = program.values.len();
        let mut this = Self {
            program,
            parts,
            last_reads: vec![None; count],
            places: vec![None; count],
            arena,
        };
        let pause = tasks.partition_point(|task| task.phase != Phase::Backward);
        this.find_last_reads(recording, tasks, 2 * pause);
        this.place_stores(recording, tasks);

        this.place_sources(|source| !matches!(source, Source::Seed { .. }));
        (0..pause).for_each(|at| this.add(tasks, at));
        recording.fetches.iter().for_each(|it| this.release_if(it.2, 2 * pause));
        this.place_sources(|source| matches!(source, Source::Seed { .. }));
        (pause..tasks.len()).for_each(|at| this.add(tasks, at));
        this
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena.size()
    }

    /// The arena, and the most that a kernel needs beside it.
    pub fn peak_bytes(&self) -> usize {
        let scratch = self.parts.iter().flatten().map(|each| each.kernel.scratch_floats());
        scratch
            .max()
            .unwrap_or(0)
            .saturating_mul(size_of::<f32>())
            .saturating_add(self.arena_bytes())
    }

    /// The buffer of a value that is needed.
    pub fn buffer(&self, value: Value) -> Buffer {
        let (info, place) = (self.program[value], self.places[value.0]);
        Buffer {
            place: place.expect("a value is placed before it is read"),
            element: info.element,
            count: info.count,
        }
    }

    /// The values that nothing computes, and that are needed.
    pub fn sources(&self) -> impl Iterator<Item = (&'a Source, Buffer)> {
        let placed = sources(self.program).filter(|(_, value)| self.places[value.0].is_some());
        placed.map(|(source, value)| (source, self.buffer(value)))
    }

    fn find_last_reads(&mut self, recording: &Recording, tasks: &[Task], pause: Time) {
        let mut read = |value: Value, time| {
            self.last_reads[value.0] = self.last_reads[value.0].max(Some(time))
        };
        // The prologue's results must be there for the next micro-batch too.
        let lasts = |value: Value| recording.program.maker(value).phase == Phase::Prologue;
        for (at, task) in tasks.iter().enumerate() {
            let time =
                time_of(at + usize::from(tasks.get(at + 1).is_some_and(|next| next.is_epilogue)));
            task.outputs.iter().for_each(|&output| read(output, time_of(at)));
            for &input in &task.inputs {
                read(input, if task.phase != Phase::Prologue && lasts(input) { END } else { time });
            }
        }
        recording.results().for_each(|value| read(value, if lasts(value) { END } else { pause }));
        recording
            .stores
            .iter()
            .map(|it| it.0)
            .chain(recording.totals)
            .for_each(|value| read(value, END));
    }

    /// The input that a kernel can update where it lies, since nothing else needs it.
    fn updated_input(&self, tasks: &[Task], at: usize) -> Option<Value> {
        let task = &tasks[at];
        let (&last, others) = task.inputs.split_last().filter(|_| task.kernel.updates_output())?;
        let (maker, now) = (self.program.maker(last), time_of(at));
        let has_epilogue = tasks.get(at + 1).filter(|next| next.is_epilogue);
        let is_last_read = match has_epilogue {
            Some(next) => self.last_reads[last.0] == Some(now + 2) && !next.inputs.contains(&last),
            None => self.last_reads[last.0] == Some(now),
        };
        let is_own = maker.phase == task.phase && !matches!(maker.work, Work::Source(_));
        (is_last_read && is_own && !others.contains(&last)).then_some(last)
    }

    /// Kernels write straight into the gradient buffer, and so do those whose results they update.
    fn place_stores(&mut self, recording: &Recording, tasks: &[Task]) {
        for &(value, place) in &recording.stores {
            self.places[value.0] = Some(place);
        }
        for (at, task) in tasks.iter().enumerate().rev() {
            if let Some(input) = self.updated_input(tasks, at) {
                self.places[input.0] = self.places[task.outputs[0].0];
            }
        }
    }

    fn place_sources(&mut self, is_due: impl Fn(&Source) -> bool) {
        for (source, value) in sources(self.program).filter(|(source, _)| is_due(source)) {
            match *source {
                _ if self.last_reads[value.0].is_none() => {}
                Source::Field(_) | Source::Seed { .. } => self.allocate(value),
                Source::Stored(place, _) => self.places[value.0] = Some(place),
                Source::Constant(nth) => self.places[value.0] = Some(Place::Constant(nth)),
            }
        }
    }

    fn add(&mut self, tasks: &[Task], at: usize) {
        let (task, now, updated) = (&tasks[at], time_of(at), self.updated_input(tasks, at));
        updated.into_iter().for_each(|input| self.hand_over(input, task.outputs[0]));
        let product = task.is_epilogue.then(|| &tasks[at - 1]);
        if let Kernel::Chain(chain) = &task.kernel {
            self.store_in_place(chain, task, product, now);
        }
        task.outputs.iter().for_each(|&output| self.allocate(output));

        let [mut inputs, outputs] = [&task.inputs, &task.outputs]
            .map(|all| Vec::from_iter(all.iter().map(|&it| self.buffer(it))));
        let part = &mut self.parts[task.phase as usize];
        let first = inputs.pop_if(|_| task.kernel.updates_output()).filter(|_| updated.is_none());
        if outputs.iter().any(|output| output.count > 0) {
            let copy = |from: Buffer| {
                Instruction::new(
                    Kernel::Chain(Chain::copy(View::whole(from.count))),
                    &[from],
                    &outputs[..1],
                )
            };
            part.extend(first.map(copy));
            part.push(Instruction {
                kernel: task.kernel.clone(),
                inputs,
                outputs,
                is_epilogue: task.is_epilogue,
            });
        }
        let read = task.inputs.iter().chain(product.iter().flat_map(|it| &it.inputs));
        read.chain(&task.outputs).for_each(|&value| self.release_if(value, now));
    }

    /// A chain stores over what it is the last to read, which is in the cache by then. The result of
    /// the `product` that it is the epilogue of comes first.
    fn store_in_place(&mut self, chain: &Chain, task: &Task, product: Option<&Task>, now: Time) {
        let candidates = product.iter().map(|it| it.outputs[0]).chain(task.inputs.iter().copied());
        for input in candidates {
            let (info, mut loads) =
                (self.program[input], task.inputs.iter().zip(&chain.loads).enumerate());
            let is_free = self.last_reads[input.0] == Some(now)
                && matches!(self.places[input.0], Some(Place::Arena(_)))
                && product.is_none_or(|it| !it.inputs.contains(&input))
                && product.is_none_or(|it| it.outputs[0] != input || !task.keeps_product)
                && loads.all(|(nth, (&other, view))| {
                    other != input
                        || view.is_whole(info.count) && !chain.stores.contains(&Operand::Load(nth))
                });
            let fits = |it: &&Value| {
                self.places[it.0].is_none() && self.program[**it].element == info.element
            };
            if let Some(&output) =
                task.outputs[..chain.stores.len()].iter().find(fits).filter(|_| is_free)
            {
                self.hand_over(input, output);
            }
        }
    }

    fn hand_over(&mut self, from: Value, to: Value) {
        (self.places[to.0], self.last_reads[from.0]) = (self.places[from.0], None);
    }

    fn allocate(&mut self, value: Value) {
        let info = self.program[value];
        self.places[value.0].get_or_insert_with(|| {
            Place::Arena(self.arena.take(info.count * info.element.bytes()))
        });
    }

    fn release_if(&mut self, value: Value, now: Time) {
        // A task may read a value twice, and must release it once.
        if self.last_reads[value.0].take_if(|last| *last == now).is_some()
            && let buffer @ Buffer { place: Place::Arena(offset), .. } = self.buffer(value)
        {
            self.arena.give_back(offset, buffer.bytes());
        }
    }
}

fn sources(program: &Program) -> impl Iterator<Item = (&Source, Value)> {
    program.entries.iter().filter_map(|entry| match &entry.work {
        Work::Source(source) => Some((source, entry.outputs[0])),
        _ => None,
    })
}
