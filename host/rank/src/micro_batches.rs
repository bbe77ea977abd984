//! Takes an order's micro-batches from the loader, in the groups that the device computes at once, and
//! reports what came of them.

use std::collections::VecDeque;
use std::iter::Zip;
use std::time::Duration;
use std::{slice, vec};

use trainer_base::{Fault, FaultKind};
use trainer_collective::tree::{Subtree, subtrees};
use trainer_control::{MicroBatch, Order, Pass, Phase, Report, Task};
use trainer_core::{Batch, Key};
use trainer_executor::{Backend, Call, Executor, Gather, Input, OnRetry};
use trainer_loader::{LoadStats, Loaded, Request};
use trainer_sandbox::{Digests, Note};

use crate::link::Link;
use crate::protocol::{Message, Setup};

/// Micro-batches of one shape that make a whole subtree of the summation tree.
pub struct Group {
    pub subtree: Subtree,
    pub inputs: Vec<Input>,
}

pub struct MicroBatchQueue<'a> {
    link: &'a Link,
    seed: Key,
    order: &'a Order,
    coming: Zip<slice::Iter<'a, MicroBatch>, vec::IntoIter<Loaded>>,
    /// Each with its place in the batch.
    taken: VecDeque<(usize, Input)>,
    digests: &'a Digests,
    /// The loaders' time on those, not the wait for them: when loading is the bottleneck, all the
    /// waiting falls to the rank that is slightly behind.
    loading: &'a mut LoadStats,
}

impl<'a> MicroBatchQueue<'a> {
    pub fn new(
        link: &'a Link,
        setup: &Setup,
        order: &'a Order,
        batches: Vec<Loaded>,
        (digests, loading): (&'a Digests, &'a mut LoadStats),
    ) -> Self {
        let coming = order.work.micro_batches.iter().zip(batches);
        Self {
            link,
            seed: setup.run_spec.key,
            order,
            coming,
            taken: VecDeque::new(),
            digests,
            loading,
        }
    }

    pub fn next_input(&mut self) -> Result<Option<Input>, Fault> {
        self.take_up_to(1)?;
        Ok(self.taken.pop_front().map(|(_, input)| input))
    }

    /// `most` says how many micro-batches like that one a group may have.
    pub fn next_group(
        &mut self,
        most: impl FnOnce(&Batch) -> Result<usize, Fault>,
    ) -> Result<Option<Group>, Fault> {
        self.take_up_to(1)?;
        let Some(&(first, Input { ref batch, .. })) = self.taken.front() else { return Ok(None) };
        let (types, left) = (batch.types(), self.taken.len() + self.coming.len());
        let largest = |count| subtrees(first..first + count).next().expect("it has a leaf");
        let most = if left > 1 { most(batch)?.min(left) } else { 1 };
        self.take_up_to(largest(most).size())?;
        let alike = self.taken.iter().take(most).take_while(|(_, it)| it.batch.types() == types);
        let subtree = largest(alike.count());
        let inputs = self.taken.drain(..subtree.size()).map(|(_, input)| input).collect();
        Ok(Some(Group { subtree, inputs }))
    }

    /// If the loss needs the whole batch, gives each micro-batch its share of that. Every rank takes part.
    pub fn share_loss<D: Backend>(
        &mut self,
        (executor, all_reduce): (&mut Executor<D>, &mut D::AllReduce),
        gather: Gather,
    ) -> Result<(), Fault> {
        let Self { link, order, .. } = *self;
        let has_loss =
            matches!(order.task, Task::Train { .. } | Task::Evaluate | Task::Score { .. });
        if !has_loss || !executor.plans.layout().objective().is_whole_batch() {
            return Ok(());
        }
        self.take_up_to(usize::MAX)?;
        // The first goes last, so that its forward pass need not be made again.
        let filled = self.taken.iter().rev().filter(|(_, input)| input.batch.size > 0);
        let parts = computing(link, order, |on_retry| {
            filled
                .map(|(leaf, input)| executor.part_of_batch(&order.task, *leaf, input, on_retry))
                .collect()
        })?;
        link.enter(Phase::Reducing);
        let parts = gather.run((&mut executor.device, all_reduce), parts)?;
        computing(link, order, |on_retry| {
            executor.share_loss(&order.task, &parts, self.taken.iter_mut(), on_retry)
        })
    }

    /// Sends what was read for the order, and its passes if it gathers them. Gives the loaders' time.
    pub fn report(&self, passes: Vec<Pass>) -> Duration {
        let &Order { generation, number, ref task, .. } = self.order;
        self.link.send_digests(self.digests, task.step());
        if task.gathers() && !passes.is_empty() {
            self.link.report(Report::Gathered { generation, number, passes });
        }
        self.loading.time
    }

    fn take_up_to(&mut self, count: usize) -> Result<(), Fault> {
        for (micro, loaded) in self.coming.by_ref().take(count.saturating_sub(self.taken.len())) {
            self.link.enter(Phase::Loading);
            let earlier = self.loading.reads.len();
            let ready = loaded.take(self.loading).map_err(|it| in_loading(it, &loaded.request))?;
            let reads = self.loading.reads[earlier..].iter_mut();
            // A retry finds the file changed, and knows whether that costs only a sample.
            reads.flat_map(|read| read.digests.drain(..)).try_for_each(|it| self.digests.add(it)).map_err(
                |_| Fault::new(FaultKind::Io, "a file has changed between two reads of it"),
            )?;
            self.taken.push_back((micro.leaf, Input::new(self.seed, self.order, micro, ready)));
        }
        Ok(())
    }
}

pub fn in_loading(mut fault: Fault, request: &Request) -> Fault {
    fault.set = Some(request.set);
    Call::Load { set: request.set, load: request.load.clone() }
        .attach_to(fault.at_step(request.step))
}

pub fn send_conv_methods(link: &Link, device: &impl Backend) {
    device.new_conv_methods().into_iter().for_each(|it| link.send(&Message::ConvMethod(it)));
}

/// Labels the faults of `work`, including those that it retries, with the order's step and dataset.
pub fn computing<T>(
    link: &Link,
    order: &Order,
    work: impl FnOnce(OnRetry) -> Result<T, Fault>,
) -> Result<T, Fault> {
    link.enter(Phase::Computing);
    let placed = |mut fault: Fault| {
        fault.set = Some(order.task.set());
        fault.at_step(order.task.step())
    };
    let on_retry = |note: Note| link.send(&Message::Note(note.map(placed)));
    work(&on_retry).map_err(placed)
}
