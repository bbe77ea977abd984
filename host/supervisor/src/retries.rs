//! Keeps trying a write to the run folder that fails, as on a full disk.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use trainer_base::Fault;
use trainer_base::limits::Time;
use trainer_base::watch::{AwakeClock, SLICE, stop_signal};
use trainer_checkpoint::StoreError;

/// Between two tries of a write that fails.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Retries {
    patience: Time,
    /// A write has timed out, so later ones get one try.
    has_given_up: AtomicBool,
}

impl Retries {
    pub fn new(patience: Time) -> Self {
        Self { patience, has_given_up: false.into() }
    }

    /// Only the first failure goes to `on_failure`.
    pub fn run<T>(
        &self,
        mut write: impl FnMut() -> Result<T, StoreError>,
        on_failure: impl Fn(Fault),
        on_recovery: impl Fn(),
    ) -> Result<T, Fault> {
        let Self { patience, has_given_up } = self;
        let (mut failing, mut has_explained) = (None, false);
        loop {
            let error = match write() {
                Err(error @ StoreError::Io { .. }) if !has_given_up.load(Relaxed) => {
                    Fault::from(error)
                }
                other => {
                    if other.is_ok() && failing.is_some() {
                        tracing::info!("the run folder can be written again");
                        on_recovery();
                    }
                    return other.map_err(Fault::from);
                }
            };
            let clock = failing.get_or_insert_with(|| {
                let note =
                    format!("It stays in memory, and is retried for {patience} (limits.save).");
                on_failure(error.clone().noting(note));
                AwakeClock::start()
            });
            if stop_signal().is_some() && !std::mem::replace(&mut has_explained, true) {
                tracing::warn!(
                    "stopping is waiting for a write that keeps failing; free some space, or press \
                     Ctrl-C again to give up"
                );
            }
            let next = clock.read() + RETRY_INTERVAL;
            if next > patience.0 + RETRY_INTERVAL {
                has_given_up.store(true, Relaxed);
                return Err(
                    error.noting(format_args!("It was tried for {patience} (limits.save)."))
                );
            }
            while clock.read() < next {
                std::thread::sleep(SLICE);
            }
        }
    }
}
