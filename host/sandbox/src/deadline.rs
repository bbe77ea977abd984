//! A guest's own running time: neither its file calls nor a suspension count.

use std::time::Duration;

use trainer_base::watch::{AwakeClock, note_progress};
use trainer_base::{Fault, FaultKind, Limits};

pub(crate) struct CallClock {
    running: AwakeClock,
    last_progress: Duration,
    /// Set by the guest's reports and read at the next epoch, which keeps a report cheap.
    progressed: bool,
}

impl CallClock {
    pub fn start() -> Self {
        Self { running: AwakeClock::start(), last_progress: Duration::ZERO, progressed: false }
    }

    pub fn report_progress(&mut self) {
        self.progressed = true;
    }

    /// Runs a host call that another deadline covers.
    pub fn excluding<T>(&mut self, call: impl FnOnce() -> T) -> T {
        self.running.read();
        let result = call();
        self.running.skip();
        result
    }

    /// Called at each epoch while the guest runs.
    pub fn check(&mut self, limits: &Limits) -> Result<(), Fault> {
        // While this deadline watches, `limits.stall` must not blame the whole rank.
        note_progress();
        let now = self.running.read();
        if std::mem::take(&mut self.progressed) {
            self.last_progress = now;
        }
        let (limit, setting) = if now - self.last_progress > limits.plugin_call.0 {
            (limits.plugin_call, "plugin_call")
        } else if now > limits.plugin_total.0 {
            (limits.plugin_total, "plugin_total")
        } else {
            return Ok(());
        };
        let message = format!("did not return within {limit} (limits.{setting})");
        Err(Fault::new(FaultKind::PluginTimeout, message))
    }
}
