//! When the ranks' states are compared, and which of the copies become checkpoints.

use std::mem;
use std::time::Duration;

use trainer_core::{Better, Evaluation};

use crate::{StateDigest, StateId, TrainState};

/// States are compared this often, unless that would take more than a hundredth of the time.
const VERIFY_EVERY: Duration = Duration::from_secs(1);
const VERIFY_SHARE: u32 = 100;
/// A verification during which the process was suspended can seem arbitrarily slow.
const VERIFY_AT_LEAST: Duration = Duration::from_secs(300);

/// A whole run at one step, in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub id: StateId,
    pub state_digest: StateDigest,
    pub train_state: TrainState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CheckpointReason {
    /// The latest state: at an interval, or because the run ends.
    Latest,
    Best {
        metric: String,
        value: f64,
    },
    /// The weights of a non-finite step, for its replay.
    Fault,
}

#[derive(Clone, Debug, Default)]
pub struct SavePolicy {
    pub every_steps: Option<u64>,
    pub every: Option<Duration>,
    /// The metrics to keep a checkpoint for, each with the value of the one that is kept.
    pub best: Vec<(String, Option<f64>)>,
    /// The step of the latest checkpoint.
    pub saved: Option<u64>,
}

pub(crate) struct Saving {
    policy: SavePolicy,
    saved_at: Duration,
    verify_at: Duration,
    /// Checkpoints to make of the state as it will be after the jobs issued so far.
    wanted: Vec<CheckpointReason>,
}

impl Saving {
    pub fn new(policy: SavePolicy) -> Self {
        Self { policy, saved_at: Duration::ZERO, verify_at: VERIFY_EVERY, wanted: Vec::new() }
    }

    /// Whether the step gets a checkpoint, whenever it is reached.
    pub fn is_kept(&self, step: u64) -> bool {
        step > 0 && self.policy.every_steps.is_some_and(|steps| step.is_multiple_of(steps))
    }

    pub fn on_issue(&mut self, step: u64, now: Duration) {
        if self.is_kept(step) || self.policy.every.is_some_and(|time| now - self.saved_at >= time) {
            self.saved_at = now;
            self.wanted.push(CheckpointReason::Latest);
        }
    }

    pub fn on_evaluation(&mut self, evaluation: &Evaluation) {
        for (metric, best) in &self.policy.best {
            let Some(figure) = evaluation.figures.iter().find(|it| it.name == *metric) else {
                continue;
            };
            let beats = |best| match figure.better {
                Better::WhenHigher => figure.value > best,
                Better::WhenLower => figure.value < best,
            };
            if figure.value.is_finite() && best.is_none_or(beats) {
                self.wanted
                    .push(CheckpointReason::Best { metric: metric.clone(), value: figure.value });
            }
        }
    }

    /// If a verification is due now, the checkpoints to make of it, which may be none.
    pub fn due(&mut self, now: Duration, has_stepped: bool) -> Option<Vec<CheckpointReason>> {
        let is_due = !self.wanted.is_empty() || has_stepped && now >= self.verify_at;
        is_due.then(|| {
            self.verify_at = Duration::MAX;
            mem::take(&mut self.wanted)
        })
    }

    pub fn on_verified(&mut self, now: Duration, cost: Duration) {
        self.verify_at =
            now + cost.saturating_mul(VERIFY_SHARE).clamp(VERIFY_EVERY, VERIFY_AT_LEAST);
    }

    /// The work after a rollback is redone, and requests its checkpoints again.
    pub fn on_rollback(&mut self, now: Duration) {
        self.wanted.clear();
        self.on_verified(now, Duration::ZERO);
    }

    /// Notes a checkpoint, and says whether it still has to be made.
    pub fn claim(&mut self, reason: &CheckpointReason, step: u64) -> bool {
        match reason {
            CheckpointReason::Latest => self.policy.saved.replace(step) != Some(step),
            CheckpointReason::Best { metric, value } => {
                let kept = self.policy.best.iter_mut().filter(|(name, _)| name == metric);
                kept.for_each(|(_, best)| *best = Some(*value));
                true
            }
            CheckpointReason::Fault => true,
        }
    }
}

#[test]
fn a_verification_of_any_cost_is_followed_by_another() {
    let mut saving = Saving::new(SavePolicy::default());
    saving.on_verified(Duration::ZERO, Duration::MAX);
    assert_eq!(saving.due(VERIFY_AT_LEAST / 2, true), None);
    assert_eq!(saving.due(VERIFY_AT_LEAST, true), Some(Vec::new()));
}
