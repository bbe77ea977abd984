//! The thin shell around the control machine: sockets, signals and time in; orders and records out.

mod machines;
mod reads;

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::time::{MissedTickBehavior, interval};
use trainer_base::text::{nearest, printable};
use trainer_base::watch::{AwakeClock, SLICE, lock, stop_signal};
use trainer_base::{Fault, FaultKind};
use trainer_checkpoint::{Record, encode_weights};
use trainer_control::{Action, Command, Ending, Event, Machine, Occasion, Report, Snapshot, Start};
use trainer_core::Evaluation;
use trainer_executor::{Call, ConvMethods, state};
use trainer_rank::protocol::Message;
use trainer_setup::preflight::Run;
use trainer_setup::{KeptFiles, Resolved};

use self::machines::Muster;
use crate::args::TrainArgs;
use crate::checkpoint_writer::{Save, Saver, verified_bytes};
use crate::cluster::{Cluster, Heard};
use crate::control_plugins::Plugins;
use crate::job_status::Desks;
use crate::local_ranks::{Delivery, Site, runtime};
use crate::recorder::Recorder;
use crate::resume::Outset;
use crate::sample_names::Namer;
use crate::sent_orders::Dealt;

/// How long a report waits for the name of its sample.
const NAMING: Duration = Duration::from_secs(1);

/// The rest of the supervisor.
#[derive(Clone, Copy)]
pub struct Staff<'a> {
    pub resolved: &'a Resolved,
    pub run: &'a Run,
    pub args: &'a TrainArgs,
    pub recorder: &'a Recorder,
    pub saver: &'a Saver,
    pub kept: &'a KeptFiles,
    pub namer: &'a Namer,
}

struct Driver<'a> {
    staff: Staff<'a>,
    machine: Machine,
    plugins: Plugins,
    site: Site<'a>,
    /// The other machines, if the job has any.
    cluster: Option<&'a mut Cluster>,
    muster: Muster,
    dealt: HashMap<usize, Dealt>,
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
    staff: Staff<'a>,
    plugins: Plugins,
    outset: Outset,
    cluster: Option<&'a mut Cluster>,
) -> io::Result<Ending> {
    let (Staff { run, args, .. }, Outset { mark, image, saves, .. }) = (staff, outset);
    let digested_epoch = staff.resolved.config.data.train.rescan.then_some(mark.cursor.epoch);
    let (copy, standing) = state::share(&run.layout, mark.cursor.step, &image)?;
    drop(image);
    let mut site = Site::new(run, args);
    site.copies.insert(0, copy.into());
    cluster.iter().for_each(|it| site.join_job(0, it.launch.switchboard(&it.session)));
    let mut driver = Driver {
        staff,
        unchecked_metrics: saves.best.iter().map(|(metric, _)| metric.clone()).collect(),
        machine: Machine::new(Start {
            schedule: run.schedule.clone(),
            saves,
            ranks: args.compute.ranks,
            rank_facts: run.rank_facts.clone(),
            snapshot: Snapshot { id: 0, standing, mark },
        }),
        plugins,
        site,
        cluster,
        muster: Muster::default(),
        dealt: HashMap::new(),
        conv_methods: ConvMethods::default(),
        digested_epoch,
        clock: AwakeClock::start(),
        fatal: None,
    };
    driver.hear_own_reads();
    driver
        .cluster
        .iter_mut()
        .for_each(|it| it.fingerprint.hold_to(staff.saver.ledger.known.clone()));
    driver.count_machines();
    let ending = runtime()?.block_on(async {
        let ending = driver.supervise().await;
        driver.cluster.iter_mut().for_each(|cluster| cluster.kill_all());
        driver.site.ranks.end().await;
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
                self.machine.stop();
            }
            while let Some(action) = self.machine.poll(&mut self.plugins) {
                match self.carry_out(action) {
                    Ok(None) => {}
                    Ok(Some(ending)) => return ending,
                    Err(error) => return self.salvage(error),
                }
            }
            self.share_verified();
            self.site.copies.retain(|&id, _| self.machine.needs(id));
            self.cluster.iter_mut().for_each(|it| it.retain_copies(|id| self.machine.needs(id)));
            if let Some(rescans) = &mut self.plugins.rescans {
                rescans.forget_before(self.machine.verified().mark.cursor.epoch);
            }
            tokio::select! {
                biased;
                Some((rank, delivery)) = self.site.receive() => self.hear(rank, delivery),
                heard = next(&mut self.cluster) => {
                    if let Err(error) = self.hear_machine(heard) {
                        return self.salvage(error);
                    }
                }
                _ = ticks.tick() => self.tick(),
            }
        }
    }

    fn share_verified(&self) {
        let (Staff { saver, recorder, .. }, snapshot) = (self.staff, self.machine.verified());
        let copy = &self.site.copies[&snapshot.id];
        if saver.hold_in_reserve(snapshot, copy) {
            recorder.exhibit.show_weights(snapshot.standing.step, copy);
        }
    }

    fn hear(&mut self, rank: usize, delivery: Delivery) {
        let (Staff { recorder, kept, run, .. }, now) = (self.staff, self.clock.read());
        match delivery {
            Delivery::Exit(how) => self.machine.on_exit(now, rank, &how),
            Delivery::Message(Message::Report(mut report)) => {
                match &mut report {
                    Report::Heartbeat { memory, progress, .. } => {
                        lock(&recorder.board).hear(rank, memory);
                        self.muster.note_progress(rank, *progress);
                    }
                    Report::Failed { fault, .. } | Report::Broken(fault) => {
                        self.name_sample_of(fault)
                    }
                    _ => {}
                }
                self.machine.on_report(now, rank, report);
            }
            Delivery::Message(Message::Note(note)) => recorder.note(note.map(|mut fault| {
                self.name_sample_of(&mut fault);
                fault.on_rank(rank)
            })),
            Delivery::Message(Message::Listening(port)) => {
                self.cluster.iter_mut().for_each(|cluster| _ = cluster.ports.insert(rank, port));
            }
            Delivery::Message(Message::Timesheet(it)) => recorder.take_timesheet(Some(rank), it),
            Delivery::Message(Message::Glimpse(glimpse)) => recorder.exhibit.show_glimpse(glimpse),
            Delivery::Message(Message::Read { step, files }) => {
                self.hear_read(Some(rank), step, files)
            }
            Delivery::Message(Message::SampleFailed(sample)) => {
                let source = run.sources.get(sample.set);
                source.inspect(|it| self.staff.saver.ledger.add_failed(sample, &it.index));
            }
            Delivery::Message(Message::Log(line)) => recorder.relay(rank, line),
            Delivery::Message(Message::ConvMethod(method)) => {
                if let (Err(fault), None) = (self.conv_methods.note(rank, method), &self.fatal) {
                    self.machine.abort(fault);
                }
            }
            Delivery::Message(Message::Keep(file)) => {
                if let Err(why) = kept.add(file, run.blueprint.limits.kept_files) {
                    self.machine
                        .abort(Fault::new(FaultKind::Io, format_args!("plugins keep {why}")));
                }
            }
        }
    }

    fn tick(&mut self) {
        self.watch_machines();
        self.machine.on_time(self.clock.read());
        let failure = self.staff.saver.failure.get().or(self.staff.recorder.failure());
        if let Some(fault) = failure.filter(|_| self.fatal.is_none()) {
            self.machine.abort(fault.clone());
        }
    }

    /// Gives the ending, once there is one.
    fn carry_out(&mut self, action: Action) -> io::Result<Option<Ending>> {
        match action {
            Action::Start { rank } => {
                if let Err(error) = self.start(rank) {
                    self.machine.on_exit(
                        self.clock.read(),
                        rank,
                        &format!("cannot be started ({error})"),
                    );
                }
            }
            Action::Kill { rank } => {
                self.site.ranks.kill(rank);
                self.cluster.iter_mut().try_for_each(|cluster| cluster.kill(rank))?;
                lock(&self.staff.recorder.board).remove(rank);
            }
            Action::Send { rank, command } => {
                self.prepare_for(&command)?;
                self.send(rank, command.clone())?;
                self.dealt.entry(rank).or_default().note(command);
            }
            Action::Record(event) => self.record(event),
            Action::Save { .. } if self.staff.args.dry_run => {}
            Action::Save { snapshot, occasion } => {
                self.hear_own_reads();
                let copy = self.site.copies[&snapshot.id].clone();
                self.staff.saver.save(Save { snapshot: *snapshot, occasion, copy });
            }
            Action::End(ending) => {
                return Ok(Some(self.fatal.take().map_or(ending, Ending::Failed)));
            }
        }
        Ok(None)
    }

    fn start(&mut self, rank: usize) -> io::Result<()> {
        if let Some(cluster) = self.cluster.as_mut().filter(|_| !self.site.has(rank)) {
            return cluster.start(rank);
        }
        let (pid, office) = self.site.start(rank)?;
        self.note_start(rank, pid, Desks::Here(office), self.cluster.is_some().then_some(0));
        Ok(())
    }

    fn note_start(&self, rank: usize, pid: Option<u32>, desks: Desks, node: Option<usize>) {
        let (recorder, event) = (self.staff.recorder, Record::event("rank_started"));
        lock(&recorder.board).add(rank, pid, desks);
        recorder.log(&event.with("rank", rank).with("pid", pid).with_known("node", node));
    }

    fn send(&mut self, rank: usize, command: Command) -> io::Result<()> {
        let Some(cluster) = &mut self.cluster else { return self.site.send(rank, command, None) };
        if self.site.has(rank) {
            // This machine has the first seats, and the first calls nobody.
            let seating = cluster.seating(&command).map(|it| (it, Ipv4Addr::LOCALHOST.into()));
            return self.site.send(rank, command, seating);
        }
        let copy = command.state().map(|id| self.site.copy(id)).transpose()?;
        cluster.send(rank, command, copy)
    }

    fn record(&mut self, event: Event) {
        use FaultKind::{RankExit, RankSilent, RankStall, Startup};
        let recorder = self.staff.recorder;
        let Event::Fault { mut fault, struck, ends_run } = event else {
            if let Event::Evaluated { evaluation, .. } = &event {
                self.check_metrics(evaluation);
            }
            return recorder.record(&event);
        };
        let mut loads = Vec::new();
        if let Some(rank) =
            fault.rank.filter(|_| matches!(fault.kind, RankExit | RankSilent | RankStall | Startup))
        {
            let held = lock(&recorder.board).samples_held_by(rank);
            held.iter().for_each(|&id| _ = self.staff.namer.name(id, NAMING));
            let phase = lock(&recorder.board).phase_of(rank);
            fault.message.extend(phase.map(|phase| format!("; it was {phase}")));
            fault.notes.splice(..0, lock(&recorder.board).last_seen(rank));
            let (dealt, key) = (self.dealt.get(&rank), self.staff.run.blueprint.key);
            loads.extend(held.into_iter().filter_map(|id| dealt?.load_with(key, id)));
        }
        let call = if loads.is_empty() {
            // A replay is on the CPU, and could not show how a GPU differs from it.
            struck.filter(|_| fault.kind != FaultKind::Mismatch).map(Call::Work)
        } else {
            Some(Call::Lost { loads, struck })
        };
        fault.call = fault.call.take().or_else(|| call?.encode());
        let fault = recorder.fault(fault, ends_run);
        self.fatal = self.fatal.take().or(ends_run.then_some(fault));
    }

    fn name_sample_of(&self, fault: &mut Fault) {
        let asked = || self.staff.namer.name(fault.set.zip(fault.index)?, NAMING);
        fault.sample = fault.sample.clone().or_else(asked);
    }

    fn check_metrics(&mut self, evaluation: &Evaluation) {
        let known = || evaluation.figures.iter().map(|figure| figure.name.as_str());
        for metric in
            self.unchecked_metrics.drain(..).filter(|metric| known().all(|name| name != metric))
        {
            let advice = nearest(&metric, known()).map(|near| format!("; did you mean `{near}`?"));
            let message = format!(
                "checkpoint.best: there is no metric `{metric}`{}",
                advice.unwrap_or_default()
            );
            tracing::warn!("{}", printable(&message));
        }
    }

    /// The supervisor is out of memory or descriptors. It can still save what it holds.
    fn salvage(&mut self, error: io::Error) -> Ending {
        let snapshot = self.machine.verified().clone();
        let copy = self.site.copies[&snapshot.id].clone();
        self.staff.saver.save(Save { snapshot, occasion: Occasion::Latest, copy });
        Ending::Failed(self.staff.recorder.fault(cannot_go_on(error), true))
    }

    /// Completes the summary, and writes the weights of a finished run.
    fn conclude(&self, ending: Ending) -> Ending {
        self.share_verified();
        let (Staff { recorder, run, args, .. }, snapshot) = (self.staff, self.machine.verified());
        let write_weights = || {
            let bytes = verified_bytes(&self.site.copies[&snapshot.id], snapshot)?;
            let file = encode_weights(&run.image, &bytes).map_err(cannot_go_on)?;
            recorder.persist(|| recorder.folder.write_weights(&file))
        };
        let hash = (ending == Ending::Finished && !args.dry_run).then(write_weights).transpose();
        let mut account = lock(&recorder.account);
        let summary = &mut account.summary;
        summary.steps = snapshot.standing.step;
        summary.skipped_samples =
            self.machine.set_aside().samples.iter().map(|it| it.name.clone()).collect();
        summary.skipped_steps.clone_from(&snapshot.mark.skipped_steps);
        summary.weights_sha256 = hash.clone().ok().flatten();
        recorder.overrule(ending, hash.err())
    }
}

async fn next(cluster: &mut Option<&mut Cluster>) -> Heard {
    match cluster {
        Some(cluster) => cluster.next().await,
        None => std::future::pending().await,
    }
}

pub fn cannot_go_on(error: impl std::fmt::Display) -> Fault {
    let fault = Fault::new(FaultKind::Io, format_args!("the supervisor cannot go on: {error}"));
    match getrlimit(Resource::Fsize).current {
        Some(bytes) => {
            fault.noting(format_args!("`ulimit -f` holds shared memory too, to {bytes} bytes."))
        }
        None => fault,
    }
}
