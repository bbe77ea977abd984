//! The process that the user starts. It checks the run, starts the ranks, drives the control
//! machine, and writes the run folder.

use std::io;
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use tempfile::TempDir;
use trainer_base::command::{BAD_INPUT, FAULT};
use trainer_base::desk::Office;
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::text::printable;
use trainer_base::watch::lock;
use trainer_base::{Fault, FaultKind, Refusal, command, logging, shutdown, timesheet, watch};
use trainer_checkpoint::{EventLog, Origin, Record, RunDescription, RunFolder, RunView};
use trainer_config::{Source, hyperparameters};
use trainer_control::{Ending, Schedule};
use trainer_setup::identity::Identity;
use trainer_setup::preflight::Run;
use trainer_setup::{KeptFiles, Resolved, hardware, intent, preflight, ulimits};
use trainer_telemetry::{Account, Console};

use crate::args::TrainArgs;
use crate::checkpoint_writer::Saver;
use crate::cluster::{Cluster, Farewell, Fingerprint, Launch, agent};
use crate::control_plugins::Plugins;
use crate::digest_log::Ledger;
use crate::driver::{Staff, cannot_go_on};
use crate::folder_claim::Claim;
use crate::job_status::{Board, Bulletin, CONTROL_DESK, SAVER_DESK};
use crate::recorder::Recorder;
use crate::resume::Outset;
use crate::sample_names::Namer;
use crate::{announce, driver, resume, signals};

/// Set once the run folder is taken, for the watchdog to close the run with, and `limits.io`.
type Opened = Arc<OnceLock<(Arc<Recorder>, Arc<Saver>, Time)>>;

/// A run that has passed its checks, and holds its folder.
struct Job {
    resolved: Resolved,
    run: Run,
    outset: Outset,
    folder: (RunFolder, EventLog, Ledger),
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
        Err(refusal) => return command::exit_with(Err(refusal)),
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
    let farewell = ended.unwrap_or_else(|refusal| Farewell::Refused(refusal.to_string()));

    let (status, error) = match &farewell {
        Farewell::Finished => (0, None),
        Farewell::Stopped { signal } => (128 + signal, None),
        Farewell::Failed(report) => (FAULT, Some(report.clone())),
        Farewell::Refused(report) => (BAD_INPUT, Some(report.clone())),
    };
    console.close(error);
    // Last of all, since a launcher kills every task once one has ended badly.
    match cluster {
        Some(cluster) if opened.get().is_none() && status == 0 => cluster.turn_away(&farewell),
        Some(cluster) => cluster.close(&farewell.for_agents()),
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
) -> Result<Farewell, Refusal> {
    let launch = Launch::find(&args.machines)?;
    args.compute.tasks = launch.as_ref().map(|it| it.tasks).unwrap_or_default();
    let ((source, config), kept) = (Source::load(&args.config, &args.set)?, Arc::default());
    if launch.is_some() && config.data.train.rescan {
        let why = "machines would not find the same files, so this is for a run on one";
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
        // Where it can see the run folder, it learns from there of samples that have been repaired.
        let folder = RunView::new(&args.out(), &resolved.config.limits);
        let earlier = Identity::of_newest_checkpoint(&folder).ok().filter(|_| !args.overwrite);
        let mut earlier = earlier.unwrap_or_default();
        let run = check(&args, &resolved, &mut earlier, false)?;
        let fingerprint = Fingerprint::take(&resolved, &run, run.digests.take_news())?;
        signals::stop_gently();
        return Ok(agent::serve(&run, &args, &launch, &fingerprint));
    }

    let Some(job) = prepare(&args, resolved, kept, cluster.as_mut())? else {
        return Ok(Farewell::Finished);
    };
    let ending = train(job, &args, cluster.as_mut(), console, opened);
    Ok(match ending.unwrap_or_else(|error| Ending::Failed(cannot_go_on(error))) {
        Ending::Finished => Farewell::Finished,
        Ending::Stopped => Farewell::Stopped { signal: watch::stop_signal().unwrap_or_default() },
        Ending::Failed(fault) => Farewell::Failed(fault.to_string()),
    })
}

fn check(
    args: &TrainArgs,
    resolved: &Resolved,
    earlier: &mut Identity,
    is_alone: bool,
) -> Result<Run, Refusal> {
    let config = &resolved.config;
    let loader_threads =
        config.loader.threads.unwrap_or_else(|| args.compute.default_loader_threads());
    let hardware = hardware::choose(&args.compute, config, is_alone)?;
    let run = preflight::check(resolved, earlier, loader_threads, hardware)?;
    ulimits::check(&run, &args.compute).map(|()| run)
}

/// `None` if there is nothing left to do.
fn prepare(
    args: &TrainArgs,
    mut resolved: Resolved,
    kept: Arc<KeptFiles>,
    cluster: Option<&mut Cluster>,
) -> Result<Option<Job>, Refusal> {
    let mut claim = Claim::new(args, &mut resolved)?;
    let finished = claim.finished()?.filter(|_| claim.differences.in_settings().is_empty());
    let mut identity = claim.identity(&resolved, finished.is_some())?;
    resolved.library.digests.iter().for_each(|digests| identity.teach(digests));
    if let Some(summary) = finished {
        claim.check_data(&resolved, &preflight::data_prints(&resolved, &mut identity)?)?;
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
    let mut run = check(args, &resolved, &mut identity, cluster.is_none())?;
    claim.check_data(&resolved, &run.data)?;
    let [from, to] =
        [resolved.config.train.batching(), run.schedule.batching].map(|it| it.micro_batch);
    if to != from {
        tracing::info!("train.micro_batch is {to}, since {from} would not fit the GPU");
        resolved.config.train.default_micro_batch = Some(to);
        (claim.config, claim.fitted_micro_batch) = (resolved.stored_form()?, NonZeroUsize::new(to));
    }
    if let Some(cluster) = cluster {
        cluster.fingerprint = Fingerprint::take(&resolved, &run, Vec::new())?;
    }
    let outset = resume::find(&resolved, &run, &claim, &identity.removed)?;
    // What a run has been trained with cannot be corrected any more.
    if outset.resumed_from.is_none() {
        intent::check(&resolved, &run)?;
    }
    intent::check_best(&resolved, &run)?;
    signals::stop_gently();
    let scratch = args.dry_run.then(|| claim.move_to_scratch()).transpose()?;
    if args.dry_run {
        tracing::info!("this is a dry run, of one step and one batch of evaluation");
        let Schedule { cut_short_at, eval_length, batching, limits, .. } = &mut run.schedule;
        limits.bad_steps = 0;
        *cut_short_at = Some(outset.mark.cursor.step + 1);
        *eval_length = (batching.batch as u64).min(*eval_length);
    }
    let plugins = args.plugins.iter().map(std::path::absolute).collect::<Result<_, _>>();
    let plugins = plugins.map_err(|error| Refusal::new("--plugins", error))?;
    let (origin, config) =
        (Origin { base: resolved.source.base.clone(), plugins }, claim.config.clone());
    let fitted_micro_batch = claim.fitted_micro_batch;
    let description = RunDescription {
        origin: origin.as_text(),
        dataset: run.raw.clone(),
        transformed: run.blueprint.network.data.clone(),
        first_inputs: run.blueprint.network.first_inputs.clone(),
        fitted_micro_batch,
    };
    let folder = claim.take(&description, identity)?;
    Ok(Some(Job { resolved, run, outset, folder, kept, origin, config, scratch }))
}

fn train(
    job: Job,
    args: &TrainArgs,
    cluster: Option<&mut Cluster>,
    console: &Console,
    opened: &Opened,
) -> io::Result<Ending> {
    let Job { resolved, run, outset, folder, kept, origin, config, scratch: _scratch } = job;
    let (folder, events, ledger) = folder;
    let started =
        announce::start(&run, &args.compute, cluster.as_ref().map_or(1, |it| it.launch.nodes));
    let started = started.with("hyperparameters", hyperparameters(&config));
    if args.profile {
        timesheet::start_tracing();
    }
    let office = Office::open(Office::allocate(SAVER_DESK + 1)?)?;
    office.seat(CONTROL_DESK);

    let (config, step) = (&resolved.config, outset.mark.cursor.step);
    let namer = Namer::start(run.sources.clone())?;
    let (board, account) = (
        Board::new(office.clone(), namer.clone(), step),
        Account::new(args.compute.ranks, &outset.mark),
    );
    let recorder =
        Recorder::start((folder, events), console.clone(), board, account, origin, (&run, args))?;
    let recorder = &Arc::new(recorder);
    recorder.log(&started.with("step", step));
    let bulletin = Bulletin::start(recorder.board.clone(), recorder.folder.clone())?;
    if let Some(entry) = &outset.resumed_from {
        let path = RunView::new(&args.out(), &config.limits).checkpoints().path(entry);
        let path = path.to_string_lossy();
        tracing::info!("resuming after step {step}, from {}", printable(&path));
        recorder.log(&Record::event("resumed").with("step", step).with("path", path));
    }

    let saver = Saver::start(recorder.clone(), kept.clone(), ledger, (&resolved, &run), office)?;
    opened.get_or_init(|| (recorder.clone(), saver.clone(), config.limits.io));
    let witness = recorder.clone();
    let plugins =
        Plugins::new(&resolved, &run, move |note| witness.note(note)).leading(namer.clone());
    let staff = Staff {
        resolved: &resolved,
        run: &run,
        args,
        recorder,
        saver: &saver,
        kept: &kept,
        namer: &namer,
    };
    let ending = driver::drive(staff, plugins, outset, cluster)
        .unwrap_or_else(|error| Ending::Failed(recorder.fault(cannot_go_on(error), true)));
    saver.close(ending != Ending::Finished);
    let ending = recorder.close(recorder.overrule(ending, saver.failure.get().cloned()));
    bulletin.close();
    Ok(ending)
}

/// A file call of this process will not return, or a thread has panicked. The ranks die with it.
fn abandon(fault: Fault, console: &Console, opened: &Opened) {
    let is_bad_input = opened.get().is_none() && fault.kind != FaultKind::Panic;
    let report = fault.to_string();
    // On threads of their own, as the run folder may be the very thing that is stuck.
    if let Some((recorder, saver, patience)) = opened.get().cloned() {
        let (fault, witness) = (recorder.fault(fault, true), recorder.clone());
        shutdown::briefly("a last checkpoint", patience, move || {
            saver.save_reserve().inspect(|&step| lock(&witness.account).summary.steps = step);
        });
        shutdown::briefly("the run folder", Time(SHUTDOWN), move || {
            _ = recorder.close(Ending::Failed(fault))
        });
    }
    console.close(Some(report));
    std::process::exit(if is_bad_input { BAD_INPUT } else { FAULT }.into());
}
