//! The process that the user starts. It checks the run, starts the ranks, drives the control
//! machine, and writes the run folder.

mod account;
mod advisers;
mod announce;
mod board;
pub mod console;
mod dealt;
mod driver;
mod folder;
mod hardware;
mod journal;
mod kept;
mod namer;
mod outset;
pub mod preflight;
mod processes;
mod recorder;
mod rescans;
mod resolve;
mod saver;
mod scribe;
mod signals;

use std::io;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use trainer_base::desk::Office;
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::text::printable;
use trainer_base::watch::lock;
use trainer_base::{Fault, watch};
use trainer_control::Ending;
use trainer_store::{EventLog, Record, RunFolder};

use self::account::Account;
use self::advisers::Plugins;
use self::board::{Board, Bulletin, CONTROL_DESK, SAVER_DESK};
use self::console::Console;
use self::driver::{Staff, cannot_go_on};
use self::folder::Claim;
pub use self::journal::{Ask, Stateful};
use self::kept::KeptFiles;
use self::namer::Namer;
use self::outset::Outset;
pub use self::outset::first_image;
use self::preflight::Run;
use self::recorder::Recorder;
pub use self::resolve::Resolved;
use self::saver::Saver;
use crate::cli::Train;
use crate::config::{Refusal, Source};
use crate::recipe::Origin;
use crate::{BAD_INPUT, FAULT, logging};

/// Set once the run folder is taken, for the watchdog to close the run with, and `limits.io`.
type Opened = Arc<OnceLock<(Arc<Recorder>, Arc<Saver>, Time)>>;

/// A run that has passed its checks, and holds its folder.
struct Job {
    resolved: Resolved,
    run: Run,
    outset: Outset,
    folder: (RunFolder, EventLog),
    kept: Arc<KeptFiles>,
}

pub fn main(args: &Train) -> ExitCode {
    signals::catch();
    let Ok(console) = Console::start() else { return ExitCode::from(FAULT) };
    let sink = console.clone();
    logging::start(move |line| sink.print(line));

    let opened = Opened::default();
    let (stuck_console, stuck_run) = (console.clone(), opened.clone());
    let watchdog = watch::start_watchdog(move |fault| abandon(fault, &stuck_console, &stuck_run));
    let job = watchdog
        .map_err(|error| Refusal::new("cannot start a thread", error))
        .and_then(|()| prepare(args));
    let ending = job.map(|job| {
        let ending = job.map_or(Ok(Ending::Finished), |job| train(job, args, &console, &opened));
        ending.unwrap_or_else(|error| Ending::Failed(cannot_go_on(error)))
    });

    let (status, error) = match ending {
        Ok(Ending::Finished) => (0, None),
        Ok(Ending::Stopped) => (128 + watch::stop_signal().unwrap_or_default(), None),
        Ok(Ending::Failed(fault)) => (FAULT, Some(fault.to_string())),
        Err(refusal) => (BAD_INPUT, Some(refusal.to_string())),
    };
    console.close(error);
    ExitCode::from(status)
}

/// `None` if there is nothing left to do.
fn prepare(args: &Train) -> Result<Option<Job>, Refusal> {
    let ((source, config), kept) = (Source::load(&args.config, &args.set)?, Arc::default());
    let resolved = Resolved::new(source, config, &args.plugins, &kept)?;
    let claim = Claim::new(args, &resolved)?;
    if let Some(summary) = claim.finished()?.filter(|_| claim.differences.in_length.is_empty()) {
        let out = printable(&args.out().to_string_lossy());
        tracing::info!("{out} is finished already; pass --overwrite to train again");
        announce::end(&summary, &args.out());
        return Ok(None);
    }
    let loader_threads =
        resolved.config.loader.threads.unwrap_or_else(|| args.default_loader_threads());
    let run = preflight::check(
        &resolved,
        claim.earlier(),
        loader_threads,
        hardware::choose(args, &resolved.config)?,
    )?;
    let outset = outset::find(&resolved, &run, &claim)?;
    signals::stop_gently();
    Ok(Some(Job { folder: claim.take()?, resolved, run, outset, kept }))
}

fn train(job: Job, args: &Train, console: &Console, opened: &Opened) -> io::Result<Ending> {
    let Job { resolved, run, outset, folder, kept } = job;
    announce::start(&run, args);
    let office = Office::open(Office::allocate(SAVER_DESK + 1)?)?;
    office.seat(CONTROL_DESK);

    let (config, step) = (&resolved.config, outset.mark.cursor.step);
    let plugins = args.plugins.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    let origin = Origin { base: resolved.source.base.clone(), plugins };
    let namer = Namer::start(run.sources.clone())?;
    let (board, account) =
        (Board::new(office.clone(), namer.clone(), step), Account::new(args.ranks, &outset.mark));
    let recorder =
        Recorder::start(folder, console.clone(), board, account, origin, config.limits.save)?;
    let recorder = &Arc::new(recorder);
    let bulletin = Bulletin::start(recorder.board.clone(), recorder.folder.clone())?;
    if let Some(entry) = &outset.resumed_from {
        let path = recorder.folder.checkpoints().path(entry);
        let path = path.to_string_lossy();
        tracing::info!("resuming after step {step}, from {}", printable(&path));
        recorder.log(&Record::event("resumed").with("step", step).with("path", path));
    }

    let saver = Saver::start(recorder.clone(), kept.clone(), &run, config.checkpoint.keep, office)?;
    opened.get_or_init(|| (recorder.clone(), saver.clone(), config.limits.io));
    let witness = recorder.clone();
    let plugins =
        Plugins::new(&resolved, &run, move |note| witness.note(note)).leading(namer.clone());
    let staff = Staff { run: &run, args, recorder, saver: &saver, kept: &kept, namer: &namer };
    let ending = driver::drive(staff, plugins, outset)
        .unwrap_or_else(|error| Ending::Failed(recorder.fault(cannot_go_on(error), true)));
    saver.close(ending != Ending::Finished);
    let ending = recorder.close(recorder.overrule(ending, saver.failure.get().cloned()));
    bulletin.close();
    Ok(ending)
}

/// A file call of this process will not return. The ranks die with it.
fn abandon(fault: Fault, console: &Console, opened: &Opened) {
    let report = fault.to_string();
    // On threads of their own, as the run folder may be the very thing that is stuck.
    if let Some((recorder, saver, patience)) = opened.get().cloned() {
        let (fault, witness) = (recorder.fault(fault, true), recorder.clone());
        console::briefly("a last checkpoint", patience, move || {
            saver.save_reserve().inspect(|&step| lock(&witness.account).summary.steps = step);
        });
        console::briefly("the run folder", Time(SHUTDOWN), move || {
            _ = recorder.close(Ending::Failed(fault))
        });
    }
    console.close(Some(report));
    std::process::exit(if opened.get().is_some() { FAULT } else { BAD_INPUT }.into());
}
