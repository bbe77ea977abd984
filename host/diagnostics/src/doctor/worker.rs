//! Runs checks in a child process. One that hangs, crashes or corrupts the GPU's context is named,
//! and a new process continues with the next.

use std::io::{BufRead, BufReader, Write, stdout};
use std::process::{Child, Stdio};
use std::sync::mpsc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::output::print_error;
use trainer_base::text::printable;
use trainer_base::{Limits, process};
use trainer_core::{Error, Result};
use trainer_kernel_checks::Failure;

use super::checks::Suite;
use super::report::{Outcome, Report, Status};

/// After this many in a row that did not answer, the GPU is taken to be gone.
const MOST_SILENT: usize = 3;
const OPENING: &str = "loading the libraries";

#[derive(Serialize, Deserialize)]
enum Message {
    Loaded,
    /// With whether the process can continue.
    Done(Outcome, bool),
}

pub fn run(suite: &Suite, timeout: Duration, report: &mut Report) -> Result<()> {
    let (mut worker, mut silent) = (None, 0);
    for (nth, check) in suite.checks()?.into_iter().enumerate() {
        if silent == MOST_SILENT {
            let why = format!("{MOST_SILENT} checks in a row gave no answer");
            report.add(&check.name, Outcome::new(Status::Skipped, why));
            continue;
        }
        let mut current = match worker.take() {
            Some(current) => current,
            None => Worker::start(suite, nth).map_err(|error| error.at(OPENING))?,
        };
        let outcome = match current.next(timeout) {
            Ok(Message::Done(outcome, goes_on)) => {
                (worker, silent) = (goes_on.then_some(current), 0);
                outcome
            }
            Ok(Message::Loaded) => unreachable!("it says so once"),
            Err(why) => {
                silent += 1;
                Outcome::new(Status::Failed, why)
            }
        };
        report.add(&check.name, outcome);
    }
    Ok(())
}

struct Worker {
    child: Child,
    messages: Receiver<Message>,
}

impl Worker {
    fn start(suite: &Suite, first: usize) -> Result<Self> {
        let mut command = process::this_program();
        command.args(["doctor-worker", &serde_json::to_string(suite)?, &first.to_string()]);
        let command = process::tie_to_caller(&mut command).stdin(Stdio::null());
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let (lines, (sender, messages)) =
            (BufReader::new(child.stdout.take().expect("it is piped")), mpsc::channel());
        thread::Builder::new().spawn(move || {
            for line in lines.split(b'\n').map_while(Result::ok).filter(|line| !line.is_empty()) {
                match serde_json::from_slice(&line) {
                    Ok(message) => _ = sender.send(message),
                    // A library's own, as with NCCL_DEBUG.
                    Err(_) => print_error(printable(&String::from_utf8_lossy(&line))),
                }
            }
        })?;
        let mut worker = Self { child, messages };
        match worker.next(Limits::default().startup.0)? {
            Message::Loaded => Ok(worker),
            Message::Done(outcome, _) => Err(Error::new(outcome.remark)),
        }
    }

    fn next(&mut self, timeout: Duration) -> Result<Message> {
        self.messages.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::new(format!("no answer within {timeout:?}")),
            RecvTimeoutError::Disconnected => {
                let status = self.end().map(|status| format!(" ({status})"));
                Error::new(format!("its process died{}", status.unwrap_or_default()))
            }
        })
    }

    /// One that is stuck in the driver is not waited for.
    fn end(&mut self) -> Option<std::process::ExitStatus> {
        _ = self.child.kill();
        process::wait(&mut self.child, Time(SHUTDOWN)).ok().flatten()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end();
    }
}

/// The child's side.
pub fn serve(suite: &str, first: usize) -> ! {
    let send = |message| _ = writeln!(stdout(), "\n{}", serde_json::json!(message));
    let checks = serde_json::from_str::<Suite>(suite).map_err(Error::from).and_then(|suite| {
        suite.libraries.load(&Limits::default())?;
        suite.checks()
    });
    match checks {
        Ok(checks) => {
            send(Message::Loaded);
            for check in checks.into_iter().skip(first) {
                send(match (check.run)() {
                    Ok(outcome) => Message::Done(outcome, true),
                    Err(Failure::Mismatch(how)) => {
                        Message::Done(Outcome::new(Status::Failed, how), true)
                    }
                    Err(Failure::Device(why)) => {
                        Message::Done(Outcome::new(Status::Failed, why), false)
                    }
                });
            }
        }
        Err(why) => send(Message::Done(Outcome::new(Status::Failed, why), false)),
    }
    // SAFETY: each line is flushed. NVIDIA's exit handlers would wait for the GPU.
    unsafe { libc::_exit(0) }
}
