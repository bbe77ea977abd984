//! What a device tells of itself, for checks, logs and profiles.

use std::time::{Duration, Instant};

use trainer_core::{Batch, Key, Result};
use trainer_graph::{Instruction, Place, Plan};

use super::{Cuda, Settings};
use crate::compile::Compiler;
use crate::driver::Event;
use crate::operation::Operation;
use crate::{ConvMethod, Cost, Gpu};

impl Cuda {
    pub fn gpu(&self) -> &'static Gpu {
        self.context.gpu
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// What it would launch for these instructions.
    pub fn launches(&self, tasks: &[Instruction]) -> Result<Vec<Cost>> {
        let places = tasks.iter().flat_map(Instruction::buffers).map(|buffer| buffer.place);
        let constants = places
            .filter_map(|it| if let Place::Constant(nth) = it { Some(nth + 1) } else { None });
        let nowhere = vec![0; constants.max().unwrap_or(0)];
        let operations =
            self.with_target(&nowhere, |target| Compiler::new(target).compile(tasks))?;
        Ok(operations.iter().map(Operation::cost).collect())
    }

    /// The choices made since it was last asked.
    pub fn new_conv_methods(&self) -> Vec<ConvMethod> {
        self.context.cudnn.iter().flat_map(|cudnn| cudnn.news.take()).collect()
    }

    /// Runs a micro-batch, and the update at a learning rate of 0, with a wait after each launch. A
    /// time is the least of `rounds`, and includes the few microseconds that a launch takes to
    /// arrive.
    pub fn time_launches(
        &mut self,
        plan: &Plan,
        batch: &Batch,
        rounds: usize,
    ) -> Result<Vec<(Cost, Duration)>> {
        let (grads, done, mut timed) = (self.new_grad_buffer()?, Event::new()?, Vec::new());
        for _ in 0..rounds {
            let program = self.begin(plan, (batch, None), Key(0))?;
            self.synchronize()?;
            let (context, bases) = (&self.context, self.bases(grads.at(0)));
            let sequences =
                [&program.prologue, &program.forward].into_iter().chain(&program.backward);
            let update = self.optimizer.operations().filter(|_| plan.backward().is_some());
            for (nth, operation) in
                sequences.flat_map(|it| &it.operations).chain(update).enumerate()
            {
                let started = Instant::now();
                operation.enqueue(context, &bases)?;
                context.stream.record(&done)?;
                let waited = done.poll(self.settings.limits.stall, std::hint::spin_loop);
                let time =
                    waited.map(|()| started.elapsed()).map_err(|it| it.at(&operation.task))?;
                match timed.get_mut(nth) {
                    Some((_, least)) => *least = time.min(*least),
                    None => timed.push((operation.cost(), time)),
                }
            }
        }
        Ok(timed)
    }
}
