//! A guest's own time: what it computes and what it sleeps. Waiting for a CPU and being suspended
//! never count, so load on the machine drops no sample. File calls count only toward the total.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::time::{ClockId, clock_gettime};
use trainer_base::watch::{
    AwakeClock, note_progress, {self},
};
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

/// How old a reading of the CPU time may be. Each takes a system call, and samples may come faster.
const STALE: Duration = Duration::from_millis(1);

fn thread_cpu_time() -> Duration {
    thread_local! {
        static READING: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
    }
    let fresh = READING.get().filter(|(taken, _)| taken.elapsed() < STALE);
    let reading = fresh.unwrap_or_else(|| {
        (Instant::now(), clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default())
    });
    READING.set(Some(reading));
    reading.1
}

/// It stays on the thread that makes the call.
pub(crate) struct CallClock {
    ticker: Ticker,
    /// The thread's CPU time, as far as it has been counted.
    counted: Duration,
    total: Duration,
    since_progress: Duration,
}

impl CallClock {
    pub fn start(ticker: &Ticker) -> Self {
        let (total, since_progress) = Default::default();
        Self { ticker: ticker.clone(), counted: thread_cpu_time(), total, since_progress }
    }

    fn count_cpu_time(&mut self) {
        let before = std::mem::replace(&mut self.counted, thread_cpu_time());
        self.count(self.counted.saturating_sub(before));
    }

    /// For time that is the guest's own, though it takes no CPU.
    pub fn count(&mut self, time: Duration) {
        self.total += time;
        self.since_progress += time;
    }

    pub fn report_progress(&mut self) {
        self.count_cpu_time();
        self.since_progress = Duration::ZERO;
    }

    /// Runs a host call that `limits.io` covers.
    pub fn excluding<T>(&mut self, call: impl FnOnce() -> T) -> T {
        self.count_cpu_time();
        let before = self.ticker.now();
        let result = call();
        self.total += self.ticker.now() - before;
        self.counted = thread_cpu_time();
        result
    }

    /// Called at each epoch while the guest runs.
    pub fn check(&mut self, limits: &Limits) -> Result<(), Fault> {
        if watch::interrupted() {
            return Err(Fault::new(FaultKind::Cancelled, "was interrupted"));
        }
        // While this deadline watches, `limits.stall` must not blame the whole rank.
        note_progress();
        self.count_cpu_time();
        // Times are known only to within a tick, and no call gets less than its limit.
        let (limit, setting) = if self.since_progress > limits.plugin_call.0 + watch::SLICE {
            (limits.plugin_call, "plugin_call")
        } else if self.total > limits.plugin_total.0 + watch::SLICE {
            (limits.plugin_total, "plugin_total")
        } else {
            return Ok(());
        };
        let message = format!("did not return within {limit} (limits.{setting})");
        Err(Fault::new(FaultKind::PluginTimeout, message))
    }
}
