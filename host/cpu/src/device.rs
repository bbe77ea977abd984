//! The processor as a [`Device`].

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use trainer_core::{
    Batch, Key, LossValue, Result, Tensor, bail, ensure, with_dtype, with_elements,
};
use trainer_graph::{Device, Layout, OptimizerSpec, Plan, StepResult, check_len};

use crate::aligned::Aligned;
use crate::kernels::{self, Workspace};
use crate::memory::Memory;
use crate::optimizer::Optimizer;
use crate::processor::{Processor, TASK};

/// Whose results the arena holds, by the id of the plan.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Paused { plan: u64, key: Key },
    Finished { plan: u64 },
}

/// A model's state, its optimizer, and the threads and memory to run its plans.
pub struct Cpu {
    layout: Arc<Layout>,
    state: Aligned,
    optimizer: Optimizer,
    processor: Processor,
    workspace: Workspace,
    arena: Aligned,
    stage: Stage,
}

impl Cpu {
    /// `threads` counts the caller's. `progress` goes up after every kernel, and after every task
    /// of a long one.
    pub fn new(
        layout: Arc<Layout>,
        optimizer: OptimizerSpec,
        state: Vec<f32>,
        threads: usize,
        progress: &'static AtomicU64,
    ) -> Result<Self> {
        let processor = Processor::new(threads, progress)?;
        let mut cpu = Self {
            state: Aligned::zeros(layout.state_len())?,
            optimizer: Optimizer::new(&layout, optimizer)?,
            workspace: Workspace::new(&processor)?,
            arena: Aligned::default(),
            stage: Stage::Idle,
            processor,
            layout,
        };
        cpu.set_state(&state)?;
        Ok(cpu)
    }

    /// The key of the plan's forward pass, if it is waiting between forward and backward.
    fn paused(&self, wanted: &Plan) -> Result<Key> {
        match self.stage {
            Stage::Paused { plan, key } if plan == wanted.id() => Ok(key),
            _ => bail!("this call must follow the plan's forward pass"),
        }
    }

    fn memory<'a>(&'a mut self, plan: &'a Plan) -> Memory<'a> {
        let constants = plan.constants();
        Memory { arena: &mut self.arena, sums: &mut [], state: &self.state, constants }
    }
}

impl Device for Cpu {
    type Sums = [f32];

    fn forward(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<()> {
        ensure!(plan.fits(&self.layout), "the plan was made for another layout");
        self.stage = Stage::Idle;
        let arena = self.arena.at_least(plan.arena_bytes() / size_of::<f32>())?;
        let constants = plan.constants();
        let mut memory = Memory { arena, sums: &mut [], state: &self.state, constants };
        for upload in plan.uploads() {
            with_elements!(&upload.source(batch)?.elements, values => {
                memory.write(&upload.buffer).copy_from_slice(values);
            });
        }
        kernels::run(&self.processor, &mut self.workspace, &mut memory, &plan.fused()[0], key)?;
        self.stage = Stage::Paused { plan: plan.id(), key };
        Ok(())
    }

    fn fetch(&mut self, plan: &Plan, name: &str) -> Result<Tensor> {
        self.paused(plan)?;
        let (shape, buffer) = plan.fetched(name)?;
        let memory = self.memory(plan);
        with_dtype!(buffer.dtype, T => Tensor::new(shape, memory.read::<T>(&buffer).to_vec()))
    }

    fn totals(&mut self, plan: &Plan, into: &mut [f32]) -> Result<()> {
        if self.stage != (Stage::Finished { plan: plan.id() }) {
            self.paused(plan)?;
        }
        let Some(totals) = plan.totals() else { bail!("the plan has no loss in graph form") };
        check_len("totals", into, totals.count)?;
        into.copy_from_slice(self.memory(plan).read(&totals));
        Ok(())
    }

    fn backward(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        sums: &mut [f32],
    ) -> Result<()> {
        ensure!(plan.backward().is_some(), "the plan has no backward pass");
        let (key, layout) = (self.paused(plan)?, &*self.layout);
        check_len("sums", sums, layout.sums_len())?;
        match sandbox {
            Some(loss) => plan.accept(layout, loss, &mut sums[layout.totals()])?,
            None => {
                ensure!(!plan.takes_loss_value(), "the plan needs the sandboxed loss's value");
            }
        }

        self.stage = Stage::Idle;
        let constants = plan.constants();
        let mut memory = Memory { arena: &mut self.arena, sums, state: &self.state, constants };
        if let Some(loss) = sandbox {
            for seed in plan.seeds() {
                plan.fill_seed(layout, seed, loss, memory.write(&seed.buffer))?;
            }
        }
        kernels::run(&self.processor, &mut self.workspace, &mut memory, &plan.fused()[1], key)?;
        self.stage = Stage::Finished { plan: plan.id() };
        Ok(())
    }

    fn add(&mut self, into: &mut [f32], from: &[f32]) -> Result<()> {
        check_len("sums", from, into.len())?;
        self.processor.vector_chunks(
            into,
            TASK,
            #[inline(always)]
            |start, sums| {
                for (sum, part) in sums.iter_mut().zip(&from[start..]) {
                    *sum += part;
                }
            },
        );
        Ok(())
    }

    fn clear(&mut self, sums: &mut [f32]) -> Result<()> {
        sums.fill(0.0);
        Ok(())
    }

    fn update(&mut self, sums: &[f32], rates: &[f64], totals: &mut [f32]) -> Result<StepResult> {
        check_len("sums", sums, self.layout.sums_len())?;
        check_len("totals", totals, self.layout.total_names().len())?;
        totals.copy_from_slice(&sums[self.layout.totals()]);
        self.stage = Stage::Idle;
        self.optimizer.step(&self.processor, &self.layout, &mut self.state, sums, rates)
    }

    fn state(&mut self) -> Result<&[f32]> {
        Ok(&self.state)
    }

    fn set_state(&mut self, state: &[f32]) -> Result<()> {
        check_len("state", state, self.layout.state_len())?;
        self.stage = Stage::Idle;
        self.state.copy_from_slice(state);
        Ok(())
    }

    fn read_image(&mut self, read: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.write_image(&mut |part| read(part))
    }

    fn write_image(&mut self, write: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.stage = Stage::Idle;
        write(bytemuck::cast_slice_mut(&mut self.state))?;
        self.optimizer.memory().into_iter().try_for_each(write)
    }
}
