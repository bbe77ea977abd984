//! The step loop, and the other things that a rank can be told to do.

use std::sync::Arc;

use trainer_base::limits::Time;
use trainer_base::watch::Cancel;
use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use trainer_collective::{AllReduce, PeerListener, ShmAllReduce, Topology};
use trainer_control::{
    Command, Membership, Order, OrderGate, Outcome, Phase, Report, StateDigest, StateId,
    TRAINING_SET, Task,
};
use trainer_core::Revision;
use trainer_cuda::GroupOptions;
use trainer_executor::state::StatePart;
use trainer_executor::{
    Backend, Executor, Gather, Shard, TrainOptions, cannot_start, on_device, state,
};
use trainer_graph::StateLayout;
use trainer_loader::{LoadStats, Loaded, Pipeline, Source};
use trainer_sandbox::Digests;
use trainer_setup::identity::FailedSample;

use crate::link::Link;
use crate::micro_batches::{MicroBatchQueue, computing, send_conv_methods};
use crate::previews::Previews;
use crate::probe::Probe;
use crate::protocol::{Envelope, Message, Setup};
use crate::training::Step;
use crate::verification::{Verification, digest_state};

const HAS_JOINED: &str = "only a rank that has joined admits an order";

pub struct Assignment {
    pub envelope: Envelope,
    pub batches: Vec<Loaded>,
    /// Set when its generation is halted.
    pub cancel: Cancel,
}

/// The rank's part in one generation.
struct ProcessGroup<R> {
    all_reduce: R,
    members: Vec<usize>,
    shard: Option<Shard>,
    gather: Gather,
}

pub struct Worker<'a, D: Backend> {
    link: &'static Link,
    setup: &'a Setup,
    executor: Executor<D>,
    sources: Vec<Source>,
    digests: Arc<Digests>,
    /// For the current order.
    loading: LoadStats,
    peer_listener: Option<PeerListener>,
    order_gate: OrderGate,
    revision: Option<Arc<Revision>>,
    previews: Previews,
    verification: Verification,
    /// What its device holds, once it has a state.
    state_part: Arc<StatePart>,
    group: Option<ProcessGroup<D::AllReduce>>,
}

impl<'a, D: Backend> Worker<'a, D> {
    pub fn new(
        link: &'static Link,
        setup: &'a Setup,
        executor: Executor<D>,
        (sources, digests): (Vec<Source>, Arc<Digests>),
        peer_listener: Option<PeerListener>,
    ) -> Self {
        let (loading, order_gate, previews, verification) = Default::default();
        let layout = executor.plans.layout();
        let state_layout = StateLayout::new(layout, &setup.run_spec.optimizer.method);
        Self {
            state_part: StatePart::whole(layout, &state_layout).into(),
            link,
            setup,
            executor,
            sources,
            digests,
            loading,
            peer_listener,
            order_gate,
            previews,
            verification,
            revision: None,
            group: None,
        }
    }

    /// A fault from here ends the process.
    pub fn handle_command(
        &mut self,
        Assignment { envelope, batches, cancel }: Assignment,
    ) -> Result<(), Fault> {
        let Envelope { command, state, shm, topology } = envelope;
        cancel.bind_to_thread();
        if !matches!(command, Command::Order(Order { task: Task::Train { .. }, .. })) {
            self.verification.finish(self.link);
        }
        let (generation, number, result) = match command {
            Command::Halt { generation, digests } => return self.halt(generation, digests),
            Command::HandOver { into } => {
                let state_digest = self.digest_state(Some(into).zip(state))?.unwrap_or_default();
                self.link.report(Report::Handed { into, state_digest });
                return Ok(());
            }
            Command::Join(membership) => {
                (membership.generation, None, self.join(&membership, state, shm, topology, cancel))
            }
            Command::Order(order) if self.order_gate.admits(&order) && !cancel.is_cancelled() => {
                (order.generation, Some(order.number), self.execute(&order, batches, state))
            }
            Command::Order(_) => return Ok(()),
        };
        let Err(mut fault) = result else { return Ok(()) };
        self.order_gate.pause();
        match fault.kind {
            FaultKind::Cancelled => {}
            FaultKind::Device | FaultKind::RankExit => return Err(fault),
            _ => {
                self.identify_sample(&mut fault);
                self.link.report(Report::Failed { generation, number, fault });
            }
        }
        Ok(())
    }

    /// Names the sample that a fault blames, and says where it is stored, so that it may be fixed
    /// there.
    fn identify_sample(&self, fault: &mut Fault) {
        if let Some(id @ (set, index)) = fault.set.zip(fault.index).filter(|_| fault.sample_is_bad)
        {
            let revision = self.revision.as_ref().filter(|_| set == TRAINING_SET);
            let dataset = Pipeline::of_dataset(&self.sources[set]);
            fault.sample = dataset.and_then(|mut it| it.name(index, revision)).ok();
            let (grants, io) = (&self.sources[set].dataset.grants, self.setup.run_spec.limits.io);
            let sample = FailedSample::new(id, &self.loading.reads, grants, io);
            self.link.send(&Message::SampleFailed(sample));
        }
    }

    fn step(
        &mut self,
        order: &Order,
        batches: Vec<Loaded>,
        rates: &[f64],
        options: TrainOptions,
    ) -> Result<Outcome, Fault> {
        let Self { link, setup, executor, group, previews, verification, digests, loading, .. } =
            self;
        let ProcessGroup { all_reduce, members, shard, gather } = group.as_mut().expect(HAS_JOINED);
        let mut queue = MicroBatchQueue::new(link, setup, order, batches, (digests, loading));
        queue.share_loss((executor, all_reduce), *gather)?;
        let (passes, busy) = Default::default();
        let step = Step {
            link,
            order,
            options,
            rates,
            queue,
            executor,
            all_reduce,
            previews,
            verification,
            passes,
            busy,
        };
        match shard {
            Some(shard) => step.run_sharded(shard, &mut self.order_gate.step),
            None => step.run(members.len()),
        }
    }

    /// For every task with samples but training.
    fn run_passes(&mut self, order: &Order, batches: Vec<Loaded>) -> Result<Outcome, Fault> {
        let Self { link, setup, executor, group, digests, loading, .. } = self;
        let ProcessGroup { all_reduce, gather, .. } = group.as_mut().expect(HAS_JOINED);
        let mut queue = MicroBatchQueue::new(link, setup, order, batches, (digests, loading));
        queue.share_loss((executor, all_reduce), *gather)?;
        let mut passes = Vec::new();
        while let Some(input) = queue.next_input()? {
            let pass =
                computing(link, order, |on_retry| executor.run(&order.task, input, on_retry));
            send_conv_methods(link, &executor.device);
            passes.push(pass?);
        }
        queue.report(passes);
        Ok(Outcome::default())
    }

    fn execute(
        &mut self,
        order: &Order,
        batches: Vec<Loaded>,
        copy: Option<Handle>,
    ) -> Result<(), Fault> {
        self.loading = LoadStats::default();
        let outcome = match &order.task {
            Task::Train { rates, frozen, observe, .. } => {
                self.step(order, batches, rates, TrainOptions { frozen, wanted: observe })?
            }
            Task::Evaluate | Task::Score { .. } | Task::Read { .. } | Task::Predict { .. } => {
                self.run_passes(order, batches)?
            }
            Task::Probe { frozen, .. } => {
                self.link.enter(Phase::Computing);
                let Self { setup, executor, group, sources, revision, loading, .. } = self;
                let all_reduce = &mut group.as_mut().expect(HAS_JOINED).all_reduce;
                let probe = Probe {
                    run_spec: &setup.run_spec,
                    order,
                    frozen,
                    grads: all_reduce.next_leaf(&mut executor.device)?,
                    executor,
                    pipeline: Pipeline::restartable(sources[TRAINING_SET].clone()),
                    revision: revision.as_ref(),
                    reads: &mut loading.reads,
                };
                let mut outcome = probe.run(copy)?;
                outcome.not_finite.iter_mut().for_each(|fault| self.identify_sample(fault));
                outcome
            }
            // The loader applies a revision, to the orders that follow.
            Task::Revise(revision) => {
                self.revision = Some(revision.clone());
                Outcome::default()
            }
            Task::Skip { .. } => Outcome::default(),
            &Task::Restore { state_digest, .. } => {
                self.restore(copy.expect("it names a copy"), state_digest)?;
                self.link.report(Report::Joined);
                Outcome::default()
            }
            Task::Verify { hand_over } => {
                let reader = self.executor.device.state_reader().map_err(on_device)?;
                let state =
                    (reader, self.state_part.clone(), self.order_gate.step.expect(HAS_JOINED));
                self.verification =
                    Verification::start(self.link, order, state, hand_over.zip(copy))?;
                self.order_gate.complete(order);
                return Ok(());
            }
        };
        self.order_gate.complete(order);
        self.link.report(Report::Done {
            generation: order.generation,
            number: order.number,
            outcome,
        });
        Ok(())
    }

    fn halt(&mut self, generation: u64, digests: bool) -> Result<(), Fault> {
        self.order_gate.pause();
        self.link.on_progress(None);
        let awaited = self.group.take().map(|group| {
            group.all_reduce.awaited().into_iter().map(|at| group.members[at]).collect()
        });
        let OrderGate { joined, step, .. } = self.order_gate;
        let state_digest = if digests { self.digest_state(None)? } else { None };
        self.link.send_profile();
        self.link.report(Report::Halted {
            generation,
            joined,
            step,
            state_digest,
            awaited: awaited.unwrap_or_default(),
        });
        Ok(())
    }

    /// The state is restored even if the generation is over already: the next one relies on it.
    fn join(
        &mut self,
        membership: &Membership,
        copy: Option<Handle>,
        shm: Option<Handle>,
        topology: Option<Topology>,
        cancel: Cancel,
    ) -> Result<(), Fault> {
        // First, so that peers who wait for a long copy can see its progress.
        let members = membership.members.clone();
        let (hosts, group_options) =
            self.open_shared_memory(&members, shm, topology, cancel).map_err(cannot_start)?;
        self.link.on_progress(Some(Box::new(hosts.pulse())));
        let GroupOptions { rank, ranks, chunk, ref cancel, .. } = group_options;
        let layout = self.executor.plans.layout();
        let gather = Gather { rank, ranks, chunk: chunk.unwrap_or(layout.grad_len()) };
        let shard =
            chunk.map(|chunk| Shard::new(layout.clone(), (rank, ranks), chunk, cancel.clone()));
        if let Some(((_, state_digest), copy)) = membership.restore.zip(copy) {
            shard.as_ref().map_or(Ok(()), |shard| self.take_shard(shard, rank))?;
            self.restore(copy, state_digest)?;
        }
        self.order_gate.join(membership);
        self.revision.clone_from(&membership.revision);

        self.link.enter(Phase::Reducing);
        let all_reduce = self.executor.device.join(hosts, group_options)?;
        self.group
            .insert(ProcessGroup { all_reduce, members, shard, gather })
            .all_reduce
            .self_test(&mut self.executor.device)?;
        if self.order_gate.step.is_some() {
            self.link.report(Report::Joined);
        }
        Ok(())
    }

    fn take_shard(&mut self, shard: &Shard, group_rank: usize) -> Result<(), Fault> {
        let (run_spec, layout) = (&self.setup.run_spec, self.executor.plans.layout());
        let state_layout = StateLayout::new(layout, &run_spec.optimizer.method);
        self.state_part =
            StatePart::shard(layout, &state_layout, shard.owned(), group_rank == 0).into();
        let sums = Shard::sums_len(shard.layout(), run_spec.leaves);
        self.executor.device.take_shard(shard.layout().clone(), sums).map_err(on_device)
    }

    fn restore(&mut self, copy: Handle, state_digest: StateDigest) -> Result<(), Fault> {
        self.link.enter(Phase::Copying);
        state::restore(&mut self.executor.device, &self.state_part, copy, state_digest)
            .map_err(on_device)
    }

    fn open_shared_memory(
        &self,
        members: &[usize],
        handle: Option<Handle>,
        topology: Option<Topology>,
        cancel: Cancel,
    ) -> std::io::Result<(ShmAllReduce, GroupOptions)> {
        let group_rank = members.iter().position(|&rank| rank == self.setup.rank);
        let (group_rank, handle) = group_rank
            .zip(handle)
            .ok_or_else(|| std::io::Error::other("it is not a member of the process group"))?;
        let (run_spec, ranks) = (&self.setup.run_spec, members.len());
        let here = topology.as_ref().map_or(0..ranks, Topology::local_ranks);
        let shm_layout = run_spec.shm_layout(self.executor.plans.layout(), here.len());
        // Longer than the supervisor waits, so that it names a late rank before a waiting one gives up.
        let patience = Time(2 * run_spec.limits.stall.0 + run_spec.limits.silence.0);
        let memory = SharedFile::open(handle)?;
        let mut hosts = ShmAllReduce::join(
            &memory,
            shm_layout,
            group_rank - here.start,
            patience,
            cancel.clone(),
        )?;
        if let Some((peer_listener, topology)) = self.peer_listener.as_ref().zip(topology) {
            hosts = hosts.across(peer_listener, topology, Time(2 * run_spec.limits.silence.0))?;
        }
        let chunk = run_spec.chunk(self.executor.plans.layout());
        Ok((hosts, GroupOptions { rank: group_rank, ranks, chunk, patience, cancel }))
    }

    /// `None` if the rank has no state yet.
    fn digest_state(
        &mut self,
        into: Option<(StateId, Handle)>,
    ) -> Result<Option<StateDigest>, Fault> {
        self.link.enter(Phase::Copying);
        let digest = |step| {
            digest_state(
                self.link,
                (self.executor.device.state_reader()?, self.state_part.clone(), step),
                into,
            )
        };
        self.order_gate.step.map(digest).transpose().map_err(on_device)
    }
}
