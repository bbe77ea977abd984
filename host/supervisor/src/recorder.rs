//! Tells the run folder and the terminal what has happened. Any thread may use it.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use trainer_base::logging::Line;
use trainer_base::profile::Profile;
use trainer_base::text::{counted, printable, shell_word};
use trainer_base::{Fault, FaultKind, lock, profile};
use trainer_checkpoint::{EventLog, Metrics, Origin, RunFolder, Status, StoreError, Summary};
use trainer_control::{BadSample, EVALUATION_SET, Ending, Notice};
use trainer_core::Evaluation;
use trainer_executor::{DATA_KEYS, ReplayRecord, RunSpec, confusion};
use trainer_sandbox::Note;
use trainer_setup::preflight::Run;
use trainer_setup::python;
use trainer_telemetry::event::{Eval, FaultReport, Place, Step};
use trainer_telemetry::{
    Console, Event, EventWriter, ReportOptions, Reporter, SummaryBuilder, UsageTracker,
    confusion_matrix,
};

use crate::announce;
use crate::args::TrainArgs;
use crate::job_status::JobStatus;
use crate::retries::Retries;

pub struct Recorder {
    pub folder: Arc<RunFolder>,
    pub job_status: Arc<Mutex<JobStatus>>,
    pub summary_builder: Mutex<SummaryBuilder>,
    pub reporter: Arc<Reporter>,
    event_writer: Arc<EventWriter>,
    usage_tracker: Mutex<UsageTracker>,
    console: Console,
    /// `None` in a dry run, which leaves nothing to replay.
    origin: Option<Origin>,
    classes: Vec<String>,
    /// The number of the latest fault.
    faults: AtomicU64,
    retries: Retries,
}

impl Recorder {
    pub fn start(
        (folder, log): (RunFolder, EventLog),
        console: Console,
        job_status: JobStatus,
        summary_builder: SummaryBuilder,
        origin: Origin,
        (run, args): (&Run, &TrainArgs),
    ) -> io::Result<Self> {
        let (folder, RunSpec { limits, network, .. }) = (Arc::new(folder), &run.run_spec);
        let reporter = Reporter::start(ReportOptions {
            folder: folder.clone(),
            earlier_bytes: log.earlier_bytes,
            variables: run
                .state_layout
                .variables
                .iter()
                .filter(|it| !it.is_apart())
                .cloned()
                .collect(),
            trace_size: args.profile.then_some(limits.trace_size),
        })?;
        Ok(Self {
            event_writer: EventWriter::start(folder.clone(), log.file, limits.save)?,
            folder,
            job_status: Arc::new(job_status.into()),
            summary_builder: summary_builder.into(),
            reporter,
            usage_tracker: UsageTracker::new(run.run_spec.loader_threads).into(),
            console,
            origin: (!args.dry_run).then_some(origin),
            classes: confusion::classes(&network.data).unwrap_or_default().into(),
            faults: log.faults.into(),
            retries: Retries::new(limits.save),
        })
    }

    /// Hands an event to each of its readers. The report, TensorBoard and the trace follow the log.
    pub fn emit(&self, event: Event) {
        // No other event takes these locks, since a fault may come from the thread that holds one.
        if event.is_work() || matches!(event, Event::RolledBack { .. }) {
            lock(&self.summary_builder).add(&event);
            lock(&self.job_status).add_event(&event);
        }
        if let Event::Step(step) = &event {
            self.reporter.planned_steps.store(step.planned_steps, Relaxed);
        }
        self.console.show(&event);
        self.event_writer.log(event);
        for (rank, message) in self.console.take_warnings() {
            self.event_writer.log(Event::Warning { rank, message });
        }
    }

    pub fn failure(&self) -> Option<&Fault> {
        self.event_writer.failure.get()
    }

    pub fn relay(&self, rank: usize, line: Line) {
        self.console.relay(rank, line);
    }

    /// For every notice but a fault.
    pub fn record(&self, notice: Notice) {
        let event = match notice {
            Notice::Step(step) => Event::Step(step_event(step)),
            Notice::Evaluated { evaluation, samples, skipped, confusion } => {
                let Evaluation { step, epoch, figures } = evaluation;
                if !confusion.is_empty() {
                    self.emit(Event::Confusion(confusion_matrix(step, &confusion, &self.classes)));
                }
                Event::Eval(Eval { step, epoch, samples, skipped, metrics: Metrics::new(&figures) })
            }
            Notice::Scored { samples } => Event::Scored { samples },
            Notice::Revised { length } => Event::Revised { samples: length },
            Notice::SampleSkipped(BadSample { set, index, name }) => {
                Event::SampleSkipped { data: DATA_KEYS[set].into(), sample: name, index }
            }
            Notice::StoppedEarly { metric, evaluations } => {
                let (count, metric) =
                    (counted(evaluations, "evaluation", "evaluations"), printable(&metric));
                return tracing::info!("stopping early: {count} without a better `{metric}`");
            }
            Notice::Joined { rank } => Event::RankJoined { rank },
            Notice::Recovered => Event::Recovered(Place {
                step: Some(lock(&self.job_status).step),
                ..Place::default()
            }),
            Notice::RolledBack { step } => Event::RolledBack { step },
            Notice::Warning { rank, message } => Event::Warning { rank: Some(rank), message },
            Notice::Fault { .. } => return,
        };
        self.emit(event);
        if lock(&self.usage_tracker).is_due() {
            self.record_usage();
        }
    }

    /// The supervisor has no rank.
    pub fn add_profile(&self, rank: Option<usize>, profile: Profile) {
        lock(&self.usage_tracker).add(rank, &profile);
        self.reporter.show_spans(rank, profile.spans);
    }

    fn record_usage(&self) {
        self.add_profile(None, profile::take());
        let status = lock(&self.job_status);
        let (usage, advice) =
            lock(&self.usage_tracker).close(status.step, |it| status.memory_of(it));
        drop(status);
        self.emit(Event::Usage(usage));
        advice.into_iter().for_each(|message| self.emit(Event::Warning { rank: None, message }));
    }

    /// Tries a write to the run folder until it succeeds or `limits.save` is up.
    pub fn persist<T>(&self, write: impl FnMut() -> Result<T, StoreError>) -> Result<T, Fault> {
        let on_recovery = || self.emit(Event::Recovered(Place::default()));
        self.retries.run(write, |fault| _ = self.fault(fault, false), on_recovery)
    }

    /// Numbers a fault, logs it, and keeps its call. Gives it back as it should be shown; one that
    /// ends the run is shown last of all.
    pub fn fault(&self, mut fault: Fault, ends_run: bool) -> Fault {
        let (number, call) = (self.faults.fetch_add(1, Relaxed) + 1, fault.call.take());
        if fault.set == Some(EVALUATION_SET) {
            fault.notes.insert(0, "in evaluation, on data.eval".into());
        }
        let replay_record =
            call.and_then(|call| ReplayRecord::encode(self.origin.as_ref()?, &fault, &call));
        lock(&self.usage_tracker).disturb();
        // A lost rank's work is suspect only if it keeps killing ranks.
        let is_suspect = ends_run || fault.plugin.is_some() || fault.kind == FaultKind::NonFinite;
        if replay_record.is_some() && is_suspect {
            let run = shell_word(&self.folder.path().to_string_lossy());
            let flag = if python::is_allowed() { " --allow-python" } else { "" };
            fault = fault
                .noting(format_args!("Reproduce: trainer replay {run} --fault {number}{flag}"));
        }
        let data = fault.set.and_then(|set| DATA_KEYS.get(set));
        self.event_writer.keep_replay_record(number, replay_record);
        self.emit(Event::Fault(FaultReport::new(number, &fault, data.copied(), ends_run)));
        fault
    }

    pub fn note(&self, note: Note) {
        match note {
            Note::Failed(fault) => {
                _ = self.fault(fault.noting("It is retried in a fresh instance."), false)
            }
            Note::Recovered(fault) => self.emit(Event::Recovered(Place::of(&fault))),
        }
    }

    /// Makes a fault the ending, unless an earlier one is.
    pub fn overrule(&self, ending: Ending, fault: Option<Fault>) -> Ending {
        match (ending, fault) {
            (ending, None) => ending,
            (Ending::Failed(first), Some(fault)) => {
                Ending::Failed(if first.message == fault.message {
                    first
                } else {
                    first.noting(self.fault(fault, true).message.clone())
                })
            }
            (_, Some(fault)) => Ending::Failed(self.fault(fault, true)),
        }
    }

    /// Writes the summary. A run whose summary cannot be written has failed, however it went.
    pub fn close(&self, ending: Ending) -> Ending {
        let written = self.persist(|| self.folder.write_summary(&self.summary(&ending)));
        let ending = self.overrule(ending, written.err());
        self.record_usage();
        let Summary { status, steps, .. } = self.summary(&ending);
        self.emit(Event::Ended { status, step: steps });
        self.event_writer.close();
        self.reporter.close();
        let ending = self.overrule(ending, self.failure().cloned());
        match ending {
            Ending::Failed(_) if self.failure().is_some() => {
                _ = self.folder.write_summary(&self.summary(&ending))
            }
            Ending::Failed(_) => {}
            _ if self.origin.is_none() => announce::end_of_dry_run(&self.summary(&ending)),
            _ => announce::end(&self.summary(&ending), self.folder.path()),
        }
        ending
    }

    fn summary(&self, ending: &Ending) -> Summary {
        let mut summary = lock(&self.summary_builder).summary.clone();
        summary.status = match ending {
            Ending::Finished => Status::Finished,
            Ending::Stopped => Status::Stopped,
            Ending::Failed(_) => Status::Failed,
        };
        summary.weights_sha256.take_if(|_| *ending != Ending::Finished);
        summary
    }
}

fn step_event(done: trainer_control::Step) -> Step {
    let measured = |value| (!done.skipped).then_some(value);
    Step {
        step: done.step,
        epoch: done.epoch,
        loss: measured(done.loss),
        lr: done.rates.first().copied(),
        group_lr: done.rates.iter().skip(1).copied().collect(),
        decays: done.decays,
        samples: done.samples,
        gradient_norm: measured(done.gradient_norm),
        skipped: done.skipped,
        metrics: Metrics::new(&done.figures),
        planned_steps: done.planned_steps,
        computed: done.computed,
    }
}
