//! The process that the user starts. It checks the run, starts the ranks, drives the control
//! machine, and writes the run folder.

mod advisers;
mod console;
mod driver;
mod folder;
mod preflight;
mod processes;
mod recorder;
mod resolve;

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use trainer_base::{Fault, watch};

use self::console::Console;
use self::folder::{Claim, KeptFiles};
use self::recorder::{Ending, Recorder};
use self::resolve::Resolved;
use crate::cli::{Device, Train};
use crate::config::Refusal;
use crate::logging;

const BAD_INPUT: u8 = 2;
const FAULT: u8 = 3;

pub fn main(args: &Train) -> ExitCode {
    let Ok(console) = Console::start() else { return ExitCode::from(FAULT) };
    let sink = console.clone();
    logging::start(move |line| sink.print(line));

    let recorder = Arc::new(OnceLock::new());
    let (stuck_console, stuck_recorder) = (console.clone(), recorder.clone());
    let watchdog =
        watch::start_watchdog(move |fault| abandon(&fault, &stuck_console, stuck_recorder));
    let ending = watchdog
        .map_err(|error| Refusal::new("cannot start a thread", error))
        .and_then(|()| train(args, &console, &recorder));

    let (status, error) = match ending {
        Ok(Ending::Finished) => (0, None),
        Ok(Ending::Stopped { signal }) => (128 + signal, None),
        Ok(Ending::Failed(fault)) => (FAULT, Some(fault.to_string())),
        Err(refusal) => (BAD_INPUT, Some(refusal.to_string())),
    };
    console.close(error);
    ExitCode::from(status)
}

fn train(
    args: &Train,
    console: &Console,
    recorder: &OnceLock<Recorder>,
) -> Result<Ending, Refusal> {
    if args.device == Device::Cuda {
        return Err(Refusal::new(
            "--device cuda",
            "this trainer has no CUDA back end; use --device cpu",
        ));
    }
    let kept = Arc::new(KeptFiles::default());
    let resolved = Resolved::new(args, &kept)?;
    let claim = Claim::new(args, &resolved)?;
    if let Some(summary) = claim.finished()? {
        tracing::info!(
            "{} is finished already; pass --overwrite to train again",
            args.out().display()
        );
        recorder::announce(&summary, &args.out());
        return Ok(Ending::Finished);
    }
    let run = preflight::check(&resolved, args)?;
    let folder = claim.take()?;
    run.announce(args);

    let recorder =
        recorder.get_or_init(|| Recorder::new(folder, kept, console.clone(), args.ranks));
    let ending = driver::drive(run, args, recorder).unwrap_or_else(Ending::Failed);
    Ok(recorder.close(ending))
}

/// A file call of this process will not return. The ranks die with it.
fn abandon(fault: &Fault, console: &Console, recorder: Arc<OnceLock<Recorder>>) {
    // On a thread of its own, as the run folder may be the very thing that is stuck.
    let ending = Ending::Failed(fault.clone());
    let status = if recorder.get().is_some() { FAULT } else { BAD_INPUT };
    console::briefly("the run folder", move || {
        _ = recorder.get().map(|recorder| recorder.close(ending))
    });
    console.close(Some(fault.to_string()));
    std::process::exit(status.into());
}
