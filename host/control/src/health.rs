//! Which rank is to blame, when time passes and nothing happens.

use std::time::Duration;

use trainer_base::{Fault, FaultKind, Limits};

use crate::Phase;

#[derive(Clone, Debug)]
pub(crate) struct Health {
    pub ready: bool,
    heard: Option<Duration>,
    phase: Phase,
    progress: u64,
    progressed: Duration,
}

impl Health {
    pub fn new() -> Self {
        let phase = Phase::Starting;
        Self { ready: false, heard: None, phase, progress: 0, progressed: Duration::ZERO }
    }

    pub fn hear(&mut self, now: Duration) {
        self.heard = Some(now);
    }

    pub fn note_progress(&mut self, now: Duration) {
        self.progressed = now;
    }

    pub fn beat(&mut self, now: Duration, phase: Phase, progress: u64) {
        if (phase, progress) != (self.phase, self.progress) {
            (self.phase, self.progress, self.progressed) = (phase, progress, now);
        }
    }

    /// What the rank was last known to be doing.
    pub fn doing(&self) -> String {
        format!("{:?}", self.phase).to_lowercase()
    }

    pub fn check(&mut self, now: Duration, has_orders: bool, limits: &Limits) -> Result<(), Fault> {
        if !has_orders || self.phase == Phase::Reducing {
            self.progressed = now;
        }
        let (kind, what, limit, setting) =
            if self.heard.is_some_and(|heard| now - heard > limits.silence.0) {
                (FaultKind::RankSilent, "has sent nothing", limits.silence, "silence")
            } else if !self.ready && now > limits.startup.0 {
                (FaultKind::Startup, "has not joined", limits.startup, "startup")
            } else if now - self.progressed > limits.stall.0 {
                (FaultKind::RankStall, "answers, but has finished nothing", limits.stall, "stall")
            } else {
                return Ok(());
            };
        let doing = self.doing();
        let message = format!("the process {what} for {limit} (limits.{setting}); it was {doing}");
        Err(Fault::new(kind, message))
    }
}
