//! Deadlines for a rank that is silent, stalled or slow to start.

use std::time::Duration;

use trainer_base::{Fault, FaultKind, Limits};

use crate::Phase;

/// The liveness of one process.
#[derive(Clone, Debug)]
pub(crate) struct Health {
    phase: Phase,
    started: Duration,
    heard: Duration,
    progress: u64,
    waiting: u64,
    progressed: Duration,
}

impl Health {
    pub fn new(now: Duration) -> Self {
        let phase = Phase::Starting;
        Self { phase, started: now, heard: now, progress: 0, waiting: 0, progressed: now }
    }

    pub fn hear(&mut self, now: Duration) {
        self.heard = now;
    }

    pub fn note_progress(&mut self, now: Duration) {
        self.progressed = now;
    }

    pub fn beat(&mut self, now: Duration, phase: Phase, progress: u64, waiting: u64) {
        if (phase, progress, waiting) != (self.phase, self.progress, self.waiting) {
            (self.phase, self.progress, self.waiting) = (phase, progress, waiting);
            self.progressed = now;
        }
    }

    pub fn check(
        &mut self,
        now: Duration,
        is_ready: bool,
        owes_work: bool,
        limits: &Limits,
    ) -> Result<(), Fault> {
        if !owes_work {
            self.progressed = now;
        }
        let (kind, what, limit, setting) = if now - self.heard > limits.silence.0 {
            (FaultKind::RankSilent, "has sent nothing", limits.silence, "silence")
        } else if !is_ready && now - self.started > limits.startup.0 {
            (FaultKind::Startup, "has not joined", limits.startup, "startup")
        } else if now - self.progressed > limits.stall.0 {
            (FaultKind::RankStall, "answers, but has finished nothing", limits.stall, "stall")
        } else {
            return Ok(());
        };
        let message = format!("the process {what} for {limit} (limits.{setting})");
        Err(Fault::new(kind, message))
    }
}
