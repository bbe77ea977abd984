//! The step loop, and the other things that a rank can be told to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use trainer_base::limits::Time;
use trainer_base::watch::Cancel;
use trainer_base::{Fault, FaultKind, Handle, SharedFile};
use trainer_collective::{Exchange, Reduction, Switchboard, Wiring};
use trainer_control::{
    Command, Follower, Membership, MicroBatch, Order, Outcome, Pass, Phase, Report, Standing,
    TRAINING_SET, Task,
};
use trainer_core::{Batch, Revision};
use trainer_cuda::Terms;
use trainer_executor::{Backend, Forward, Runner, cannot_start, on_device, state};
use trainer_loader::{Effort, Loaded, Pipeline, Source};
use trainer_sandbox::{Digests, Note};
use trainer_setup::identity::FailedSample;

use crate::link::Link;
use crate::micro_batches::{Group, Intake};
use crate::previews::Glimpses;
use crate::probe::Probe;
use crate::protocol::{Envelope, Message, Setup};

pub struct Assignment {
    pub envelope: Envelope,
    pub batches: Vec<Loaded>,
    /// Set when its generation is halted.
    pub cancel: Cancel,
}

/// The rank's part in one generation.
struct Seat<R> {
    reduction: R,
    members: Vec<usize>,
}

pub struct Worker<'a, D: Backend> {
    link: &'static Link,
    setup: &'a Setup,
    runner: Runner<D>,
    sources: Vec<Source>,
    digests: Arc<Digests>,
    /// For the order in hand.
    loading: Effort,
    switchboard: Option<Switchboard>,
    follower: Follower,
    revision: Option<Arc<Revision>>,
    glimpses: Glimpses,
    seat: Option<Seat<D::Reduction>>,
}

impl<'a, D: Backend> Worker<'a, D> {
    pub fn new(
        link: &'static Link,
        setup: &'a Setup,
        runner: Runner<D>,
        (sources, digests): (Vec<Source>, Arc<Digests>),
        switchboard: Option<Switchboard>,
    ) -> Self {
        let (loading, follower, glimpses) = Default::default();
        Self {
            link,
            setup,
            runner,
            sources,
            digests,
            loading,
            switchboard,
            follower,
            glimpses,
            revision: None,
            seat: None,
        }
    }

    /// A fault from here ends the process.
    pub fn obey(
        &mut self,
        Assignment { envelope, batches, cancel }: Assignment,
    ) -> Result<(), Fault> {
        let Envelope { command, state, exchange, wiring } = envelope;
        cancel.govern_thread();
        let (generation, number, result) = match command {
            Command::Halt { generation } => return self.halt(generation),
            Command::HandOver { into } => {
                let standing = self.survey(state)?.unwrap_or_default();
                self.link.report(Report::Handed { into, standing });
                return Ok(());
            }
            Command::Join(membership) => (
                membership.generation,
                None,
                self.join(&membership, state, exchange, wiring, cancel),
            ),
            Command::Order(order) if self.follower.admits(&order) && !cancel.is_cancelled() => {
                (order.generation, Some(order.number), self.carry_out(&order, batches, state))
            }
            Command::Order(_) => return Ok(()),
        };
        let Err(mut fault) = result else { return Ok(()) };
        self.follower.pause();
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

    /// Names the sample that a fault blames, and says where it lies, so that it may be repaired there.
    fn identify_sample(&self, fault: &mut Fault) {
        if let Some(id @ (set, index)) = fault.set.zip(fault.index).filter(|_| fault.sample_is_bad)
        {
            let revision = self.revision.as_ref().filter(|_| set == TRAINING_SET);
            let dataset = Pipeline::of_dataset(&self.sources[set]);
            fault.sample = dataset.and_then(|mut it| it.name(index, revision)).ok();
            let (grants, io) = (&self.sources[set].dataset.grants, self.setup.blueprint.limits.io);
            let sample = FailedSample::new(id, &self.loading.reads, grants, io);
            self.link.send(&Message::SampleFailed(sample));
        }
    }

    /// Nothing that outlives the step changes before `update`, and that changes all or nothing.
    fn step(
        &mut self,
        order: &Order,
        batches: Vec<Loaded>,
        rates: &[f64],
    ) -> Result<Outcome, Fault> {
        let Self { link, runner, seat, glimpses, digests, loading, .. } = self;
        let reduction = &mut seat.as_mut().expect("an admitted order has a seat").reduction;
        let (mut intake, mut busy, mut passes) =
            (Intake::new(link, order, batches, (digests, loading)), Duration::ZERO, Vec::new());
        while let Some(Group { subtree, members }) = intake
            .next(|batch| computing(link, order, |tell| runner.most_abreast(order, batch, &tell)))?
        {
            let started = Instant::now();
            glimpses.offer(link, order, &members[0]);
            let forward = forward(link, order, runner, members)?;
            let gradient = reduction.next_leaf(&mut runner.device)?;
            runner.backward(&forward, gradient)?;
            reduction.push(subtree, &mut runner.device)?;
            passes.push(forward.pass);
            busy += started.elapsed();
        }
        link.hand_in_digests(digests, order.task.step());
        gather(link, order, passes);

        link.enter(Phase::Reducing);
        let sums = reduction.reduce(&order.work.edges, &mut runner.device)?;

        link.enter(Phase::Updating);
        let mut totals = vec![0.0; runner.programs.layout().total_names().len()];
        let result = runner.device.update(sums, rates, &mut totals).map_err(on_device)?;
        if !result.applied {
            return Err(Fault::new(FaultKind::NonFinite, "the loss or its gradient is not finite"));
        }
        busy += loading.time;
        Ok(Outcome { totals, gradient_norm: result.gradient_norm, busy, ..Outcome::default() })
    }

    fn carry_out(
        &mut self,
        order: &Order,
        batches: Vec<Loaded>,
        copy: Option<Handle>,
    ) -> Result<(), Fault> {
        self.loading = Effort::default();
        let outcome = match &order.task {
            Task::Train { rates, .. } => self.step(order, batches, rates)?,
            Task::Evaluate | Task::Score { .. } | Task::Read { .. } | Task::Predict { .. } => {
                let loading = (&*self.digests, &mut self.loading);
                let (mut intake, mut passes) =
                    (Intake::new(self.link, order, batches, loading), Vec::new());
                while let Some(Group { members, .. }) = intake.next(|_| Ok(1))? {
                    passes.push(forward(self.link, order, &mut self.runner, members)?.pass);
                }
                self.link.hand_in_digests(&self.digests, None);
                gather(self.link, order, passes);
                Outcome::default()
            }
            Task::Probe { .. } => {
                self.link.enter(Phase::Computing);
                let Self { runner, seat, sources, revision, loading, .. } = self;
                let sums = seat
                    .as_mut()
                    .expect("an admitted order has a seat")
                    .reduction
                    .next_leaf(&mut runner.device)?;
                let data = (&sources[TRAINING_SET], revision.as_ref(), &mut loading.reads);
                let mut outcome = Probe::new(order, runner, sums, data).run(copy)?;
                outcome.not_finite.iter_mut().for_each(|fault| self.identify_sample(fault));
                outcome
            }
            // The loader applies a revision, to the orders that follow.
            Task::Revise(revision) => {
                self.revision = Some(revision.clone());
                Outcome::default()
            }
            Task::Skip { .. } => Outcome::default(),
            Task::Verify { .. } => {
                let started = Instant::now();
                let standing = self.survey(copy)?;
                Outcome { standing, busy: started.elapsed(), ..Outcome::default() }
            }
        };
        self.follower.complete(order);
        self.link.report(Report::Done {
            generation: order.generation,
            number: order.number,
            outcome,
        });
        Ok(())
    }

    fn halt(&mut self, generation: u64) -> Result<(), Fault> {
        self.follower.pause();
        self.link.on_progress(None);
        let awaited = self
            .seat
            .take()
            .map(|seat| seat.reduction.awaited().into_iter().map(|at| seat.members[at]).collect());
        let (joined, standing) = (self.follower.joined, self.survey(None)?);
        self.link.hand_in_timesheet();
        self.link.report(Report::Halted {
            generation,
            joined,
            standing,
            awaited: awaited.unwrap_or_default(),
        });
        Ok(())
    }

    /// The state is taken even if the generation is over already: the next one relies on it.
    fn join(
        &mut self,
        membership: &Membership,
        copy: Option<Handle>,
        exchange: Option<Handle>,
        wiring: Option<Wiring>,
        cancel: Cancel,
    ) -> Result<(), Fault> {
        // First, so that peers who wait for a long copy can see it getting on.
        let members = membership.members.clone();
        let (hosts, terms) =
            self.open_exchange(&members, exchange, wiring, cancel).map_err(cannot_start)?;
        self.link.on_progress(Some(Box::new(hosts.pulse())));
        if let Some(((_, standing), copy)) = membership.restore.zip(copy) {
            self.link.enter(Phase::Copying);
            self.follower.step = None;
            if state::restore(&mut self.runner.device, copy).map_err(on_device)? != standing.digest
            {
                let message = "the state that it was given does not have its digest";
                return Err(Fault::new(FaultKind::Device, message));
            }
        }
        self.follower.join(membership);
        self.revision.clone_from(&membership.revision);

        self.link.enter(Phase::Reducing);
        let reduction = self.runner.device.join(hosts, terms)?;
        self.seat
            .insert(Seat { reduction, members })
            .reduction
            .rehearse(&mut self.runner.device)?;
        self.link.report(Report::Joined);
        Ok(())
    }

    fn open_exchange(
        &self,
        members: &[usize],
        handle: Option<Handle>,
        wiring: Option<Wiring>,
        cancel: Cancel,
    ) -> std::io::Result<(Exchange, Terms)> {
        let seat = members.iter().position(|&rank| rank == self.setup.rank);
        let (seat, handle) =
            seat.zip(handle).ok_or_else(|| std::io::Error::other("it has no seat"))?;
        let (blueprint, ranks) = (&self.setup.blueprint, members.len());
        let here = wiring.as_ref().map_or(0..ranks, Wiring::own_seats);
        let geometry = blueprint.geometry(self.runner.programs.layout(), here.len());
        // Longer than the supervisor waits, so that it names a late rank before a waiting one gives up.
        let patience = Time(2 * blueprint.limits.stall.0 + blueprint.limits.silence.0);
        let memory = SharedFile::open(handle)?;
        let mut hosts =
            Exchange::join(&memory, geometry, seat - here.start, patience, cancel.clone())?;
        if let Some((switchboard, wiring)) = self.switchboard.as_ref().zip(wiring) {
            hosts = hosts.across(switchboard, wiring, Time(2 * blueprint.limits.silence.0))?;
        }
        Ok((hosts, Terms { rank: seat, ranks, patience, cancel }))
    }

    /// `None` if the rank has no state yet.
    fn survey(&mut self, into: Option<Handle>) -> Result<Option<Standing>, Fault> {
        self.link.enter(Phase::Copying);
        let Runner { device, programs, .. } = &mut self.runner;
        let survey = |step| state::survey(device, programs.layout(), step, into).map_err(on_device);
        self.follower.step.map(survey).transpose()
    }
}

fn forward<D: Backend>(
    link: &Link,
    order: &Order,
    runner: &mut Runner<D>,
    members: Vec<(&MicroBatch, Batch)>,
) -> Result<Forward, Fault> {
    let forward = computing(link, order, |tell| runner.forward_all(order, members, &tell));
    let methods = runner.device.new_conv_methods().into_iter();
    methods.for_each(|method| link.send(&Message::ConvMethod(method)));
    forward
}

/// Places the faults of `work`, and what it tells of those that it mends, in the order's step.
fn computing<T>(
    link: &Link,
    order: &Order,
    work: impl FnOnce(&dyn Fn(Note)) -> Result<T, Fault>,
) -> Result<T, Fault> {
    link.enter(Phase::Computing);
    let placed = |mut fault: Fault| {
        fault.set = Some(order.task.set());
        fault.at_step(order.task.step())
    };
    let tell = |note: Note| link.send(&Message::Note(note.map(placed)));
    work(&tell).map_err(placed)
}

fn gather(link: &Link, order: &Order, passes: Vec<Pass>) {
    if order.task.gathers() && !passes.is_empty() {
        link.report(Report::Gathered {
            generation: order.generation,
            number: order.number,
            passes,
        });
    }
}
