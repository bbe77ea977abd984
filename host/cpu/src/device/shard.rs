//! The CPU as a [`ShardDevice`].

use std::ops::Range;
use std::sync::Arc;

use trainer_core::{LossValue, Result, bail};
use trainer_graph::{
    Buffer, Layout, Place, Plan, ShardDevice, StateLayout, StepResult, UpdateStage, check_len,
};

use super::{Cpu, Stage, add};
use crate::aligned::Aligned;
use crate::dispatcher::{Dispatcher, TASK};
use crate::optimizer::{Optimizer, State, buffers};

fn floats(buffer: Buffer) -> Range<usize> {
    let first = buffer.place.start() / size_of::<f32>();
    first..first + buffer.count
}

fn copy(dispatcher: &Dispatcher, into: &mut [f32], from: &[f32]) {
    dispatcher
        .chunks(into, TASK, &|start, part| part.copy_from_slice(&from[start..][..part.len()]));
}

impl ShardDevice for Cpu {
    fn take_shard(&mut self, shard: Arc<Layout>, sums: usize) -> Result<()> {
        self.forget();
        let spec = self.optimizer.spec.clone();
        let state_layout = StateLayout::new(&shard, &spec.method);
        *self.tensors.state_mut()? = State::zeros(&state_layout)?;
        self.optimizer = Optimizer::new(&shard, &state_layout, spec)?;
        (self.sums, self.layout) = (Aligned::zeros(sums)?, shard);
        Ok(())
    }

    fn backward_bucket(
        &mut self,
        plan: &Plan,
        sandbox: Option<&LossValue>,
        nth: usize,
    ) -> Result<()> {
        let key = match self.stage {
            _ if nth == 0 => self.begin_backward(plan, sandbox, &mut [])?,
            Stage::BetweenBuckets { plan: id, key, next } if (id, next) == (plan.id(), nth) => key,
            _ => bail!("a bucket must follow the one before it"),
        };
        self.run(plan, &plan.parts()[2][plan.buckets()[nth].instructions.clone()], key, &mut [])?;
        self.stage = Stage::BetweenBuckets { plan: plan.id(), key, next: nth + 1 };
        Ok(())
    }

    fn copy_out(&mut self, from: Buffer, into: &mut [f32]) -> Result<()> {
        let memory = match from.place {
            Place::Arena(_) => &self.arena,
            Place::State(_) => &self.tensors.state.floats,
            other => bail!("nothing is sent from {other:?}"),
        };
        copy(&self.dispatcher, &mut into[..from.count], &memory[floats(from)]);
        Ok(())
    }

    fn copy_in(&mut self, into: Buffer, from: &[f32]) -> Result<()> {
        let memory = match into.place {
            Place::GradBuffer(_) => &mut self.sums,
            Place::State(_) => {
                self.forget();
                &mut self.tensors.state_mut()?.floats
            }
            other => bail!("nothing is received in {other:?}"),
        };
        copy(&self.dispatcher, &mut memory[floats(into)], from);
        Ok(())
    }

    fn add_in(&mut self, into: Buffer, from: &[f32]) -> Result<()> {
        add(&self.dispatcher, &mut self.sums[floats(into)], from);
        Ok(())
    }

    fn add_sums(&mut self, into: Buffer, from: Buffer) -> Result<()> {
        let Ok([into, from]) = self.sums.get_disjoint_mut([into, from].map(floats)) else {
            bail!("two partial sums overlap");
        };
        add(&self.dispatcher, into, from);
        Ok(())
    }

    fn upload(&mut self, into: &mut [f32], values: &[f32]) -> Result<()> {
        into[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn download(&mut self, from: &[f32], floats: Range<usize>) -> Result<Vec<f32>> {
        Ok(from[floats].into())
    }

    fn measure(&mut self) -> Result<Vec<f64>> {
        Ok(self.optimizer.measure(&self.dispatcher, &self.layout, &self.sums).into())
    }

    fn step_parameters(
        &mut self,
        squares: f64,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult> {
        check_len("totals", totals, self.layout.total_names().len())?;
        totals.copy_from_slice(&self.sums[self.layout.totals()]);
        self.forget();
        let means = (&self.dispatcher, &mut self.workspace, &mut self.arena);
        self.optimizer.step(
            means,
            &self.layout,
            self.tensors.state_mut()?,
            (&self.sums, squares),
            rates,
        )
    }

    fn step_buffers(&mut self, rates: &[f64]) -> Result<()> {
        let state = &mut self.tensors.state_mut()?.floats;
        buffers::update(
            &self.dispatcher,
            (&self.layout, UpdateStage::AfterStep),
            state,
            (&self.sums, rates),
        );
        Ok(())
    }
}
