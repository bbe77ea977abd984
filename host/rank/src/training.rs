//! A training step, from its micro-batches to its update.

use std::time::{Duration, Instant};

use trainer_base::{Fault, FaultKind};
use trainer_collective::AllReduce;
use trainer_control::{Order, Outcome, Pass, Phase};
use trainer_executor::{Backend, Backward, Executor, Input, Shard, TrainOptions};

use crate::link::Link;
use crate::micro_batches::{Group, MicroBatchQueue, computing, send_conv_methods};
use crate::previews::Previews;
use crate::verification::Verification;

pub struct Step<'a, D: Backend> {
    pub link: &'a Link,
    pub order: &'a Order,
    pub options: TrainOptions<'a>,
    pub rates: &'a [f64],
    pub queue: MicroBatchQueue<'a>,
    pub executor: &'a mut Executor<D>,
    pub all_reduce: &'a mut D::AllReduce,
    pub previews: &'a mut Previews,
    pub verification: &'a mut Verification,
    pub passes: Vec<Pass>,
    /// The time that it has computed for.
    pub busy: Duration,
}

impl<D: Backend> Step<'_, D> {
    /// Nothing that outlives the step changes before the optimizer step, which is all or nothing.
    pub fn run(mut self, ranks: usize) -> Result<Outcome, Fault> {
        let Self { link, order, options, .. } = self;
        while let Some(Group { subtree, inputs }) = self.queue.next_group(|batch| {
            computing(link, order, |on_retry| self.executor.max_fused(batch, options, on_retry))
        })? {
            let backward = self.forward(subtree.first, inputs)?;
            let grads = self.all_reduce.next_leaf(&mut self.executor.device)?;
            let started = Instant::now();
            computing(link, order, |_| self.executor.backward(backward.as_ref(), grads))?;
            self.all_reduce.push(subtree, &mut self.executor.device)?;
            self.busy += started.elapsed();
        }
        let busy = self.end_passes();
        let grads = self.all_reduce.reduce(&order.work.edges(ranks), &mut self.executor.device)?;
        link.enter(Phase::Updating);
        let outcome = self.executor.optimizer_step(grads, self.rates);
        self.all_reduce.release();
        Ok(Outcome { busy, ..outcome? })
    }

    /// `steps` is what the state has been through. A halt in the middle of the update leaves it `None`.
    pub fn run_sharded(mut self, shard: &Shard, steps: &mut Option<u64>) -> Result<Outcome, Fault> {
        let Self { link, order, .. } = self;
        for round in shard.rounds(order.work.leaves) {
            let backward = match self.queue.next_group(|_| Ok(1))? {
                Some(Group { subtree, inputs }) => self.forward(subtree.first, inputs)?,
                None => None,
            };
            for nth in 0..shard.buckets() {
                let started = Instant::now();
                let make = |it| computing(link, order, |_| self.executor.backward_bucket(it, nth));
                let made = backward.as_ref().map(make).transpose()?;
                self.busy += started.elapsed();
                link.enter(Phase::Reducing);
                shard.add_bucket(
                    (&mut self.executor.device, self.all_reduce),
                    &round,
                    nth,
                    made,
                )?;
            }
        }
        let busy = self.end_passes();
        let squares = shard.measure((&mut self.executor.device, self.all_reduce))?;
        link.enter(Phase::Updating);
        let outcome =
            shard.update((&mut self.executor.device, self.all_reduce), squares, self.rates);
        steps.take_if(|_| outcome.as_ref().is_err_and(|it| it.kind != FaultKind::NonFinite));
        Ok(Outcome { busy, ..outcome? })
    }

    fn forward(&mut self, leaf: usize, inputs: Vec<Input>) -> Result<Option<Backward>, Fault> {
        let (&mut Self { link, order, options, .. }, started) = (&mut *self, Instant::now());
        self.previews.offer(link, order, leaf, &inputs[0].batch);
        let result = computing(link, order, |on_retry| {
            let (output, backward) = self.executor.train_forward(inputs, options, on_retry)?;
            Ok((output.into_pass(options.wanted)?, backward))
        });
        send_conv_methods(link, &self.executor.device);
        let (pass, backward) = result?;
        self.passes.push(pass);
        self.busy += started.elapsed();
        Ok(backward)
    }

    /// Reports all that must outlive this rank if a peer applies the step. Gives its time, with the loaders'.
    fn end_passes(&mut self) -> Duration {
        let loading = self.queue.report(std::mem::take(&mut self.passes));
        self.verification.finish(self.link);
        self.link.enter(Phase::Reducing);
        self.busy + loading
    }
}
