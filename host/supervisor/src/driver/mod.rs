//! The thin shell around the coordinator: sockets, signals and time in; orders and records out.

mod machines;
mod notices;
mod reads;

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;

use rustix::process::{Resource, getrlimit};
use tokio::time::{MissedTickBehavior, interval};
use trainer_base::limits::LARGE_STATE;
use trainer_base::watch::{AwakeClock, SLICE, stop_signal};
use trainer_base::{Fault, FaultKind, lock};
use trainer_control::{
    Action, CheckpointReason, Command, Coordinator, Ending, Report, Snapshot, Start,
};
use trainer_executor::ConvMethods;
use trainer_executor::state::{HostState, StatePart};
use trainer_rank::protocol::Message;
use trainer_setup::preflight::Run;
use trainer_setup::{KeptFiles, Resolved};
use trainer_telemetry::Event;

use self::machines::Quorum;
use crate::args::TrainArgs;
use crate::checkpoint_writer::{CheckpointJob, CheckpointWriter};
use crate::cluster::{Cluster, Incoming};
use crate::control_plugins::SupervisorPlugins;
use crate::job_status::ThreadStatuses;
use crate::local_ranks::{Delivery, LocalRanks, runtime};
use crate::recorder::Recorder;
use crate::resume::ResumePoint;
use crate::sample_names::SampleNames;
use crate::sent_orders::SentOrders;

/// The rest of the supervisor.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub resolved: &'a Resolved,
    pub run: &'a Run,
    pub args: &'a TrainArgs,
    pub recorder: &'a Recorder,
    pub checkpoint_writer: &'a CheckpointWriter,
    pub kept: &'a KeptFiles,
    pub sample_names: &'a SampleNames,
}

struct Driver<'a> {
    context: Context<'a>,
    coordinator: Coordinator,
    plugins: SupervisorPlugins,
    local: LocalRanks<'a>,
    /// The other machines, if the job has any.
    cluster: Option<&'a mut Cluster>,
    quorum: Quorum,
    sent_orders: HashMap<usize, SentOrders>,
    conv_methods: ConvMethods,
    /// With `rescan`: the epoch whose files the digests are of.
    digested_epoch: Option<u64>,
    clock: AwakeClock,
    /// Of `checkpoint.best`, until an evaluation has shown whether they exist.
    unchecked_metrics: Vec<String>,
    /// The fault that ends the run, as it was recorded.
    fatal: Option<Fault>,
}

pub fn drive<'a>(
    context: Context<'a>,
    plugins: SupervisorPlugins,
    resume_point: ResumePoint,
    cluster: Option<&'a mut Cluster>,
) -> io::Result<Ending> {
    let (Context { run, args, .. }, ResumePoint { train_state, state, saves, .. }) =
        (context, resume_point);
    let digested_epoch =
        context.resolved.config.data.train.rescan.then_some(train_state.cursor.epoch);
    let state_digest = state
        .digest(&StatePart::whole(&run.layout, &run.state_layout), train_state.cursor.step)
        .map_err(|it| io::Error::other(it.message))?;
    let HostState { copy, frozen, .. } = state;
    let mut local = LocalRanks::new(run, args, frozen);
    local.copies.insert(0, copy);
    cluster.iter().for_each(|it| local.join_job(0, it.launch.peer_listener(&it.session)));
    let mut driver = Driver {
        context,
        unchecked_metrics: saves.best.iter().map(|(metric, _)| metric.clone()).collect(),
        coordinator: Coordinator::new(Start {
            schedule: run.schedule.clone(),
            saves,
            ranks: args.compute.ranks,
            rank_facts: run.rank_facts.clone(),
            is_state_large: run.state_layout.bytes >= LARGE_STATE,
            is_sharded: run.run_spec.is_sharded(),
            snapshot: Snapshot { id: 0, state_digest, train_state },
        }),
        plugins,
        local,
        cluster,
        quorum: Quorum::default(),
        sent_orders: HashMap::new(),
        conv_methods: ConvMethods::default(),
        digested_epoch,
        clock: AwakeClock::start(),
        fatal: None,
    };
    driver.add_own_reads();
    driver
        .cluster
        .iter_mut()
        .for_each(|it| it.fingerprint.hold_to(context.checkpoint_writer.digest_log.known.clone()));
    driver.count_machines();
    let ending = runtime()?.block_on(async {
        let ending = driver.supervise().await;
        driver.cluster.iter_mut().for_each(|cluster| cluster.kill_all());
        driver.local.ranks.end().await;
        ending
    });
    Ok(driver.conclude(ending))
}

impl Driver<'_> {
    async fn supervise(&mut self) -> Ending {
        let mut ticks = interval(SLICE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if stop_signal().is_some() {
                self.coordinator.stop();
            }
            while let Some(action) = self.coordinator.poll(&mut self.plugins) {
                match self.execute(action) {
                    Ok(None) => {}
                    Ok(Some(ending)) => return ending,
                    Err(error) => return self.save_and_fail(error),
                }
            }
            self.share_verified();
            self.local.copies.retain(|&id, _| self.coordinator.needs(id));
            self.cluster
                .iter_mut()
                .for_each(|it| it.retain_copies(|id| self.coordinator.needs(id)));
            if let Some(rescans) = &mut self.plugins.rescans {
                rescans.forget_before(self.coordinator.verified().train_state.cursor.epoch);
            }
            tokio::select! {
                biased;
                Some((rank, delivery)) = self.local.receive() => self.on_delivery(rank, delivery),
                incoming = next(&mut self.cluster) => {
                    if let Err(error) = self.on_node_event(incoming) {
                        return self.save_and_fail(error);
                    }
                }
                _ = ticks.tick() => self.tick(),
            }
        }
    }

    fn share_verified(&self) {
        let (Context { checkpoint_writer, recorder, .. }, snapshot) =
            (self.context, self.coordinator.verified());
        let copy = &self.local.copies[&snapshot.id];
        if checkpoint_writer.hold_in_reserve(snapshot, copy) {
            recorder.reporter.show_weights(snapshot.state_digest.step, copy);
        }
    }

    fn on_delivery(&mut self, rank: usize, delivery: Delivery) {
        let (Context { recorder, kept, run, .. }, now) = (self.context, self.clock.read());
        match delivery {
            Delivery::Exit(how) => self.coordinator.on_exit(now, rank, &how),
            Delivery::Message(Message::Report(mut report)) => {
                match &mut report {
                    Report::Heartbeat { memory, progress, .. } => {
                        lock(&recorder.job_status).on_heartbeat(rank, memory);
                        self.quorum.note_progress(rank, *progress);
                    }
                    Report::Failed { fault, .. } | Report::Broken(fault) => {
                        self.name_sample_of(fault)
                    }
                    _ => {}
                }
                self.coordinator.on_report(now, rank, report);
            }
            Delivery::Message(Message::Note(note)) => recorder.note(note.map(|mut fault| {
                self.name_sample_of(&mut fault);
                fault.on_rank(rank)
            })),
            Delivery::Message(Message::Listening(port)) => {
                self.cluster.iter_mut().for_each(|cluster| _ = cluster.ports.insert(rank, port));
            }
            Delivery::Message(Message::Profile(it)) => recorder.add_profile(Some(rank), it),
            Delivery::Message(Message::SamplePreview(preview)) => {
                recorder.reporter.add_preview(preview)
            }
            Delivery::Message(Message::Read { step, files }) => {
                self.on_read(Some(rank), step, files)
            }
            Delivery::Message(Message::SampleFailed(sample)) => {
                let source = run.sources.get(sample.set);
                source.inspect(|it| {
                    self.context.checkpoint_writer.digest_log.add_failed(sample, &it.index)
                });
            }
            Delivery::Message(Message::Copied { .. }) => {}
            Delivery::Message(Message::Log(line)) => recorder.relay(rank, line),
            Delivery::Message(Message::ConvMethod(method)) => {
                if let (Err(fault), None) = (self.conv_methods.note(rank, method), &self.fatal) {
                    self.coordinator.abort(fault);
                }
            }
            Delivery::Message(Message::Keep(file)) => {
                if let Err(why) = kept.add(file, run.run_spec.limits.kept_files) {
                    self.coordinator
                        .abort(Fault::new(FaultKind::Io, format_args!("plugins keep {why}")));
                }
            }
        }
    }

    fn tick(&mut self) {
        self.watch_machines();
        self.coordinator.on_time(self.clock.read());
        let failure =
            self.context.checkpoint_writer.failure.get().or(self.context.recorder.failure());
        if let Some(fault) = failure.filter(|_| self.fatal.is_none()) {
            self.coordinator.abort(fault.clone());
        }
    }

    /// Gives the ending, once there is one.
    fn execute(&mut self, action: Action) -> io::Result<Option<Ending>> {
        match action {
            Action::Start { rank } => {
                if let Err(error) = self.start(rank) {
                    self.coordinator.on_exit(
                        self.clock.read(),
                        rank,
                        &format!("cannot be started ({error})"),
                    );
                }
            }
            Action::Kill { rank } => {
                self.local.ranks.kill(rank);
                self.cluster.iter_mut().try_for_each(|cluster| cluster.kill(rank))?;
                lock(&self.context.recorder.job_status).remove(rank);
            }
            Action::Send { rank, command } => {
                self.prepare_for(&command)?;
                self.send(rank, command.clone())?;
                self.sent_orders.entry(rank).or_default().note(command);
            }
            Action::Record(notice) => self.record(notice),
            Action::Save { .. } if self.context.args.dry_run => {}
            Action::Save { snapshot, reason } => {
                self.add_own_reads();
                let copy = self.local.copies[&snapshot.id].clone();
                self.context.checkpoint_writer.save(CheckpointJob {
                    snapshot: *snapshot,
                    reason,
                    copy,
                });
            }
            Action::End(ending) => {
                return Ok(Some(self.fatal.take().map_or(ending, Ending::Failed)));
            }
        }
        Ok(None)
    }

    fn start(&mut self, rank: usize) -> io::Result<()> {
        if let Some(cluster) = self.cluster.as_mut().filter(|_| !self.local.has(rank)) {
            return cluster.start(rank);
        }
        let (pid, status_table) = self.local.start(rank)?;
        self.note_start(
            rank,
            pid,
            ThreadStatuses::Here(status_table),
            self.cluster.is_some().then_some(0),
        );
        Ok(())
    }

    fn note_start(
        &self,
        rank: usize,
        pid: Option<u32>,
        statuses: ThreadStatuses,
        node: Option<usize>,
    ) {
        let recorder = self.context.recorder;
        lock(&recorder.job_status).add_rank(rank, pid, statuses);
        recorder.emit(Event::RankStarted { rank, pid, node });
    }

    fn send(&mut self, rank: usize, command: Command) -> io::Result<()> {
        let Some(cluster) = &mut self.cluster else { return self.local.send(rank, command, None) };
        if self.local.has(rank) {
            // This machine has the first group ranks, and the first machine connects to nobody.
            let placement = cluster.placement(&command).map(|it| (it, Ipv4Addr::LOCALHOST.into()));
            return self.local.send(rank, command, placement);
        }
        let copy = command.state().map(|id| self.local.copy(id)).transpose()?;
        cluster.send(rank, command, copy, self.context.run.run_spec.is_sharded())
    }

    /// The supervisor is out of memory or descriptors. It can still save what it holds.
    fn save_and_fail(&mut self, error: io::Error) -> Ending {
        let snapshot = self.coordinator.verified().clone();
        let copy = self.local.copies[&snapshot.id].clone();
        self.context.checkpoint_writer.save(CheckpointJob {
            snapshot,
            reason: CheckpointReason::Latest,
            copy,
        });
        Ending::Failed(self.context.recorder.fault(cannot_go_on(error), true))
    }

    /// Completes the summary, and writes the weights of a finished run.
    fn conclude(&self, ending: Ending) -> Ending {
        self.share_verified();
        let (Context { recorder, run, args, .. }, snapshot) =
            (self.context, self.coordinator.verified());
        let write_weights = || {
            let read = self
                .context
                .checkpoint_writer
                .reader(&self.local.copies[&snapshot.id], snapshot)?;
            recorder.persist(|| recorder.folder.write_weights(&run.state_layout, &read))
        };
        let hash = (ending == Ending::Finished && !args.dry_run).then(write_weights).transpose();
        let mut summary_builder = lock(&recorder.summary_builder);
        let summary = &mut summary_builder.summary;
        summary.steps = snapshot.state_digest.step;
        summary.skipped_samples =
            self.coordinator.skipped_samples().samples.iter().map(|it| it.name.clone()).collect();
        summary.skipped_steps.clone_from(&snapshot.train_state.skipped_steps);
        summary.weights_sha256 = hash.clone().ok().flatten();
        drop(summary_builder);
        recorder.overrule(ending, hash.err())
    }
}

async fn next(cluster: &mut Option<&mut Cluster>) -> Incoming {
    match cluster {
        Some(cluster) => cluster.next().await,
        None => std::future::pending().await,
    }
}

pub fn cannot_go_on(error: impl std::fmt::Display) -> Fault {
    let fault = Fault::new(FaultKind::Io, format_args!("the supervisor cannot continue: {error}"));
    match getrlimit(Resource::Fsize).current {
        Some(bytes) => {
            fault.noting(format_args!("`ulimit -f` also limits shared memory, to {bytes} bytes."))
        }
        None => fault,
    }
}
