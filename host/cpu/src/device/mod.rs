//! The CPU as a [`Device`].

mod shard;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytemuck::{cast_slice, cast_slice_mut};
use trainer_base::limits::CACHED_PLANS;
use trainer_core::{
    Batch, Error, Key, LossValue, Result, Tensor, bail, ensure, with_dtype, with_elements,
};
use trainer_graph::{
    Device, FrozenBytes, Instruction, Layout, OptimizerSpec, Plan, PlanCache, StateLayout,
    StateReader, StepResult, UpdateStage, check_len,
};

use crate::aligned::Aligned;
use crate::dispatcher::{Dispatcher, TASK, task_len};
use crate::fused_batches::{FusedBatches, FusedTask};
use crate::gemm::MOST_LEAVES;
use crate::kernels::{self, Workspace};
use crate::memory::{Access, Memory};
use crate::optimizer::{Optimizer, State, buffers};

/// Whose results the arena holds, by the id of the plan.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Paused { plan: u64, key: Key },
    PausedFused { plan: u64, leaves: usize, keys: [Key; MOST_LEAVES] },
    BetweenBuckets { plan: u64, key: Key, next: usize },
    Finished { plan: u64 },
}

/// The error of a pass that is given up.
pub const INTERRUPTED: &str = "the pass is no longer wanted";

fn go_on(is_interrupted: fn() -> bool) -> Result<()> {
    ensure!(!is_interrupted(), "{INTERRUPTED}");
    Ok(())
}

fn add(dispatcher: &Dispatcher, into: &mut [f32], from: &[f32]) {
    dispatcher.vector_chunks(
        into,
        TASK,
        #[inline(always)]
        |start, grads| {
            for (sum, part) in grads.iter_mut().zip(&from[start..]) {
                *sum += part;
            }
        },
    );
}

struct Tensors {
    /// A reader on another thread may share it.
    state: Arc<State>,
    frozen: FrozenBytes,
}

impl Tensors {
    fn state_mut(&mut self) -> Result<&mut State> {
        Arc::get_mut(&mut self.state).ok_or_else(|| Error::new("the state is being read"))
    }

    fn memory<'a>(
        &'a self,
        plan: &'a Plan,
        arena: &'a mut [f32],
        grads: &'a mut [f32],
    ) -> Memory<'a> {
        let (grads, state) = (Access::Write(grads), Access::Read(&self.state.floats));
        Memory { arena, grads, state, frozen: (*self.frozen).as_ref(), constants: plan.constants() }
    }
}

/// A model's state, its optimizer, and the threads and memory to run its plans.
pub struct Cpu {
    layout: Arc<Layout>,
    tensors: Tensors,
    optimizer: Optimizer,
    dispatcher: Dispatcher,
    workspace: Workspace,
    arena: Aligned,
    /// Of a shard's gradient.
    sums: Aligned,
    stage: Stage,
    /// Asked between two kernels of a pass, which is then given up. An update never is.
    pub is_interrupted: fn() -> bool,
    /// The plan whose prologue has run on the present state, and left its results in the arena.
    prepared: Option<u64>,
    /// By the id of a plan, and then by that and a number of micro-batches.
    max_fused: PlanCache<u64, usize>,
    fused_batches: PlanCache<(u64, usize), Arc<FusedBatches>>,
}

impl Cpu {
    /// Its variables are all zero until it is given some. `threads` counts the caller's. `progress` goes up after every kernel, and after every task
    /// of a long one.
    pub fn new(
        layout: Arc<Layout>,
        optimizer: OptimizerSpec,
        threads: usize,
        progress: &'static AtomicU64,
    ) -> Result<Self> {
        let dispatcher = Dispatcher::new(threads, progress)?;
        let state_layout = StateLayout::new(&layout, &optimizer.method);
        let state = Arc::new(State::zeros(&state_layout)?);
        Ok(Self {
            tensors: Tensors { state, frozen: Arc::new([]) },
            optimizer: Optimizer::new(&layout, &state_layout, optimizer)?,
            workspace: Workspace::new(&dispatcher)?,
            arena: Aligned::default(),
            sums: Aligned::default(),
            stage: Stage::Idle,
            is_interrupted: || false,
            prepared: None,
            max_fused: PlanCache::new(CACHED_PLANS),
            fused_batches: PlanCache::new(CACHED_PLANS),
            dispatcher,
            layout,
        })
    }

    /// The most micro-batches of this plan that it pays to fuse: a power of two.
    pub fn max_fused(&mut self, plan: &Plan) -> usize {
        let most = || Ok::<_, ()>(FusedBatches::most(plan, self.layout.grad_len()));
        self.max_fused.get_or_try_insert(&plan.id(), most).map_or(1, |&most| most)
    }

    /// As `forward`, for a power of two of micro-batches that train on a loss in graph form. Only
    /// `backward` may follow. It gives their sum in the binary tree, with the very bits that they
    /// would give one by one.
    pub fn forward_fused(&mut self, plan: &Plan, batches: &[(&Batch, Key)]) -> Result<()> {
        ensure!(plan.fits(&self.layout), "the plan was made for another layout");
        ensure!(!plan.takes_loss_value(), "a loss in sandbox form takes one micro-batch at a time");
        let (leaves, mut keys) = (batches.len(), [Key::default(); MOST_LEAVES]);
        ensure!(
            leaves.is_power_of_two() && leaves <= keys.len(),
            "{leaves} micro-batches cannot be fused"
        );
        keys.iter_mut().zip(batches).for_each(|(key, (_, own))| *key = *own);

        self.forget();
        let fused_batches = self.fused_batches(plan, leaves)?;
        let arena = self.arena.at_least(fused_batches.arena_bytes / size_of::<f32>())?;
        let mut memory = Memory { arena, ..Memory::default() };
        for upload in plan.uploads() {
            let mut sources = [&[][..]; MOST_LEAVES];
            for (bytes, (batch, _)) in sources.iter_mut().zip(batches) {
                *bytes = with_elements!(&upload.source(batch)?.elements, it => cast_slice(it));
            }
            let each = upload.buffer.bytes();
            let all = memory.write::<u8>(&fused_batches.all(upload.buffer));
            self.dispatcher.chunks(all, task_len(each.max(1), each / 4), &|start, chunk| {
                let parts = chunk.chunks_exact_mut(each).zip(&sources[start / each..]);
                parts.for_each(|(part, source)| part.copy_from_slice(source));
            });
        }
        self.run_fused(plan, &fused_batches.parts[0], &keys[..leaves], &mut [])?;
        self.stage = Stage::PausedFused { plan: plan.id(), leaves, keys };
        Ok(())
    }

    /// The arena holds nothing of use from here on.
    fn forget(&mut self) {
        (self.stage, self.prepared) = (Stage::Idle, None);
    }

    /// The key of the plan's forward pass, if it is waiting between forward and backward.
    fn paused(&self, wanted: &Plan) -> Result<Key> {
        match self.stage {
            Stage::Paused { plan, key } if plan == wanted.id() => Ok(key),
            _ => bail!("this call must follow the plan's forward pass"),
        }
    }

    fn fused_batches(&mut self, plan: &Plan, leaves: usize) -> Result<Arc<FusedBatches>> {
        let make = || Ok(Arc::new(FusedBatches::new(plan, leaves)));
        self.fused_batches.get_or_try_insert(&(plan.id(), leaves), make).cloned()
    }

    fn run_fused(
        &mut self,
        plan: &Plan,
        strides: &[FusedTask],
        keys: &[Key],
        grads: &mut [f32],
    ) -> Result<()> {
        let Self { dispatcher, workspace, arena, tensors, is_interrupted, .. } = self;
        let mut memory = tensors.memory(plan, arena, grads);
        strides.iter().try_for_each(|stride| {
            go_on(*is_interrupted)?;
            kernels::run_fused(dispatcher, workspace, &mut memory, stride, keys)
        })
    }

    /// Hands the plan what a loss in sandbox form has given, and gives the key of its forward pass.
    fn begin_backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        grads: &mut [f32],
    ) -> Result<Key> {
        let (key, layout) = (self.paused(plan)?, &*self.layout);
        let Some(loss) = sandbox else {
            ensure!(!plan.takes_loss_value(), "the plan needs the sandboxed loss's value");
            return Ok(key);
        };
        let mut memory = self.tensors.memory(plan, &mut self.arena, grads);
        plan.accept(layout, loss, memory.write(&plan.summed_totals(layout)))?;
        for seed in plan.seeds() {
            plan.fill_seed(layout, seed, loss, memory.write(&seed.buffer))?;
        }
        Ok(key)
    }

    fn run(
        &mut self,
        plan: &Plan,
        instructions: &[Instruction],
        key: Key,
        grads: &mut [f32],
    ) -> Result<()> {
        self.stage = Stage::Idle;
        let mut memory = self.tensors.memory(plan, &mut self.arena, grads);
        Instruction::launches(instructions).try_for_each(|launch| {
            go_on(self.is_interrupted)?;
            kernels::run_all(&self.dispatcher, &mut self.workspace, &mut memory, launch, key)
        })
    }

    fn memory<'a>(&'a mut self, plan: &'a Plan) -> Memory<'a> {
        self.tensors.memory(plan, &mut self.arena, &mut [])
    }
}

impl Device for Cpu {
    type GradBuffer = [f32];

    fn forward(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<()> {
        ensure!(plan.fits(&self.layout), "the plan was made for another layout");
        let is_prepared = self.prepared == Some(plan.id());
        self.forget();
        let arena = self.arena.at_least(plan.arena_bytes() / size_of::<f32>())?;
        let mut memory = self.tensors.memory(plan, arena, &mut []);
        for upload in plan.uploads() {
            with_elements!(&upload.source(batch)?.elements, values => {
                memory.write(&upload.buffer).copy_from_slice(values);
            });
        }
        for part in &plan.parts()[usize::from(is_prepared)..2] {
            self.run(plan, part, key, &mut [])?;
        }
        (self.stage, self.prepared) = (Stage::Paused { plan: plan.id(), key }, Some(plan.id()));
        Ok(())
    }

    fn fetch(&mut self, plan: &Plan, name: &str) -> Result<Tensor> {
        self.paused(plan)?;
        let (shape, buffer) = plan.fetched(name)?;
        let mut memory = self.memory(plan);
        with_dtype!(buffer.element.dtype(), T => Tensor::new(shape, memory.read::<T>(&buffer).to_vec()))
    }

    fn totals(&mut self, plan: &Plan, into: &mut [f32]) -> Result<()> {
        if self.stage != (Stage::Finished { plan: plan.id() }) {
            self.paused(plan)?;
        }
        let Some(totals) = plan.totals() else { bail!("the plan has no totals to read") };
        check_len("totals", into, totals.count)?;
        into.copy_from_slice(self.memory(plan).read(&totals));
        Ok(())
    }

    fn backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        grads: &mut [f32],
    ) -> Result<()> {
        ensure!(plan.backward().is_some(), "the plan has no backward pass");
        ensure!(plan.buckets().is_empty(), "the plan makes its gradient in buckets");
        check_len("gradient", grads, self.layout.grad_len())?;
        if let Stage::PausedFused { plan: id, leaves, keys } = self.stage
            && id == plan.id()
        {
            self.stage = Stage::Idle;
            let fused_batches = self.fused_batches(plan, leaves)?;
            return self.run_fused(plan, &fused_batches.parts[1], &keys[..leaves], grads);
        }
        let key = self.begin_backward(plan, sandbox, grads)?;
        self.run(plan, plan.parts()[2], key, grads)?;
        self.stage = Stage::Finished { plan: plan.id() };
        Ok(())
    }

    fn add(&mut self, into: &mut [f32], from: &[f32]) -> Result<()> {
        check_len("gradient", from, into.len())?;
        add(&self.dispatcher, into, from);
        Ok(())
    }

    fn clear(&mut self, grads: &mut [f32]) -> Result<()> {
        grads.fill(0.0);
        Ok(())
    }

    fn update(&mut self, grads: &[f32], rates: &[f64], totals: &mut [f32]) -> Result<StepResult> {
        check_len("gradient", grads, self.layout.grad_len())?;
        check_len("totals", totals, self.layout.total_names().len())?;
        totals.copy_from_slice(&grads[self.layout.totals()]);
        self.forget();
        let Self { layout, dispatcher, optimizer, .. } = self;
        let squares =
            optimizer.measure(dispatcher, layout, grads).iter().fold(0.0, |sum, it| sum + it);
        let (means, state) =
            ((&*dispatcher, &mut self.workspace, &mut self.arena), self.tensors.state_mut()?);
        let result = optimizer.step(means, layout, state, (grads, squares), rates)?;
        if result.applied {
            buffers::update(
                dispatcher,
                (layout, UpdateStage::AfterStep),
                &mut state.floats,
                (grads, rates),
            );
        }
        Ok(result)
    }

    fn set_variables(&mut self, variables: &[f32]) -> Result<()> {
        check_len("variables", variables, self.layout.variables_len())?;
        self.forget();
        self.tensors.state_mut()?.floats[..variables.len()].copy_from_slice(variables);
        Ok(())
    }

    fn set_frozen(&mut self, frozen: FrozenBytes) -> Result<()> {
        self.layout.check_frozen((*frozen).as_ref())?;
        self.forget();
        self.tensors.frozen = frozen;
        Ok(())
    }

    fn state_reader(&mut self) -> Result<StateReader> {
        let state = self.tensors.state.clone();
        Ok(Box::new(move |read| {
            read(cast_slice(&state.floats)).and_then(|()| read(cast_slice(&state.steps)))
        }))
    }

    fn write_state(&mut self, write: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.forget();
        let State { floats, steps } = self.tensors.state_mut()?;
        [cast_slice_mut(floats), cast_slice_mut(steps)].into_iter().try_for_each(write)
    }
}
