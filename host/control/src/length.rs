//! How long a run is.

use serde::{Deserialize, Serialize};
use trainer_core::Progress;

/// The first of these that is reached ends the run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Length {
    pub epochs: Option<u64>,
    pub max_steps: Option<u64>,
}

impl Length {
    /// `step` and `epoch` count what is done.
    pub fn is_reached(&self, step: u64, epoch: u64) -> bool {
        self.epochs.is_some_and(|epochs| epoch >= epochs)
            || self.max_steps.is_some_and(|steps| step >= steps)
    }

    /// Fills in the planned steps. Later epochs are taken to be as long as this one.
    pub fn plan(&self, progress: Progress) -> Progress {
        let Progress { step, epoch, step_in_epoch, steps_in_epoch, .. } = progress;
        let by_epochs = self.epochs.map(|epochs| {
            // A checkpoint's counts need not agree with one another.
            let (left, before) = (epochs.saturating_sub(epoch), step.saturating_sub(step_in_epoch));
            left.saturating_mul(steps_in_epoch).saturating_add(before)
        });
        let planned_steps = by_epochs.into_iter().chain(self.max_steps).min().unwrap_or(0);
        Progress { planned_steps, ..progress }
    }
}

#[test]
fn counts_that_disagree_still_give_a_plan() {
    let length = Length { epochs: Some(3), max_steps: None };
    let planned = |step, epoch, step_in_epoch| {
        let progress =
            Progress { step, epoch, step_in_epoch, steps_in_epoch: 10, planned_steps: 0 };
        length.plan(progress).planned_steps
    };
    assert_eq!([planned(12, 1, 2), planned(1, 1, 5), planned(52, 5, 2)], [30, 20, 50]);
}
