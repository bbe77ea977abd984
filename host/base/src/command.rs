//! How a command runs and ends: its logs, its watchdog and its exit status.

use std::collections::HashSet;
use std::io::{Write, stderr};
use std::process::ExitCode;
use std::sync::Mutex;

use crate::config_error::ConfigError;
use crate::output::{UNWRITTEN, print_error};
use crate::{lock, logging, watch};

/// These commands open and call plugins many times, which would repeat the same lines.
const LINES_LOGGED: usize = 20;

/// Runs a command, which gives its exit status. Logs go to standard error.
pub fn run(command: impl FnOnce() -> Result<u8, ConfigError>) -> ExitCode {
    let logged = Mutex::new(HashSet::new());
    logging::start(move |line| {
        let mut logged = lock(&logged);
        if logged.len() == LINES_LOGGED && logged.insert(line.text.clone()) {
            _ = writeln!(stderr(), "(further plugin log lines are omitted)");
        } else if logged.len() < LINES_LOGGED && logged.insert(line.text.clone()) {
            _ = writeln!(
                stderr(),
                "{}{}",
                if line.is_warning { "warning: " } else { "" },
                line.text
            );
        }
    });
    _ = watch::start_watchdog(|fault| {
        _ = writeln!(stderr(), "error: {fault}");
        std::process::exit(FAULT.into());
    });
    exit_with(command())
}

/// For a command that needs neither logs nor the watchdog of [`run`].
pub fn exit_with(outcome: Result<u8, ConfigError>) -> ExitCode {
    let (status, error) = match (outcome, UNWRITTEN.get()) {
        (Err(error), _) => (BAD_INPUT, error.to_string()),
        (Ok(_), Some(error)) => (FAULT, format!("cannot write the output: {error}")),
        (Ok(status), None) => return status.into(),
    };
    print_error(format_args!("error: {error}"));
    status.into()
}

/// The config, data, weights or a plugin was refused before training.
pub const BAD_INPUT: u8 = 2;

/// A fault could not be recovered from, or a check failed.
pub const FAULT: u8 = 3;
