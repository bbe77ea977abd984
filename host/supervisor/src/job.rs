//! The supervisor's entry point: check the run, claim the folder, train, and exit.

use std::io;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use tempfile::TempDir;
use trainer_base::command::{BAD_INPUT, FAULT};
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::text::printable;
use trainer_base::thread_status::StatusTable;
use trainer_base::{
    ConfigError, Fault, FaultKind, command, lock, logging, profile, shutdown, watch,
};
use trainer_checkpoint::{EventLog, Origin, RunDescription, RunFolder, RunView};
use trainer_config::hyperparameters;
use trainer_control::{Ending, Schedule};
use trainer_setup::identity::Identity;
use trainer_setup::memory::Ranks;
use trainer_setup::preflight::Run;
use trainer_setup::{
    KeptFiles, Resolved, datasets, hardware, intent, micro_batch, preflight, ulimits,
};
use trainer_telemetry::event::Started;
use trainer_telemetry::{Console, Event, SummaryBuilder};

use crate::args::TrainArgs;
use crate::checkpoint_writer::CheckpointWriter;
use crate::cluster::{Cluster, ExitReason, Fingerprint, Launch, agent};
use crate::control_plugins::SupervisorPlugins;
use crate::digest_log::DigestLog;
use crate::driver::{Context, cannot_go_on};
use crate::folder_claim::{FolderClaim, refuse};
use crate::job_status::{CHECKPOINT_THREAD, CONTROL_THREAD, JobStatus, StatusWriter};
use crate::parent::Parent;
use crate::recorder::Recorder;
use crate::resume::ResumePoint;
use crate::sample_names::SampleNames;
use crate::{announce, driver, parent, resume, signals};

/// Set once the run folder is taken, for the watchdog to close the run with, and `limits.io`.
type Opened = Arc<OnceLock<(Arc<Recorder>, Arc<CheckpointWriter>, Time)>>;

/// A run that has passed its checks, and holds its folder.
struct Job {
    resolved: Resolved,
    run: Run,
    resume_point: ResumePoint,
    folder: (RunFolder, EventLog, DigestLog),
    kept: Arc<KeptFiles>,
    origin: Origin,
    config: toml::Table,
    /// The folder of a dry run.
    scratch: Option<TempDir>,
}

pub fn main(args: TrainArgs) -> ExitCode {
    signals::catch();
    trainer_base::tuning::run_as_batch_work();
    let started = ulimits::check_least()
        .and_then(|()| Console::start().map_err(|error| ulimits::no_thread(&error)));
    let console = match started {
        Ok(console) => console,
        Err(error) => return command::exit_with(Err(error)),
    };
    let sink = console.clone();
    logging::start(move |line| sink.print(line));

    let opened = Opened::default();
    let (stuck_console, stuck_run) = (console.clone(), opened.clone());
    let watchdog = watch::start_watchdog(move |fault| abandon(fault, &stuck_console, &stuck_run));
    let mut cluster = None;
    let ended = watchdog
        .map_err(|error| ulimits::no_thread(&error))
        .and_then(|()| take_part(args, &mut cluster, &console, &opened));
    let exit_reason = ended.unwrap_or_else(|error| ExitReason::Refused(error.to_string()));

    let (status, error) = match &exit_reason {
        ExitReason::Finished => (0, None),
        ExitReason::Stopped { signal } => (128 + signal, None),
        ExitReason::Failed(report) => (FAULT, Some(report.clone())),
        ExitReason::Refused(report) => (BAD_INPUT, Some(report.clone())),
    };
    console.close(error);
    // Last of all, since a launcher kills every task once one has ended badly.
    match cluster {
        Some(cluster) if opened.get().is_none() && status == 0 => cluster.turn_away(&exit_reason),
        Some(cluster) => cluster.close(&exit_reason.for_agents()),
        None => {}
    }
    ExitCode::from(status)
}

/// Trains alone, or coordinates `cluster`, or serves the machine that does.
fn take_part(
    mut args: TrainArgs,
    cluster: &mut Option<Cluster>,
    console: &Console,
    opened: &Opened,
) -> Result<ExitReason, ConfigError> {
    let launch = Launch::find(&args.machines)?;
    args.compute.tasks = launch.as_ref().map(|it| it.tasks).unwrap_or_default();
    let ((source, config), kept) = (parent::load_config(&mut args)?, Arc::default());
    if launch.is_some() && config.data.train.rescan {
        let why = "machines could find different files, so this needs a run on one machine";
        return Err(source.refuse("data.train.rescan", why));
    }
    let (agent_of, own) = match launch {
        Some(launch) if launch.node > 0 => (Some(launch), None),
        other => (None, other),
    };
    *cluster =
        own.map(|launch| Cluster::open(launch, args.compute.ranks, config.limits)).transpose()?;
    let mut resolved = Resolved::new(source, config, &args.plugins, &kept)?;
    resolved.library.digests = Some(Arc::default());
    if let Some(launch) = agent_of {
        // Where it can see the run folder, it learns from there of samples that have been fixed.
        let folder = RunView::new(&args.out(), &resolved.config.limits);
        let earlier = Identity::of_newest_checkpoint(&folder).ok().filter(|_| !args.overwrite);
        let mut earlier = earlier.unwrap_or_default();
        // Its ranks take the coordinator's types, so nothing is downloaded to learn them.
        let (saved, weights) = (folder.frozen_types(), resolved.weights());
        let begun = folder.described().filter(|_| earlier.is_recorded);
        begun.into_iter().for_each(|it| _ = resolved.preparation.set(it.preparation));
        if !saved.is_empty() || weights.is_some_and(|it| resolved.local_path(&it).is_none()) {
            _ = resolved.stored_types.set(saved);
        }
        let run = check(&args, &resolved, &mut earlier, Some(launch.nodes))?;
        let fingerprint = Fingerprint::take(&resolved, &run, run.digests.take_unsent())?;
        signals::stop_gently();
        return Ok(agent::serve(&run, &args, &launch, &fingerprint));
    }

    let Some(job) = prepare(&args, resolved, kept, cluster.as_mut())? else {
        return Ok(ExitReason::Finished);
    };
    let ending = train(job, &args, cluster.as_mut(), console, opened);
    Ok(match ending.unwrap_or_else(|error| Ending::Failed(cannot_go_on(error))) {
        Ending::Finished => ExitReason::Finished,
        Ending::Stopped => ExitReason::Stopped { signal: watch::stop_signal().unwrap_or_default() },
        Ending::Failed(fault) => ExitReason::Failed(fault.to_string()),
    })
}

fn check(
    args: &TrainArgs,
    resolved: &Resolved,
    earlier: &mut Identity,
    nodes: Option<usize>,
) -> Result<Run, ConfigError> {
    let (config, here) = (&resolved.config, args.compute.ranks);
    let hardware = hardware::choose(&args.compute, config, nodes.is_none())?;
    let ranks = Ranks { here, in_all: here * nodes.unwrap_or(1) };
    let loader_threads =
        config.loader.threads.unwrap_or_else(|| args.compute.default_loader_threads(&hardware));
    let run = preflight::check(resolved, earlier, loader_threads, (hardware, ranks))?;
    ulimits::check(&run, &args.compute).map(|()| run)
}

/// `None` if there is nothing left to do.
fn prepare(
    args: &TrainArgs,
    mut resolved: Resolved,
    kept: Arc<KeptFiles>,
    cluster: Option<&mut Cluster>,
) -> Result<Option<Job>, ConfigError> {
    let mut claim = FolderClaim::new(args, &mut resolved)?;
    let finished = claim.finished()?.filter(|_| claim.differences.in_settings().is_empty());
    let has_begun = claim.saved_step > 0 || finished.is_some();
    let parent =
        if has_begun { None } else { Parent::open(&mut resolved, &claim.config, &args.out())? };
    let mut identity = match &parent {
        Some(parent) => parent.identity(&resolved)?,
        None => claim.identity(&resolved, finished.is_some())?,
    };
    claim.earlier().filter(|_| has_begun).inspect(|folder| resolved.go_on_in(folder));
    resolved.library.digests.iter().for_each(|digests| identity.copy_into(digests));
    if let Some(summary) = finished {
        claim.check_data(&resolved, &datasets::data_fingerprints(&resolved, &mut identity)?)?;
        let out = printable(&args.out().to_string_lossy());
        if args.dry_run {
            tracing::info!(
                "{out} is finished already, so no step is left to try; with --overwrite a dry run starts afresh, and still changes nothing"
            );
            return Ok(None);
        }
        tracing::info!("{out} is finished already; pass --overwrite to train again");
        announce::end(&summary, &args.out());
        return Ok(None);
    }
    let mut run =
        check(args, &resolved, &mut identity, cluster.as_ref().map(|it| it.launch.nodes))?;
    claim.check_data(&resolved, &run.data)?;
    let [from, to] =
        [resolved.config.train.batching(), run.schedule.batching].map(|it| it.micro_batch);
    if to != from {
        tracing::info!("train.micro_batch is {to}, since {from} would not fit the GPU");
        resolved.config.train.default_micro_batch = Some(to);
        (claim.config, claim.fitted_micro_batch) = (resolved.stored_form()?, NonZeroUsize::new(to));
    } else if cluster.is_none() {
        micro_batch::suggest_larger(&resolved, &run.run_spec, args.compute.ranks);
    }
    if let Some(cluster) = cluster {
        cluster.fingerprint = Fingerprint::take(&resolved, &run, Vec::new())?;
        cluster.state_bytes = run.state_layout.bytes;
    }
    let resume_point = match &parent {
        Some(parent) => {
            parent.resume_point(&resolved, &run, &identity.removed, &mut claim.lineage)?
        }
        None => resume::find(&resolved, &run, &claim, &identity.removed)?,
    };
    // A resumed run has already trained with these settings, so it is too late to refuse them.
    let has_changes = claim.lineage.as_ref().is_some_and(|it| !it.changes.is_empty());
    if resume_point.resumed_from.is_none() || parent.is_some() && has_changes {
        intent::check(&resolved, &run)?;
    }
    intent::check_best(&resolved, &run)?;
    signals::stop_gently();
    let scratch = args.dry_run.then(|| claim.move_to_scratch()).transpose()?;
    if args.dry_run {
        tracing::info!("this is a dry run, of one step and one batch of evaluation");
        let Schedule { cut_short_at, eval_length, batching, limits, .. } = &mut run.schedule;
        limits.bad_steps = 0;
        *cut_short_at = Some(resume_point.train_state.cursor.step + 1);
        *eval_length = (batching.batch as u64).min(*eval_length);
    }
    let plugins = args.plugins.iter().map(std::path::absolute).collect::<Result<_, _>>();
    let plugins = plugins.map_err(|error| ConfigError::new("--plugins", error))?;
    let (origin, config) =
        (Origin { base: resolved.source.base.clone(), plugins }, claim.config.clone());
    let fitted_micro_batch = claim.fitted_micro_batch;
    let description = RunDescription {
        origin: origin.as_text(),
        dataset: run.raw.clone(),
        transformed: run.run_spec.network.data.clone(),
        first_inputs: run.run_spec.network.first_inputs.clone(),
        fitted_micro_batch,
        train_path: resolved
            .config
            .data
            .train
            .options
            .get("path")
            .and_then(|it| Some(it.as_str()?.into())),
        preparation: run.preparation.clone(),
        lora: run.adaptation(),
        parent: claim.lineage.take().filter(|_| resolved.config.from.is_some()),
    };
    let folder = claim.take(&description, identity)?;
    for (name, wasm) in resolved.own_plugins.drain() {
        folder.0.write_plugin_copy(&name, &wasm).map_err(refuse)?;
    }
    Ok(Some(Job { resolved, run, resume_point, folder, kept, origin, config, scratch }))
}

fn train(
    job: Job,
    args: &TrainArgs,
    cluster: Option<&mut Cluster>,
    console: &Console,
    opened: &Opened,
) -> io::Result<Ending> {
    let Job { resolved, run, resume_point, folder, kept, origin, config, scratch: _scratch } = job;
    let (folder, events, digest_log) = folder;
    let started =
        announce::start(&run, &args.compute, cluster.as_ref().map_or(1, |it| it.launch.nodes));
    let hyperparameters = hyperparameters(&config);
    if args.profile {
        profile::start_tracing();
    }
    let status_table = StatusTable::open(StatusTable::allocate(CHECKPOINT_THREAD + 1)?)?;
    status_table.register(CONTROL_THREAD);

    let (config, step) = (&resolved.config, resume_point.train_state.cursor.step);
    let sample_names = SampleNames::start(run.sources.clone())?;
    let (job_status, summary_builder) = (
        JobStatus::new(status_table.clone(), sample_names.clone(), step),
        SummaryBuilder::new(args.compute.ranks, &resume_point.train_state),
    );
    let recorder = Recorder::start(
        (folder, events),
        console.clone(),
        job_status,
        summary_builder,
        origin,
        (&run, args),
    )?;
    let recorder = &Arc::new(recorder);
    recorder.emit(Event::Started(Started { hyperparameters, step, ..started }));
    let status_writer = StatusWriter::start(recorder.job_status.clone(), recorder.folder.clone())?;
    if let Some(path) = &resume_point.resumed_from {
        let path = path.to_string_lossy();
        tracing::info!("resuming after step {step}, from {}", printable(&path));
        recorder.emit(Event::Resumed { step, path: path.into() });
    }

    let checkpoint_writer = CheckpointWriter::start(
        recorder.clone(),
        kept.clone(),
        digest_log,
        (&resolved, &run, &resume_point),
        status_table,
    )?;
    opened.get_or_init(|| (recorder.clone(), checkpoint_writer.clone(), config.limits.io));
    let retry_recorder = recorder.clone();
    let plugins = SupervisorPlugins::new(&resolved, &run, move |note| retry_recorder.note(note))
        .leading(sample_names.clone());
    let context = Context {
        resolved: &resolved,
        run: &run,
        args,
        recorder,
        checkpoint_writer: &checkpoint_writer,
        kept: &kept,
        sample_names: &sample_names,
    };
    let ending = driver::drive(context, plugins, resume_point, cluster)
        .unwrap_or_else(|error| Ending::Failed(recorder.fault(cannot_go_on(error), true)));
    checkpoint_writer.close(ending != Ending::Finished);
    let ending =
        recorder.close(recorder.overrule(ending, checkpoint_writer.failure.get().cloned()));
    status_writer.close();
    Ok(ending)
}

/// A file call of this process will not return, or a thread has panicked. The ranks die with it.
fn abandon(fault: Fault, console: &Console, opened: &Opened) {
    let is_bad_input = opened.get().is_none() && fault.kind != FaultKind::Panic;
    let report = fault.to_string();
    // On threads of their own, as the run folder may be the very thing that is stuck.
    if let Some((recorder, checkpoint_writer, timeout)) = opened.get().cloned() {
        let (fault, saving_recorder) = (recorder.fault(fault, true), recorder.clone());
        shutdown::briefly("a last checkpoint", timeout, move || {
            checkpoint_writer
                .save_reserve()
                .inspect(|&step| lock(&saving_recorder.summary_builder).summary.steps = step);
        });
        shutdown::briefly("the run folder", Time(SHUTDOWN), move || {
            _ = recorder.close(Ending::Failed(fault))
        });
    }
    console.close(Some(report));
    std::process::exit(if is_bad_input { BAD_INPUT } else { FAULT }.into());
}
