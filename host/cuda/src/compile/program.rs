//! A plan as the GPU runs it.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use trainer_core::{Result, with_elements};
use trainer_graph::{Layout, Place, Plan, Precision, Task};

use super::{ALIGNMENT, Compiler, Fixtures};
use crate::context::Context;
use crate::driver::{Graph, Memory};
use crate::modules::{Family, Modules};
use crate::operation::{At, Bases, Launch, Operation};
use crate::transfer::Transfer;

/// A bucket has about this many floats, and the gradient is cut in two at the least.
const BUCKET: usize = 2 << 20;
const MOST_BUCKETS: usize = 16;

/// The ranges of the sums that are reduced one by one, in the order that backward tends to finish
/// them: the last layers first. They follow from the layout, so all ranks have the same.
pub(crate) fn buckets(layout: &Layout) -> Vec<Range<usize>> {
    let parameters = layout.parameters().iter().map(|each| layout.slots()[each.slot].range().len());
    let gradients = parameters.sum::<usize>() * layout.gradients().len();
    let count = (gradients / BUCKET).clamp(2, MOST_BUCKETS);
    let size = gradients.div_ceil(count).max(1).next_multiple_of(ALIGNMENT);
    let parts = (0..gradients).step_by(size).rev().map(|start| start..gradients.min(start + size));
    parts.chain(std::iter::once(gradients..layout.sums_len())).collect()
}

/// Operations that run one after another: as a captured graph, from their second run on.
pub(crate) struct Sequence {
    operations: Vec<Operation>,
    has_run: Cell<bool>,
    /// A graph holds its addresses, so there is one for each of the sums that it writes.
    graphs: RefCell<HashMap<Bases, Graph>>,
}

impl Sequence {
    fn new(operations: Vec<Operation>) -> Self {
        Self { operations, has_run: Cell::new(false), graphs: RefCell::default() }
    }

    pub fn run(&self, context: &Context, bases: Bases) -> Result<()> {
        let enqueue = || self.operations.iter().try_for_each(|it| it.enqueue(context, &bases));
        // A shape that comes once is not worth a graph, and the libraries may allocate on first use.
        if !self.has_run.replace(true) || self.operations.is_empty() {
            return enqueue();
        }
        let mut graphs = self.graphs.borrow_mut();
        graphs.retain(|held, _| held.era == bases.era);
        context.stream.launch(match graphs.entry(bases) {
            Entry::Occupied(graph) => graph.into_mut(),
            Entry::Vacant(place) => place.insert(context.stream.capture(enqueue)?),
        })
    }
}

pub(crate) struct Program {
    pub forward: Sequence,
    /// Once the `n`th has run, nothing touches the `n`th bucket again.
    pub backward: Vec<Sequence>,
    pub scratch_bytes: usize,
    pub constants: Vec<u64>,
    _memory: Memory,
}

pub(crate) struct Workshop<'a> {
    pub context: &'a Context,
    pub modules: &'a mut Modules,
    pub transfer: &'a mut Transfer,
    pub fixtures: Fixtures,
    pub precision: Precision,
    pub layout: &'a Layout,
    pub buckets: &'a [Range<usize>],
}

impl Workshop<'_> {
    pub fn compile(self, plan: &Plan) -> Result<Program> {
        let (mut bytes, mut starts) = (Vec::<u8>::new(), Vec::new());
        for constant in plan.constants() {
            starts.push(bytes.len() as u64);
            with_elements!(&constant.elements, values => bytes.extend(bytemuck::cast_slice::<_, u8>(values)));
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        let memory = Memory::new(bytes.len())?;
        self.transfer.upload_large(&self.context.stream, memory.address, &bytes)?;
        let constants: Vec<_> = starts.iter().map(|start| memory.address + start).collect();

        let Self { context, modules, fixtures, precision, layout, buckets, .. } = self;
        let spoil = Launch::over(modules.function(Family::Lookup, "spoil_if_stray")?, 1);
        let spoil = spoil
            .pointer(At::Sums(layout.totals().start * size_of::<f32>()))
            .pointer(At::Fixed(fixtures.stray));
        let (operations, scratch) = Default::default();
        let mut compiler = Compiler {
            context,
            modules,
            fixtures,
            constants: &constants,
            precision,
            operations,
            scratch,
        };
        let mut sequence = |tasks: &[Task]| -> Result<Vec<Operation>> {
            tasks.iter().try_for_each(|task| compiler.task(task))?;
            Ok(std::mem::take(&mut compiler.operations))
        };

        let [forward, tasks] = plan.fused();
        let (forward, mut backward, mut start) = (Sequence::new(sequence(forward)?), Vec::new(), 0);
        for (nth, bucket) in buckets.iter().enumerate() {
            let end =
                tasks.iter().rposition(|task| touches(task, bucket)).map_or(0, |last| last + 1);
            let end = if nth + 1 == buckets.len() { tasks.len() } else { end.max(start) };
            backward.push(sequence(&tasks[std::mem::replace(&mut start, end)..end])?);
        }
        if let Some(last) = backward.last_mut() {
            last.push(Operation::Launch(spoil));
        }
        let (backward, scratch_bytes) =
            (backward.into_iter().map(Sequence::new).collect(), compiler.scratch[1]);
        Ok(Program { forward, backward, scratch_bytes, constants, _memory: memory })
    }
}

/// Reading counts too: the reduction adds into a bucket where it lies.
fn touches(task: &Task, bucket: &Range<usize>) -> bool {
    task.buffers().iter().any(|buffer| {
        matches!(buffer.place, Place::Sums(start) if start < bucket.end && bucket.start < start + buffer.count)
    })
}
