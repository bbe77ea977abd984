//! A guest's running time. A suspension never counts, and file calls count only toward the total.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

use trainer_base::watch::{self, AwakeClock, note_progress};
use trainer_base::{Fault, FaultKind, Limits};

/// The time that the process has been awake, as of the engine's latest epoch.
#[derive(Clone, Default)]
pub(crate) struct Ticker(Arc<AtomicU64>);

impl Ticker {
    /// Ticks for as long as the engine lives.
    pub fn start(engine: &wasmtime::Engine) -> io::Result<Self> {
        let (ticker, engine) = (Self::default(), engine.weak());
        let (micros, mut clock) = (ticker.0.clone(), AwakeClock::start());
        let tick = move || {
            while engine.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                thread::sleep(watch::SLICE);
                micros.store(clock.read().as_micros() as u64, Relaxed);
            }
        };
        thread::Builder::new().name("epochs".into()).spawn(tick).map(|_| ticker)
    }

    fn now(&self) -> Duration {
        Duration::from_micros(self.0.load(Relaxed))
    }
}

pub(crate) struct CallClock {
    ticker: Ticker,
    started: Duration,
    /// When the guest last made progress, moved on by the time it has since spent in file calls.
    progressed: Duration,
}

impl CallClock {
    pub fn start(ticker: &Ticker) -> Self {
        let started = ticker.now();
        Self { ticker: ticker.clone(), started, progressed: started }
    }

    pub fn report_progress(&mut self) {
        self.progressed = self.ticker.now();
    }

    /// Runs a host call that `limits.io` covers.
    pub fn excluding<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let before = self.ticker.now();
        let result = call();
        self.progressed += self.ticker.now() - before;
        result
    }

    /// Called at each epoch while the guest runs.
    pub fn check(&self, limits: &Limits) -> Result<(), Fault> {
        if watch::interrupted() {
            return Err(Fault::new(FaultKind::Cancelled, "was interrupted"));
        }
        // While this deadline watches, `limits.stall` must not blame the whole rank.
        note_progress();
        // A start is known only to within a tick, and no call gets less than its limit.
        let now = self.ticker.now();
        let (limit, setting) = if now - self.progressed > limits.plugin_call.0 + watch::SLICE {
            (limits.plugin_call, "plugin_call")
        } else if now - self.started > limits.plugin_total.0 + watch::SLICE {
            (limits.plugin_total, "plugin_total")
        } else {
            return Ok(());
        };
        let message = format!("did not return within {limit} (limits.{setting})");
        Err(Fault::new(FaultKind::PluginTimeout, message))
    }
}
