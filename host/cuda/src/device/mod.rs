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
    Buffer, Device, FrozenBytes, Layout, OptimizerSpec, Place, Plan, PlanCache, StateLayout,
    StateReader, StepResult, check_len,
};

use crate::Settings;
use crate::compile::program::{buckets, single_bucket};
use crate::compile::{BadIndex, Fixtures};
use crate::context::Context;
use crate::driver::{self, Address, Event, Memory, Stream};
use crate::modules::Family;
use crate::operation::Launch;
use crate::optimizer::{Optimizer, StepStatus};
use crate::program::Program;
use crate::slice::ALIGNMENT;
use crate::slice::{Bases, Slice};
use crate::staging::Staged;
use crate::transfer::{Downloads, PIECE, Transfer};

mod inspect;
mod prepare;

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
    optimizer: Optimizer,
    arena: Memory,
    scratch: Memory,
    /// As in [`Bases`].
    era: Cell<u64>,
    fixtures: Fixtures,
    /// What `fixtures` and the optimizer point at.
    _memory: Vec<Memory>,
    pub(crate) buckets: Vec<Range<usize>>,
    /// For each bucket: the latest backward pass is done with it.
    pub(crate) finished: Vec<Event>,
    transfer: Transfer,
    pub(crate) context: Context,
}

impl Cuda {
    /// The [`Libraries`](crate::Libraries) must be loaded. Its variables are all zero until it is
    /// given a state.
    pub fn new(layout: Arc<Layout>, optimizer: &OptimizerSpec, settings: Settings) -> Result<Self> {
        let context = Context::new(&settings)?;
        let (stream, mut transfer) = (&context.stream, Transfer::new(settings.limits.stall)?);
        let state = Memory::new(StateLayout::new(&layout, &optimizer.method).bytes)?;
        stream.zero(state.address, state.bytes.max(1))?;
        let mut memory = Vec::new();
        let mut allocate = |bytes: usize, contents: &[u8]| {
            let address = memory.push_mut(Memory::new(bytes)?).address;
            stream.zero(address, bytes.max(1))?;
            transfer.upload_large(stream, address, contents).map(|()| address)
        };
        let (key, bad_index) = (allocate(ALIGNMENT, &[])?, allocate(ALIGNMENT, &[])?);
        let frozen = allocate(layout.frozen_bytes(), &[])?;
        let fixtures = Fixtures { state: state.address, frozen, key, bad_index };
        let optimizer = context.with_target((fixtures, &settings), &[], |target| {
            Optimizer::new(&layout, optimizer, target, &mut allocate)
        })?;
        optimizer.operations.iter().try_for_each(|it| it.prepare(&context.modules))?;
        // Loading a kernel may wait for all that runs, and this one is first used beside NCCL's.
        context.modules.function(&Family::Movement.kernel("add"))?;
        let buckets = if settings.has_peers { buckets(&layout) } else { single_bucket(&layout) };
        Ok(Self {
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
        self.era.set(self.era.get() + 1);
        Memory::new(self.layout.grad_len() * size_of::<f32>()).map(GradBuffer)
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
        self.transfer.upload_large(&self.context.stream, grads.at(0), cast_slice(values))?;
        self.finish_buckets()
    }

    pub fn read_grads(&mut self, grads: &GradBuffer) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.layout.grad_len()];
        self.read(grads.at(0), cast_slice_mut(&mut values)).map(|()| values)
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
            Place::Arena(bytes) => self.arena.address + bytes as u64,
            Place::State(floats) => self.state.address + (floats * size_of::<f32>()) as u64,
            Place::Frozen(bytes) => self.fixtures.frozen + bytes as u64,
            Place::Constant(nth) => program.constants[nth],
            Place::GradBuffer(_) => unreachable!("only the backward part has the gradient buffer"),
        }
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
        ensure!(plan.backward().is_some(), "the plan has no backward pass");
        let (program, layout) = (self.paused(plan)?, &*self.layout);
        if let Some(loss) = sandbox {
            let mut totals = vec![0.0; layout.total_names().len()];
            plan.accept(layout, loss, &mut totals)?;
            let mut filled = vec![(grads.at(layout.totals().start), totals)];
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
        check_len("totals", totals, self.layout.total_names().len())?;
        self.layout.check_rates(rates)?;
        self.begin_change()?;
        self.reserve(self.optimizer.arena_bytes, self.optimizer.scratch_bytes)?;
        let (stream, rates): (_, &[u8]) = (&self.context.stream, cast_slice(rates));
        let (Optimizer { rates: place, status, operations, .. }, bases) =
            (&self.optimizer, self.bases(grads.at(0)));
        let rates = &rates[..rates.len().min(place.bytes)];
        self.transfer.upload(stream, &[(place.address(&bases), rates)])?;
        operations.iter().try_for_each(|it| it.enqueue(&self.context, &bases))?;

        let parts = [
            (self.fixtures.bad_index, size_of::<BadIndex>()),
            (status.address(&bases), size_of::<StepStatus>()),
            (grads.at(self.layout.totals().start), size_of_val(totals)),
        ];
        let (bad_index, rest) =
            self.transfer.downloads.gather(stream, &parts)?.split_at(size_of::<BadIndex>());
        let (status, rest) = rest.split_at(size_of::<StepStatus>());
        cast_slice_mut(totals).copy_from_slice(rest);
        let (bad_index, StepStatus { norm, applied, .. }) =
            (pod_read_unaligned(bad_index), pod_read_unaligned(status));
        self.check_indices(bad_index)?;
        Ok(StepResult { gradient_norm: norm, applied: applied != 0 })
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
