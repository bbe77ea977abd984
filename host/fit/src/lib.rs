//! What the Python package asks of the binary before it trains.

mod pipes;
mod samples;
mod step;

use std::path::PathBuf;

use clap::Subcommand;
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde_json::json;
use trainer_base::ConfigError;
use trainer_base::output::print_json;
use trainer_supervisor::{Launch, MachinesArgs};

#[derive(Subcommand)]
pub enum FitCommand {
    /// Says which machine of its job this is.
    Machine(MachinesArgs),
    /// Loads samples from a folder of Python objects.
    Samples {
        folder: PathBuf,
        /// The config's table, as JSON.
        limits: String,
    },
    /// Takes steps with a capture, each from its first weights.
    Step { folder: PathBuf },
}

pub fn main(command: FitCommand) -> Result<u8, ConfigError> {
    match command {
        FitCommand::Machine(args) => {
            let launch = Launch::find(&args)?;
            let is_local = launch.as_ref().is_none_or(|it| it.listening_ip().is_loopback());
            print_json(&json!({ "number": launch.map(|it| it.node), "is_local": is_local }));
        }
        FitCommand::Samples { folder, limits } => {
            let limits = serde_json::from_str(&limits)
                .map_err(|error| ConfigError::new("config: limits", error))?;
            samples::serve(&folder, limits)?;
        }
        FitCommand::Step { folder } => step::serve(&folder)?,
    }
    Ok(0)
}

/// If the package has started this process, makes it save and stop when the script dies.
pub fn stop_with_caller() {
    const CALLER: &str = "TRAINER_CALLER";
    let Ok(caller) = std::env::var(CALLER) else { return };
    // SAFETY: no other thread has started.
    unsafe { std::env::remove_var(CALLER) };
    _ = set_parent_process_death_signal(Some(Signal::TERM));
    if getppid().is_none_or(|parent| parent.as_raw_nonzero().to_string() != caller) {
        std::process::exit(128 + Signal::TERM.as_raw());
    }
}
