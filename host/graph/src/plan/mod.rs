//! What a device runs for one shape of micro-batch.

mod arena;
mod buckets;
mod fusion;
mod grouping;
mod join;
mod order;
mod recompute;
mod record;
mod sandbox;
mod saved;
mod schedule;
mod standalone;
#[cfg(test)]
mod tests;
mod update;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use trainer_core::graph::CheckedGraph;
use trainer_core::{Batch, Named, Result, Tensor, TensorType, ensure, find};

pub use self::buckets::{Bucket, cut_at_buckets};
use self::fusion::Task;
use self::recompute::Uses;
use self::record::Recording;
pub use self::sandbox::Seed;
use self::schedule::Schedule;
pub use self::update::UpdatePlan;
use crate::tape::Source;
use crate::{Buffer, Instruction, Layout, Place, PlanOptions};

/// How many parts a recomputed forward pass is tried in. The best is about the root of its layers.
const PARTS: [usize; 7] = [2, 3, 4, 6, 9, 14, 24];

#[derive(Clone, Copy, Debug)]
pub enum LossSource<'a> {
    None,
    /// An input that is named like a model output reads it; any other reads the batch.
    Graph(&'a CheckedGraph),
    /// The loss runs between `forward` and `backward`, and hands its gradients in.
    Sandbox,
}

#[derive(Clone, Copy, Debug)]
pub struct PlanRequest<'a> {
    pub layout: &'a Layout,
    /// The batch goes through these first. Each output replaces the field of its name.
    pub transforms: &'a [CheckedGraph],
    pub model: &'a CheckedGraph,
    pub loss: LossSource<'a>,
    pub backward: bool,
    /// The groups of parameters that get no gradient.
    pub frozen: &'a [usize],
    /// Outputs to read back. Those of the loss hide those of the model.
    pub fetch: &'a [String],
    /// A plan that needs more memory is refused.
    pub max_bytes: usize,
    pub options: &'a PlanOptions,
}

/// A tensor of the batch that has to be in the arena before the first instruction.
#[derive(Clone, Debug)]
pub struct Upload {
    name: String,
    tensor_type: TensorType,
    pub buffer: Buffer,
}

impl Upload {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// That tensor, if it is of the type that the plan was made for.
    pub fn source<'a>(&self, batch: &'a Batch) -> Result<&'a Tensor> {
        let Self { name, tensor_type: wanted, .. } = self;
        let tensor = batch.tensor(name).map_err(|error| error.at("the batch"))?;
        ensure!(
            has_type(tensor, wanted),
            "the batch's `{name}` is {}, but the graph was built for {wanted}",
            tensor.tensor_type()
        );
        Ok(tensor)
    }
}

fn has_type(tensor: &Tensor, wanted: &TensorType) -> bool {
    (tensor.dtype(), &tensor.shape, tensor.count()) == (wanted.dtype, &wanted.shape, wanted.count())
}

/// Instructions over an arena: a prologue, a forward part, a pause in which results can be read, and
/// a backward part that fills the gradient buffer. All plans of a run can share one arena.
#[derive(Debug)]
pub struct Plan {
    id: u64,
    /// Its layout's, unless it is standalone.
    extents: Option<[usize; 3]>,
    recomputes: bool,
    arena_bytes: usize,
    constants: Vec<Tensor>,
    uploads: Vec<Upload>,
    prologue: Vec<Instruction>,
    forward: Vec<Instruction>,
    fetches: Named<(Vec<usize>, Buffer)>,
    totals: Option<Buffer>,
    /// The model's outputs, if the backward part starts from a loss in sandbox form.
    sandbox_outputs: Option<Named<TensorType>>,
    seeds: Vec<Seed>,
    backward: Option<Vec<Instruction>>,
    buckets: Vec<Bucket>,
    unreached: Vec<String>,
}

fn next_id() -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

fn extents(layout: &Layout) -> [usize; 3] {
    [layout.variables_len(), layout.frozen_bytes(), layout.grad_len()]
}

/// Also says whether they run parts of the forward pass twice.
fn choose_tasks(
    recording: &mut Recording,
    options: &PlanOptions,
    buckets: &[Range<usize>],
) -> (Vec<Task>, bool) {
    let fused = fusion::tasks(recording, options);
    let uses = Uses::new(recording, &fused);
    let mut in_parts = |parts: usize| {
        let cuts = uses.cuts(&recording.program, parts);
        let mut tasks = uses.tasks(&mut recording.program, &cuts);
        if !buckets.is_empty() {
            tasks = buckets::finish_early(recording, tasks, buckets);
        }
        (Schedule::new(recording, &tasks).peak_bytes(), parts, tasks)
    };
    let mut best = in_parts(1);
    if best.0 > options.recompute_above {
        for candidate in PARTS.map(in_parts) {
            best = std::cmp::min_by_key(best, candidate, |(bytes, ..)| *bytes);
        }
    }
    (best.2, best.1 > 1)
}

impl Plan {
    pub fn new(request: &PlanRequest) -> Result<Self> {
        let mut recording = Recording::new(request)?;
        let is_sharded = request.backward && request.options.is_sharded;
        let buckets = if is_sharded { request.layout.buckets() } else { Vec::new() };
        let (tasks, recomputes) = choose_tasks(&mut recording, request.options, &buckets);
        let mut schedule = Schedule::new(&recording, &tasks);
        let (needed, mut arena_bytes) = (schedule.peak_bytes(), schedule.arena_bytes());
        let [prologue, forward, mut backward] = std::mem::take(&mut schedule.parts);
        let buckets = buckets::move_to_arena(&mut backward, &buckets, &mut arena_bytes);
        ensure!(
            needed <= request.max_bytes,
            "a micro-batch needs {needed} bytes of working memory, and the limit is {}; use \
             smaller micro-batches, or raise `limits.plan_memory`",
            request.max_bytes
        );

        let (mut uploads, mut seeds) = (Vec::new(), Vec::new());
        for (source, buffer) in schedule.sources() {
            match *source {
                Source::Field(ref name) => {
                    let tensor_type = recording.fields[name].clone();
                    uploads.push(Upload { name: name.clone(), tensor_type, buffer });
                }
                Source::Seed { output, gradient } => seeds.push(Seed { output, gradient, buffer }),
                _ => {}
            }
        }
        let fetches = recording
            .fetches
            .iter()
            .map(|(name, shape, value)| (name.clone(), (shape.clone(), schedule.buffer(*value))));
        let from_sandbox = request.backward && matches!(request.loss, LossSource::Sandbox);
        Ok(Self {
            id: next_id(),
            extents: Some(extents(request.layout)),
            recomputes,
            arena_bytes,
            uploads,
            fetches: fetches.collect(),
            totals: recording.totals.map(|value| schedule.buffer(value)),
            sandbox_outputs: from_sandbox.then(|| request.model.output_types()),
            seeds,
            prologue,
            forward,
            backward: request.backward.then_some(backward),
            buckets,
            unreached: recording.unreached,
            constants: recording.program.constants,
        })
    }

    /// No two plans of a process have the same.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether the plan stays within the state and the gradient buffer of this layout.
    pub fn fits(&self, layout: &Layout) -> bool {
        let writes_grads = self.backward.is_some() && self.buckets.is_empty();
        let compared = ..2 + usize::from(writes_grads);
        self.extents.is_none_or(|it| it[compared] == extents(layout)[compared])
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }

    pub fn recomputes(&self) -> bool {
        self.recomputes
    }

    /// The trainable parameters that the backward part gives no gradient.
    pub fn unreached(&self) -> &[String] {
        &self.unreached
    }

    pub fn constants(&self) -> &[Tensor] {
        &self.constants
    }

    pub fn uploads(&self) -> &[Upload] {
        &self.uploads
    }

    /// Rearranges weights, and casts those with no bf16 copy. Its results stay in the arena, so it need run again only after
    /// the state has changed or another plan has run.
    pub fn prologue(&self) -> &[Instruction] {
        &self.prologue
    }

    pub fn forward(&self) -> &[Instruction] {
        &self.forward
    }

    /// The prologue, the forward part and the backward part, which may be empty.
    pub fn parts(&self) -> [&[Instruction]; 3] {
        [&self.prologue, &self.forward, self.backward().unwrap_or_default()]
    }

    /// The shape of a fetched output, and where it lies during the pause.
    pub fn fetched(&self, name: &str) -> Result<(&[usize], Buffer)> {
        let (shape, buffer) = find(&self.fetches, name).map_err(|error| error.at("fetching"))?;
        Ok((shape, *buffer))
    }

    /// Where the totals of a loss in graph form lie, from the pause on. A plan that trains may leave
    /// them to its backward part, and then has them only in the gradient buffer.
    pub fn totals(&self) -> Option<Buffer> {
        self.totals
    }

    /// Writes all of the gradient buffer, but for the totals of a loss in sandbox form.
    pub fn backward(&self) -> Option<&[Instruction]> {
        self.backward.as_deref()
    }

    /// In a sharded run, these stand in for the gradient buffer.
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// Where the micro-batch's totals belong after the backward part.
    pub fn summed_totals(&self, layout: &Layout) -> Buffer {
        let whole = Buffer::floats(Place::GradBuffer(0), layout.grad_len());
        let last = self.buckets.last().map_or(whole, |tail| tail.buffer);
        last.part(last.count - layout.total_names().len()..last.count)
    }
}
