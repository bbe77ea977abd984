//! `trainer status`. It reads a file that the supervisor keeps writing, so it needs no answer from
//! any process, and works from another machine that shares the folder.

use std::fmt::Write as _;
use std::path::Path;
use std::process::ExitCode;

use serde_json::{Value, json};
use trainer_base::command::BAD_INPUT;
use trainer_base::text::printable;
use trainer_base::{ConfigError, Limits, command, wall_clock, watch};
use trainer_checkpoint::{RunView, Summary};
use trainer_telemetry::status::{Snapshot, host_name};

use crate::args::StatusArgs;

/// Seconds. The file is written four times a second, and a rank sends a heartbeat ten times.
const OVERDUE: f64 = 2.0;

fn now() -> f64 {
    wall_clock().as_secs_f64()
}

enum State {
    Ended(Summary),
    /// A job holds the folder, and has written no status.
    Starting,
    Running(Snapshot),
    /// The supervisor has stopped writing, and may be suspended.
    Overdue(Snapshot),
    /// It ended without a summary.
    Interrupted,
}

pub fn main(args: &StatusArgs) -> ExitCode {
    _ = watch::start_watchdog(|fault| {
        eprintln!("error: {fault}");
        std::process::exit(BAD_INPUT.into());
    });
    command::exit_with(read(&args.run).map(|state| {
        trainer_base::output::write_out(if args.json {
            format!("{}\n", state.json())
        } else {
            state.text()
        });
        0
    }))
}

fn read(path: &Path) -> Result<State, ConfigError> {
    let (folder, refuse) =
        (RunView::new(path, &Limits::default()), |error| ConfigError::new("status", error));
    // In this order, since an ending job writes its summary and then removes its status.
    let (status, is_held) = (folder.status().map_err(refuse)?, folder.is_held());
    let snapshot = status.and_then(|bytes| serde_json::from_slice::<Snapshot>(&bytes).ok());
    if let Some(summary) = folder.summary().map_err(refuse)?.filter(|_| !is_held) {
        return Ok(State::Ended(summary));
    }
    let unreported = if is_held { State::Starting } else { State::Interrupted };
    let Some(snapshot) = snapshot else {
        let why = "this is not a run folder; give the one that was passed as --out, once its job has checked its input";
        let is_run = is_held || folder.config().map_err(refuse)?.is_some();
        return is_run.then_some(unreported).ok_or_else(|| ConfigError::new(path.display(), why));
    };
    // A dead process that nobody has reaped has no command line.
    let is_gone =
        |pid| !std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    Ok(if snapshot.host == host_name() && snapshot.supervisor.pid.is_some_and(is_gone) {
        unreported
    } else if now() - snapshot.time > OVERDUE {
        State::Overdue(snapshot)
    } else {
        State::Running(snapshot)
    })
}

impl State {
    fn json(&self) -> Value {
        match self {
            Self::Ended(summary) => json!({ "status": summary.status, "summary": summary }),
            Self::Starting => json!({ "status": "starting" }),
            Self::Running(snapshot) => json!({ "status": "running", "job": snapshot }),
            Self::Overdue(snapshot) => json!({ "status": "overdue", "job": snapshot }),
            Self::Interrupted => json!({ "status": "interrupted" }),
        }
    }

    fn text(&self) -> String {
        match self {
            Self::Ended(Summary { status, steps, .. }) => {
                format!("{} after {steps} steps\n", format!("{status:?}").to_lowercase())
            }
            Self::Starting => "starting: the job is checking its config, plugins and data\n".into(),
            Self::Running(snapshot) => format!("running, {}", describe(snapshot)),
            Self::Overdue(snapshot) => format!(
                "no update for {:.0}s: the job is suspended, its disk is full, or its machine is \
                 gone. It was {}",
                now() - snapshot.time,
                describe(snapshot)
            ),
            Self::Interrupted => {
                "not running: it was interrupted, and the same command resumes it\n".into()
            }
        }
    }
}

fn describe(snapshot: &Snapshot) -> String {
    let planned = snapshot.planned_steps.map(|steps| format!(" of {steps}")).unwrap_or_default();
    let mut text =
        format!("at step {}{planned}, on {}\n", snapshot.step, printable(&snapshot.host));
    for process in [&snapshot.supervisor].into_iter().chain(&snapshot.ranks) {
        let mut facts: Vec<_> = process.pid.iter().map(|pid| format!("pid {pid}")).collect();
        facts.extend(process.memory_bytes.map(|bytes| format!("{} MiB", bytes >> 20)));
        let silence = process.silent_seconds;
        facts.extend((silence > OVERDUE / 2.0).then(|| format!("silent for {silence:.1}s")));
        let name = process.rank.map_or("supervisor".into(), |rank| format!("rank {rank}"));
        _ = writeln!(text, "{name} ({})", facts.join(", "));
        for activity in &process.threads {
            _ = writeln!(
                text,
                "  {:<12} {}",
                printable(&activity.thread),
                printable(&activity.to_string())
            );
        }
    }
    text
}
