//! A GPU as a [`ShardDevice`].

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use trainer_base::limits::CACHED_PLANS;
use trainer_core::{LossValue, Result, bail};
use trainer_graph::{Buffer, Layout, Place, Plan, PlanCache, ShardDevice, StepResult};

use super::{Cuda, GradBuffer, Stage, open_state};
use crate::driver::{Address, Memory};
use crate::optimizer::Stage::{Buffers, Measure, Parameters};

impl Cuda {
    fn own(&self, buffer: Buffer) -> Address {
        self.locate(&buffer, self.sums.address)
    }

    fn squares(&self) -> Address {
        self.optimizer.squares.address(&self.bases(0))
    }
}

impl ShardDevice for Cuda {
    fn take_shard(&mut self, shard: Arc<Layout>, sums: usize) -> Result<()> {
        self.begin_change()?;
        self.synchronize()?;
        // The old memory goes first, so that the two never add up. Programs hold the state's address.
        (self.state, self.sums, self.tables) = Default::default();
        self.programs = PlanCache::new(CACHED_PLANS);
        let (means, fixed) =
            ((&self.context, &mut self.transfer), (&mut self.fixtures, &self.settings));
        (self.state, self.optimizer, self.tables) = open_state(means, fixed, &shard, &self.spec)?;
        (self.sums, self.layout) = (Memory::new(sums * size_of::<f32>())?, shard);
        Ok(())
    }

    fn backward_bucket(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        nth: usize,
    ) -> Result<()> {
        let program = match &self.stage {
            _ if nth == 0 => self.begin_backward(plan, sandbox, 0)?,
            Stage::BetweenBuckets(id, program, next) if (*id, *next) == (plan.id(), nth) => {
                program.clone()
            }
            _ => bail!("a bucket must follow the one before it"),
        };
        program.backward[nth].run(&self.context, self.bases(0), &self.settings.limits)?;
        self.stage = Stage::BetweenBuckets(plan.id(), program, nth + 1);
        Ok(())
    }

    fn copy_out(&mut self, from: Buffer, into: &mut GradBuffer) -> Result<()> {
        self.context.stream.copy(into.at(0), self.own(from), from.bytes())
    }

    fn copy_in(&mut self, into: Buffer, from: &GradBuffer) -> Result<()> {
        if let Place::State(_) = into.place {
            self.begin_change()?;
        }
        self.context.stream.copy(self.own(into), from.at(0), into.bytes())
    }

    fn add_in(&mut self, into: Buffer, from: &GradBuffer) -> Result<()> {
        self.enqueue_add(&self.context.stream, self.own(into), from.at(0), into.count)
    }

    fn add_sums(&mut self, into: Buffer, from: Buffer) -> Result<()> {
        self.enqueue_add(&self.context.stream, self.own(into), self.own(from), into.count)
    }

    fn upload(&mut self, into: &mut GradBuffer, values: &[f32]) -> Result<()> {
        self.transfer.upload_large(&self.context.stream, into.at(0), cast_slice(values))?;
        self.finish_buckets()
    }

    fn download(&mut self, from: &GradBuffer, floats: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; floats.len()];
        self.read(from.at(floats.start), cast_slice_mut(&mut values)).map(|()| values)
    }

    fn measure(&mut self) -> Result<Vec<f64>> {
        self.enqueue_stages(&[Measure], self.sums.address)?;
        let mut squares = vec![0.0; self.layout.parameters().len()];
        self.read(self.squares(), cast_slice_mut(&mut squares)).map(|()| squares)
    }

    fn step_parameters(
        &mut self,
        squares: f64,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult> {
        let mut all = vec![0.0; self.optimizer.squares.bytes / size_of::<f64>()];
        all[0] = squares;
        self.transfer.upload(&self.context.stream, &[(self.squares(), cast_slice(&all))])?;
        self.step(&[Parameters], self.sums.address, rates, totals)
    }

    /// The device still has the rates.
    fn step_buffers(&mut self, _: &[f64]) -> Result<()> {
        self.enqueue_stages(&[Buffers], self.sums.address)
    }
}
