//! A GPU as a [`Device`]. A step is enqueued whole, and the host waits once, for its result.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use trainer_base::limits::CACHED_PLANS;
use trainer_base::lock;
use trainer_core::{Batch, Key, LossValue, Result, Tensor, bail, ensure, with_dtype};
use trainer_graph::{
    Buffer, Device, FrozenBytes, Layout, OptimizerSpec, Place, Plan, PlanCache, ShardDevice,
    StateLayout, StateReader, StepResult, check_len,
};

use crate::Settings;
use crate::compile::program::{buckets, single_bucket};
use crate::compile::{BadIndex, Fixtures};
use crate::context::Context;
use crate::driver::{self, Address, Event, Memory, Stream};
use crate::modules::Family;
use crate::operation::Launch;
use crate::optimizer::{self, Optimizer};
use crate::program::Program;
use crate::slice::ALIGNMENT;
use crate::slice::{Bases, Slice};
use crate::staging::Staged;
use crate::transfer::{Downloads, PIECE, Transfer};

mod inspect;
mod prepare;
mod shard;
mod update;

/// The floats that add up over micro-batches, on the device.
pub struct GradBuffer(pub(crate) Memory);

impl GradBuffer {
    pub(crate) fn at(&self, float: usize) -> Address {
        self.0.address + (float * size_of::<f32>()) as u64
    }
}

/// Whose results the arena holds.
enum Stage {
    Idle,
    Paused(u64, Rc<Program>),
    /// With the next bucket.
    BetweenBuckets(u64, Rc<Program>, usize),
    Finished(u64),
}

/// It must stay on the thread that made it.
pub struct Cuda {
    layout: Arc<Layout>,
    pub(crate) settings: Settings,
    stage: Stage,
    /// The plan whose prologue has run on the present state, and left its results in the arena.
    prepared: Option<u64>,
    programs: PlanCache<u64, Rc<Program>>,
    state: Memory,
    /// For a reader of the state, which shares it for as long as it lives.
    reading: Arc<Mutex<(Stream, Downloads)>>,
    spec: OptimizerSpec,
    optimizer: Optimizer,
    /// Of a shard's gradient.
    sums: Memory,
    arena: Memory,
    scratch: Memory,
    /// As in [`Bases`].
    era: Cell<u64>,
    fixtures: Fixtures,
    /// What `fixtures` point at, and the optimizer.
    _memory: Vec<Memory>,
    tables: Vec<Memory>,
    pub(crate) buckets: Vec<Range<usize>>,
    /// For each bucket: the latest backward pass is done with it.
    pub(crate) finished: Vec<Event>,
    transfer: Transfer,
    pub(crate) context: Context,
}

/// So many bytes that hold `contents` and then zeros, for as long as `kept` lives.
fn allocate(
    (context, transfer): (&Context, &mut Transfer),
    kept: &mut Vec<Memory>,
    bytes: usize,
    contents: &[u8],
) -> Result<Address> {
    let address = kept.push_mut(Memory::new(bytes)?).address;
    context.stream.zero(address, bytes.max(1))?;
    transfer.upload_large(&context.stream, address, contents).map(|()| address)
}

/// A state of zeros, which `fixtures` then names, and its optimizer with the tables that that reads.
fn open_state(
    (context, transfer): (&Context, &mut Transfer),
    (fixtures, settings): (&mut Fixtures, &Settings),
    layout: &Layout,
    spec: &OptimizerSpec,
) -> Result<(Memory, Optimizer, Vec<Memory>)> {
    let (state, mut tables) =
        (Memory::new(StateLayout::new(layout, &spec.method).bytes)?, Vec::new());
    context.stream.zero(state.address, state.bytes.max(1))?;
    fixtures.state = state.address;
    let optimizer = context.with_target((*fixtures, settings), &[], |target| {
        Optimizer::new(layout, spec, target, &mut |bytes, contents| {
            allocate((context, transfer), &mut tables, bytes, contents)
        })
    })?;
    optimizer.operations().try_for_each(|it| it.prepare(&context.modules))?;
    Ok((state, optimizer, tables))
}

impl Cuda {
    /// The [`Libraries`](crate::Libraries) must be loaded. Its variables are all zero until it is
    /// given a state.
    pub fn new(layout: Arc<Layout>, spec: &OptimizerSpec, settings: Settings) -> Result<Self> {
        let context = Context::new(&settings)?;
        let (mut transfer, mut memory) = (Transfer::new(settings.limits.stall)?, Vec::new());
        let mut zeros = |bytes| allocate((&context, &mut transfer), &mut memory, bytes, &[]);
        let (key, bad_index, frozen) =
            (zeros(ALIGNMENT)?, zeros(ALIGNMENT)?, zeros(layout.frozen_bytes())?);
        let mut fixtures = Fixtures { state: 0, frozen, key, bad_index };
        let (state, optimizer, tables) =
            open_state((&context, &mut transfer), (&mut fixtures, &settings), &layout, spec)?;
        // Loading a kernel may wait for all that runs, and this one is first used beside NCCL's.
        context.modules.function(&Family::Movement.kernel("add"))?;
        let buckets = if settings.has_peers { buckets(&layout) } else { single_bucket(&layout) };
        Ok(Self {
            spec: spec.clone(),
            sums: Memory::default(),
            tables,
            optimizer,
            fixtures,
            reading: Arc::new(Mutex::new((Stream::new()?, Downloads::new(settings.limits.stall)?))),
            finished: buckets.iter().map(|_| Event::new()).collect::<Result<_>>()?,
            stage: Stage::Idle,
            prepared: None,
            programs: PlanCache::new(CACHED_PLANS),
            arena: Memory::default(),
            scratch: Memory::default(),
            era: Cell::new(0),
            _memory: memory,
            layout,
            settings,
            state,
            buckets,
            transfer,
            context,
        })
    }

    pub fn new_grad_buffer(&self) -> Result<GradBuffer> {
        self.new_buffer(self.layout.grad_len())
    }

    pub(crate) fn new_buffer(&self, floats: usize) -> Result<GradBuffer> {
        self.era.set(self.era.get() + 1);
        Memory::new(floats * size_of::<f32>()).map(GradBuffer)
    }

    /// As [`Device::forward`], for a batch that may be in pinned memory too.
    pub fn forward_staged(
        &mut self,
        plan: &Plan,
        batch: (&Batch, Option<Staged>),
        key: Key,
    ) -> Result<()> {
        let before = (self.prepared, self.era.get());
        let program = self.begin(plan, batch, key)?;
        let is_prepared = before == (Some(plan.id()), self.era.get());
        for part in &[&program.prologue, &program.forward][usize::from(is_prepared)..] {
            part.run(&self.context, self.bases(0), &self.settings.limits)?;
        }
        (self.stage, self.prepared) = (Stage::Paused(plan.id(), program), Some(plan.id()));
        Ok(())
    }

    pub fn write_grads(&mut self, grads: &mut GradBuffer, values: &[f32]) -> Result<()> {
        check_len("gradient", values, self.layout.grad_len())?;
        self.upload(grads, values)
    }

    pub fn read_grads(&mut self, grads: &GradBuffer) -> Result<Vec<f32>> {
        self.download(grads, 0..self.layout.grad_len())
    }

    /// Returns once all that is enqueued has run.
    pub fn synchronize(&mut self) -> Result<()> {
        self.read(0, &mut [])
    }

    pub(crate) fn grad_len(&self) -> usize {
        self.layout.grad_len()
    }

    /// `to += from`, on any stream.
    pub(crate) fn enqueue_add(
        &self,
        stream: &Stream,
        to: Address,
        from: Address,
        count: usize,
    ) -> Result<()> {
        // The kernel counts in 32 bits, and a gradient buffer may be longer than any tensor.
        const SPAN: usize = 1 << 30;
        (0..count).step_by(SPAN).try_for_each(|start| {
            let (count, offset) = (SPAN.min(count - start), (start * size_of::<f32>()) as u64);
            let [to, from] = [to, from].map(|it| Slice::at(it + offset, count * size_of::<f32>()));
            let launch =
                Launch::over(Family::Movement.kernel("add"), count).updates(to).reads(from);
            launch.count(count).enqueue(&self.context.modules, stream, &Bases::default())
        })
    }

    fn finish_buckets(&self) -> Result<()> {
        self.finished.iter().try_for_each(|event| self.context.stream.record(event))
    }

    fn bases(&self, grads: Address) -> Bases {
        let (arena, scratch) = (self.arena.address, self.scratch.address);
        Bases { arena, scratch, grads, era: self.era.get() }
    }

    fn address(&self, program: &Program, buffer: &Buffer) -> Address {
        match buffer.place {
            Place::Constant(nth) => program.constants[nth],
            _ => self.locate(buffer, 0),
        }
    }

    /// For all but a constant, with the gradient buffer at `grads`.
    fn locate(&self, buffer: &Buffer, grads: Address) -> Address {
        buffer.place.start() as u64
            + match buffer.place {
                Place::Arena(_) => self.arena.address,
                Place::State(_) => self.state.address,
                Place::Frozen(_) => self.fixtures.frozen,
                Place::GradBuffer(_) => grads,
                Place::Constant(_) => unreachable!("a constant is its program's"),
            }
    }

    /// Hands the plan what a loss in sandbox form has given.
    fn begin_backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        grads: Address,
    ) -> Result<Rc<Program>> {
        ensure!(plan.backward().is_some(), "the plan has no backward pass");
        let (program, layout) = (self.paused(plan)?, &*self.layout);
        if let Some(loss) = sandbox {
            let mut totals = vec![0.0; layout.total_names().len()];
            plan.accept(layout, loss, &mut totals)?;
            let mut filled = vec![(self.locate(&plan.summed_totals(layout), grads), totals)];
            for seed in plan.seeds() {
                let mut values = vec![0.0; seed.buffer.count];
                plan.fill_seed(layout, seed, loss, &mut values)?;
                filled.push((self.address(&program, &seed.buffer), values));
            }
            let parts: Vec<_> =
                filled.iter().map(|(to, values)| (*to, cast_slice(values))).collect();
            self.transfer.upload(&self.context.stream, &parts)?;
        } else {
            ensure!(!plan.takes_loss_value(), "the plan needs the sandboxed loss's value");
        }
        self.stage = Stage::Idle;
        Ok(program)
    }

    fn paused(&self, wanted: &Plan) -> Result<Rc<Program>> {
        match &self.stage {
            Stage::Paused(plan, program) if *plan == wanted.id() => Ok(program.clone()),
            _ => bail!("this call must follow the plan's forward pass"),
        }
    }

    /// Waits for the stream, and fails if a kernel has met an index out of range.
    fn read(&mut self, from: Address, into: &mut [u8]) -> Result<()> {
        let (head, rest) = into.split_at_mut(into.len().min(PIECE - size_of::<BadIndex>()));
        let parts = [(self.fixtures.bad_index, size_of::<BadIndex>()), (from, head.len())];
        let (bad_index, bytes) = self
            .transfer
            .downloads
            .gather(&self.context.stream, &parts)?
            .split_at(size_of::<BadIndex>());
        head.copy_from_slice(bytes);
        let bad_index = pod_read_unaligned(bad_index);
        self.check_indices(bad_index)?;
        self.transfer.downloads.fill(&self.context.stream, from + head.len() as u64, rest)
    }

    fn check_indices(&self, [index, length]: BadIndex) -> Result<()> {
        if length != 0 {
            self.context.stream.zero(self.fixtures.bad_index, size_of::<BadIndex>())?;
            bail!("index {index} is out of range for a dimension of {length}");
        }
        Ok(())
    }

    /// Nothing in the arena holds once the variables change.
    fn begin_change(&mut self) -> Result<()> {
        ensure!(Arc::get_mut(&mut self.reading).is_some(), "the state is being read");
        (self.stage, self.prepared) = (Stage::Idle, None);
        Ok(())
    }

    fn state_pieces(&self) -> impl Iterator<Item = (Address, usize)> + use<> {
        let Memory { address, bytes } = self.state;
        (0..bytes).step_by(PIECE).map(move |at| (address + at as u64, PIECE.min(bytes - at)))
    }
}

impl Device for Cuda {
    type GradBuffer = GradBuffer;

    fn forward(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<()> {
        self.forward_staged(plan, (batch, None), key)
    }

    fn fetch(&mut self, plan: &Plan, name: &str) -> Result<Tensor> {
        let (program, (shape, buffer)) = (self.paused(plan)?, plan.fetched(name)?);
        with_dtype!(buffer.element.dtype(), T => {
            let mut values = vec![T::default(); buffer.count];
            self.read(self.address(&program, &buffer), cast_slice_mut(&mut values))?;
            Tensor::new(shape, values)
        })
    }

    fn totals(&mut self, plan: &Plan, into: &mut [f32]) -> Result<()> {
        if !matches!(self.stage, Stage::Finished(id) if id == plan.id()) {
            self.paused(plan)?;
        }
        let Some(totals) = plan.totals() else { bail!("the plan has no totals to read") };
        check_len("totals", into, totals.count)?;
        let program = self.program(plan)?;
        self.read(self.address(&program, &totals), cast_slice_mut(into))
    }

    fn backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        grads: &mut GradBuffer,
    ) -> Result<()> {
        ensure!(plan.buckets().is_empty(), "the plan makes its gradient in buckets");
        let program = self.begin_backward(plan, sandbox, grads.at(0))?;
        for (sequence, finished) in program.backward.iter().zip(&self.finished) {
            sequence.run(&self.context, self.bases(grads.at(0)), &self.settings.limits)?;
            self.context.stream.record(finished)?;
        }
        self.stage = Stage::Finished(plan.id());
        Ok(())
    }

    fn add(&mut self, into: &mut GradBuffer, from: &GradBuffer) -> Result<()> {
        self.enqueue_add(&self.context.stream, into.at(0), from.at(0), self.layout.grad_len())
    }

    fn clear(&mut self, grads: &mut GradBuffer) -> Result<()> {
        self.context.stream.zero(grads.at(0), grads.0.bytes)?;
        self.finish_buckets()
    }

    fn update(
        &mut self,
        grads: &GradBuffer,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult> {
        self.step(&optimizer::Stage::ALL, grads.at(0), rates, totals)
    }

    fn set_variables(&mut self, variables: &[f32]) -> Result<()> {
        check_len("variables", variables, self.layout.variables_len())?;
        self.begin_change()?;
        self.transfer.upload_large(&self.context.stream, self.state.address, cast_slice(variables))
    }

    fn set_frozen(&mut self, frozen: FrozenBytes) -> Result<()> {
        self.layout.check_frozen((*frozen).as_ref())?;
        self.begin_change()?;
        self.transfer.upload_large(&self.context.stream, self.fixtures.frozen, (*frozen).as_ref())
    }

    fn state_reader(&mut self) -> Result<StateReader> {
        self.synchronize()?;
        let (reading, mut pieces, settings) =
            (self.reading.clone(), self.state_pieces(), self.settings);
        Ok(Box::new(move |read| {
            driver::enter(settings.ordinal, settings.limits.io)?;
            let (stream, downloads) = &mut *lock(&reading);
            pieces.try_for_each(|piece| read(downloads.gather(stream, &[piece])?))
        }))
    }

    fn write_state(&mut self, write: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.begin_change()?;
        let mut piece = Vec::new();
        self.state_pieces().try_for_each(|(to, bytes)| {
            piece.resize(bytes, 0);
            write(&mut piece)?;
            self.transfer.upload(&self.context.stream, &[(to, &piece)])
        })
    }
}
