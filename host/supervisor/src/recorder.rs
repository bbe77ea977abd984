//! Tells the run folder and the terminal what has happened. Any thread may use it.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use trainer_base::logging::Line;
use trainer_base::profile::Profile;
use trainer_base::text::{printable, shell_word};
use trainer_base::watch::lock;
use trainer_base::{Fault, FaultKind, profile};
use trainer_checkpoint::{EventLog, Origin, Record, RunFolder, Status, Summary};
use trainer_control::{EVALUATION_SET, Ending, Notice, Step};
use trainer_core::Evaluation;
use trainer_executor::{DATA_KEYS, ReplayRecord, RunSpec, confusion};
use trainer_sandbox::Note;
use trainer_setup::preflight::Run;
use trainer_telemetry::{
    Console, EventWriter, ProgressMeter, ReportOptions, Reporter, SummaryBuilder, UsageTracker,
    format_metric, with_evaluation,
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
    progress_meter: Mutex<ProgressMeter>,
    usage_tracker: Mutex<UsageTracker>,
    console: Console,
    /// `None` in a dry run, which leaves nothing to replay.
    origin: Option<Origin>,
    classes: Vec<String>,
    /// The number of the latest fault.
    faults: AtomicU64,
    pub retries: Retries,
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
            variables: run.image.variables.clone(),
            trace_size: args.profile.then_some(limits.trace_size),
        })?;
        Ok(Self {
            event_writer: EventWriter::start(folder.clone(), log.file, limits.save)?,
            folder,
            job_status: Arc::new(job_status.into()),
            summary_builder: summary_builder.into(),
            reporter,
            progress_meter: Mutex::default(),
            usage_tracker: UsageTracker::new(run.run_spec.loader_threads).into(),
            console,
            origin: (!args.dry_run).then_some(origin),
            classes: confusion::classes(&network.data).unwrap_or_default().into(),
            faults: log.faults.into(),
            retries: Retries::new(limits.save),
        })
    }

    pub fn log(&self, record: &Record) {
        self.event_writer.log(record);
        for (rank, message) in self.console.take_warnings() {
            self.event_writer
                .log(&Record::event("warning").with_known("rank", rank).with("message", message));
        }
    }

    pub fn failure(&self) -> Option<&Fault> {
        self.event_writer.failure.get()
    }

    pub fn relay(&self, rank: usize, line: Line) {
        self.console.relay(rank, line);
    }

    /// For every event but a fault.
    pub fn record(&self, event: &Notice) {
        lock(&self.summary_builder).add(event);
        self.log(&match event {
            Notice::Step(step) => self.show_step(step),
            Notice::Evaluated { evaluation, samples, skipped, confusion } => {
                let step = evaluation.step;
                if !confusion.is_empty() {
                    self.log(&confusion::record(step, confusion, &self.classes));
                }
                self.show_evaluation(evaluation, *skipped);
                let record =
                    Record::event("eval").with("step", step).with("epoch", evaluation.epoch);
                with_evaluation(record, evaluation, *samples, *skipped)
            }
            Notice::Scored { samples } => Record::event("scored").with("samples", samples),
            Notice::Revised { length } => Record::event("revised").with("samples", length),
            Notice::SampleSkipped(sample) => {
                let record = Record::event("set_aside").with("data", DATA_KEYS[sample.set]);
                record.with("sample", &sample.name).with("index", sample.index)
            }
            Notice::Joined { rank } => Record::event("rank_joined").with("rank", rank),
            Notice::Recovered => {
                Record::event("recovered").with("step", lock(&self.job_status).step)
            }
            Notice::RolledBack { step } => {
                lock(&self.job_status).step = *step;
                self.console.warn_of_event(format!(
                    "the run goes back to step {step}, the last verified state"
                ));
                Record::event("rolled_back").with("step", step)
            }
            Notice::Warning { rank, message } => {
                self.console.warn_of_event(format!("rank {rank}: {}", printable(message)));
                Record::event("warning").with("rank", rank).with("message", message)
            }
            Notice::Fault { .. } => return,
        });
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
        let job_status = lock(&self.job_status);
        let (usage, advice) =
            lock(&self.usage_tracker).close(job_status.step, |it| job_status.memory_of(it));
        self.log(&usage);
        if let Some(message) = advice {
            self.console.warn_of_event(printable(&message));
            self.log(&Record::event("warning").with("message", message));
        }
    }

    fn show_evaluation(&self, Evaluation { step, figures, .. }: &Evaluation, skipped: u64) {
        let shown =
            figures.iter().map(|it| format!("{} {}", printable(&it.name), format_metric(it.value)));
        let mut shown: Vec<_> = shown.collect();
        shown.extend((skipped > 0).then(|| format!("without {skipped} set aside")));
        tracing::info!("eval at step {step}: {}", shown.join(", "));
        self.console.pin_evaluation([vec!["last eval:".into()], shown].concat());
    }

    fn show_step(&self, done: &Step) -> Record {
        let Step { step, planned_steps, epoch, loss, .. } = *done;
        lock(&self.progress_meter).count(done).into_iter().for_each(|it| self.console.advance(it));
        let mut job_status = lock(&self.job_status);
        (job_status.step, job_status.planned_steps) = (step, Some(planned_steps));
        Record::event("step")
            .with("step", step)
            .with("epoch", epoch)
            .with("loss", loss)
            .with("lr", done.rates.first())
            .with_known("group_lr", done.rates.get(1..).filter(|rates| !rates.is_empty()))
            .with("samples", done.samples)
            .with("gradient_norm", done.gradient_norm)
            .with_known("skipped", done.skipped.then_some(true))
            .with_figures(&done.figures)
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
        // The work that a lost rank had in hand is suspect only if it keeps losing them.
        let is_suspect = ends_run || fault.plugin.is_some() || fault.kind == FaultKind::NonFinite;
        if replay_record.is_some() && is_suspect {
            let run = shell_word(&self.folder.path().to_string_lossy());
            fault = fault.noting(format_args!("Reproduce: trainer replay {run} --fault {number}"));
        }
        let data = fault.set.and_then(|set| DATA_KEYS.get(set));
        self.event_writer.keep_replay_record(number, replay_record);
        self.log(
            &Record::fault(number, &fault).with_known("data", data).with("ends_run", ends_run),
        );
        if !ends_run {
            self.console.warn_of_event(fault.to_string());
        }
        fault
    }

    pub fn note(&self, note: Note) {
        match note {
            Note::Failed(fault) => {
                _ = self.fault(fault.noting("It is tried again in a fresh instance."), false)
            }
            Note::Recovered(fault) => self.log(&Record::event("recovered").with_place_of(&fault)),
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

    /// Writes the summary. A run that cannot be written down has failed, however it went.
    pub fn close(&self, ending: Ending) -> Ending {
        let written = self.persist(|| self.folder.write_summary(&self.summary(&ending)));
        let ending = self.overrule(ending, written.err());
        self.record_usage();
        let Summary { status, steps, .. } = self.summary(&ending);
        self.log(&Record::event("ended").with("status", status).with("step", steps));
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
