//! Picks the tape's entries that are needed, and gives each a place for as long as it is read.

use std::ops::Range;

use super::arena::Arena;
use super::record::Recording;
use super::{Buffer, Instruction, Place};
use crate::tape::{Entry, Source, Tape, Value};
use crate::{Kernel, View};

/// When a value is read for the last time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastUse {
    Never,
    Entry(Value),
    Pause,
    End,
}

pub(super) struct Schedule {
    pub forward: Vec<Instruction>,
    pub backward: Vec<Instruction>,
    /// For each value, the one whose buffer it shares: itself, unless it is detached or composite.
    owners: Vec<Value>,
    last_uses: Vec<LastUse>,
    buffers: Vec<Option<Buffer>>,
    arena: Arena,
}

impl Schedule {
    pub fn new(recording: &Recording) -> Self {
        let Recording { tape, pause, .. } = recording;
        let mut schedule = Self {
            forward: Vec::new(),
            backward: Vec::new(),
            owners: owners(tape),
            last_uses: vec![LastUse::Never; tape.len()],
            buffers: vec![None; tape.len()],
            arena: Arena::default(),
        };
        schedule.find_last_uses(recording);
        let copied = schedule.place_summands(recording);

        schedule.place_sources(tape, 0..*pause);
        schedule.forward = schedule.instructions(tape, 0..*pause);
        for value in (0..*pause).map(Value) {
            schedule.release_if(value, LastUse::Pause);
        }
        schedule.place_sources(tape, *pause..tape.len());
        schedule.backward = schedule.instructions(tape, *pause..tape.len());
        for (value, offset) in copied {
            let input = schedule.buffer(value);
            let kernel = Kernel::Copy(View::whole(input.count));
            let output = Buffer { place: Place::GradBuffer(offset), ..input };
            schedule.backward.push(Instruction { kernel, inputs: vec![input], output });
        }
        schedule
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena.size()
    }

    /// The arena, and the largest padded copy that a kernel makes beside it.
    pub fn peak_bytes(&self) -> usize {
        let instructions = self.forward.iter().chain(&self.backward);
        let padded = instructions.map(|each| each.kernel.scratch_floats()).max().unwrap_or(0);
        padded.saturating_mul(size_of::<f32>()).saturating_add(self.arena_bytes())
    }

    /// The buffer of a value that is needed.
    pub fn buffer(&self, value: Value) -> Buffer {
        self.buffers[self.owners[value.0].0].expect("a value is placed before it is read")
    }

    /// Every value that is needed.
    pub fn buffers(&self) -> impl Iterator<Item = (Value, Buffer)> {
        self.buffers.iter().enumerate().filter_map(|(at, buffer)| Some((Value(at), (*buffer)?)))
    }

    /// The values that an entry really reads, each with its [`Buffer::run`].
    fn operands(&self, tape: &Tape, entry: &Entry) -> Vec<(Value, usize)> {
        let broadcasts = matches!(&entry.source, Source::Kernel(kernel) if kernel.broadcasts());
        let operand = |input: &Value| {
            let input = self.owners[input.0];
            if broadcasts && let Source::Kernel(Kernel::Copy(view)) = &tape[input].source {
                let repeated = self.owners[tape[input].inputs[0].0];
                if let Some(run) = view.run_of_repeat(tape[repeated].count) {
                    return (repeated, run);
                }
            }
            (input, 1)
        };
        entry.inputs.iter().map(operand).collect()
    }

    fn find_last_uses(&mut self, recording: &Recording) {
        let Recording { tape, pause, .. } = recording;
        // Readers are visited from the last to the first.
        for value in recording.summands.iter().map(|(value, _)| *value).chain(recording.totals) {
            self.read(value, LastUse::End);
        }
        self.read_operands(tape, *pause..tape.len());
        for (_, _, value) in &recording.fetches {
            self.read(*value, LastUse::Pause);
        }
        self.read_operands(tape, 0..*pause);
    }

    fn read_operands(&mut self, tape: &Tape, entries: Range<usize>) {
        for reader in entries.rev().map(Value) {
            if self.is_needed(reader) {
                for (value, _) in self.operands(tape, &tape[reader]) {
                    self.read(value, LastUse::Entry(reader));
                }
            }
        }
    }

    fn read(&mut self, value: Value, when: LastUse) {
        let owner = self.owners[value.0];
        if !self.is_needed(owner) {
            self.last_uses[owner.0] = when;
        }
    }

    fn is_needed(&self, value: Value) -> bool {
        self.last_uses[value.0] != LastUse::Never
    }

    /// Makes the backward part's kernels write straight into the gradient buffer. Returns the
    /// summands that must be copied there instead.
    fn place_summands(&mut self, recording: &Recording) -> Vec<(Value, usize)> {
        let mut copied = Vec::new();
        for &(value, offset) in &recording.summands {
            let entry = &recording.tape[value];
            let computed = value.0 >= recording.pause && matches!(entry.source, Source::Kernel(_));
            if computed && self.buffers[value.0].is_none() {
                self.place(value, entry, Place::GradBuffer(offset));
            } else {
                copied.push((value, offset));
            }
        }
        copied
    }

    /// Places what no kernel computes. It is all there before the first of these entries runs.
    fn place_sources(&mut self, tape: &Tape, entries: Range<usize>) {
        for value in entries.map(Value) {
            if self.is_needed(value) {
                let entry = &tape[value];
                match entry.source {
                    Source::Field(_) | Source::Seed { .. } => self.allocate(value, entry),
                    Source::State { offset, .. } => self.place(value, entry, Place::State(offset)),
                    Source::Constant(index) => self.place(value, entry, Place::Constant(index)),
                    Source::Detached | Source::Composite(_) | Source::Kernel(_) => {}
                }
            }
        }
    }

    fn instructions(&mut self, tape: &Tape, entries: Range<usize>) -> Vec<Instruction> {
        let mut instructions = Vec::new();
        for value in entries.map(Value) {
            let entry = &tape[value];
            let (Source::Kernel(kernel), true) = (&entry.source, self.is_needed(value)) else {
                continue;
            };
            if self.buffers[value.0].is_none() {
                self.allocate(value, entry);
            }
            let operands = self.operands(tape, entry);
            if entry.count > 0 {
                let inputs =
                    operands.iter().map(|&(input, run)| Buffer { run, ..self.buffer(input) });
                let (kernel, output) = (kernel.clone(), self.buffer(value));
                instructions.push(Instruction { kernel, inputs: inputs.collect(), output });
            }
            for (input, _) in operands {
                self.release_if(input, LastUse::Entry(value));
            }
        }
        instructions
    }

    fn place(&mut self, value: Value, entry: &Entry, place: Place) {
        let Entry { dtype, count, .. } = *entry;
        self.buffers[value.0] = Some(Buffer { place, dtype, count, run: 1 });
    }

    fn allocate(&mut self, value: Value, entry: &Entry) {
        let offset = self.arena.take(entry.count * entry.dtype.bytes());
        self.place(value, entry, Place::Arena(offset));
    }

    fn release_if(&mut self, value: Value, now: LastUse) {
        if self.last_uses[value.0] == now {
            // An entry may read a value twice, and must release it once.
            self.last_uses[value.0] = LastUse::Never;
            let buffer = self.buffer(value);
            if let Place::Arena(offset) = buffer.place {
                self.arena.give_back(offset, buffer.bytes());
            }
        }
    }
}

fn owners(tape: &Tape) -> Vec<Value> {
    let mut owners: Vec<Value> = Vec::with_capacity(tape.len());
    for value in (0..tape.len()).map(Value) {
        let Entry { source, inputs, .. } = &tape[value];
        let is_alias = matches!(source, Source::Detached | Source::Composite(_));
        owners.push(if is_alias { owners[inputs[0].0] } else { value });
    }
    owners
}
