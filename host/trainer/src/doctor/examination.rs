//! Runs checks on a thread of their own, so that one that hangs is named, and the doctor still ends.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use trainer_base::text::printable;
use trainer_core::Result;

use crate::FAULT;
use crate::tool::say;

const LONGEST_CHECK: Duration = Duration::from_secs(90);
/// Under five minutes.
const LONGEST_EXAMINATION: Duration = Duration::from_secs(290);

pub struct Examiner {
    begun: Sender<String>,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Examiner {
    /// Starts the deadline again, under this name.
    pub fn begin(&self, name: &str) {
        _ = self.begun.send(name.to_owned());
    }

    /// A check that passes gives a remark.
    pub fn check(&mut self, name: &str, check: impl FnOnce() -> Result<String>) {
        if let Some(remark) = self.attempt(name, check) {
            self.passed += 1;
            report("ok", name, &remark);
        }
    }

    /// Only a failure is reported.
    pub fn attempt<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        self.begin(name);
        let result = work().inspect_err(|error| report("FAILED", name, &error.message));
        self.failed += usize::from(result.is_err());
        result.ok()
    }

    pub fn skip(&mut self, name: &str, why: &str) {
        self.skipped += 1;
        report("skipped", name, why);
    }

    pub fn has_failed(&self) -> bool {
        self.failed > 0
    }

    pub fn conclude(&self) {
        let Self { passed, failed, skipped, .. } = self;
        say(format_args!("\n{passed} passed, {failed} failed, {skipped} skipped"));
    }
}

fn report(verdict: &str, name: &str, remark: &str) {
    say(format_args!("  {verdict:<8}{name:<44}  {remark}"));
}

/// `examine` is lent a temporary folder, and gives the exit status.
pub fn run(examine: impl FnOnce(&mut Examiner, &Path) -> u8 + Send + 'static) -> u8 {
    let (begun, names) = mpsc::channel();
    let started = tempfile::Builder::new().prefix("trainer-doctor-").tempdir().and_then(|folder| {
        let (mut examiner, path) =
            (Examiner { begun, passed: 0, failed: 0, skipped: 0 }, folder.path().to_owned());
        Ok((thread::Builder::new().spawn(move || examine(&mut examiner, &path))?, folder))
    });
    let (thread, folder) = match started {
        Ok(started) => started,
        Err(error) => {
            eprintln!("error: the doctor cannot start: {}", printable(&error.to_string()));
            return FAULT;
        }
    };

    let (end, mut current) = (Instant::now() + LONGEST_EXAMINATION, String::new());
    loop {
        let left = end.saturating_duration_since(Instant::now());
        match names.recv_timeout(left.min(LONGEST_CHECK)) {
            Ok(name) if !left.is_zero() => current = name,
            Err(RecvTimeoutError::Disconnected) => return thread.join().unwrap_or(FAULT),
            _ => {
                let why = match left > LONGEST_CHECK {
                    true => format!("no answer within {LONGEST_CHECK:?}"),
                    false => format!("the doctor's {LONGEST_EXAMINATION:?} are over"),
                };
                report("FAILED", &current, &why);
                drop(folder);
                // SAFETY: each line is flushed. NVIDIA's exit handlers would wait for the GPU.
                unsafe { libc::_exit(FAULT.into()) }
            }
        }
    }
}
