//! The run's schedule, from the config.

use trainer_base::Limits;
use trainer_core::{Key, Progress, Span};

use crate::{Batching, Cursor, Decay, EarlyStopping, EvalOrder, LossFormula, TrainState};

#[derive(Clone, Debug)]
pub struct Schedule {
    pub key: Key,
    pub batching: Batching,
    /// 0 when there is no evaluation set.
    pub eval_length: u64,
    pub eval_order: EvalOrder,
    /// 0 for never. The final weights are evaluated in any case.
    pub eval_every_epochs: u64,
    pub eval_every_steps: u64,
    pub early_stopping: Option<EarlyStopping>,
    /// For each group of parameters, when it is frozen.
    pub groups: Vec<Freeze>,
    /// Of each moving average.
    pub decays: Vec<Decay>,
    pub loss_formula: LossFormula,
    /// For a dry run: the step that it ends after, with the learning rates of the whole run.
    pub cut_short_at: Option<u64>,
    pub limits: Limits,
}

/// A group trains from the end of `until` to the end of `after`, and is frozen outside that.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Freeze {
    pub until: Span,
    pub after: Option<Span>,
}

impl Freeze {
    /// In the step that follows `progress`.
    fn holds(&self, progress: &Progress) -> bool {
        !self.until.is_over(progress) || self.after.is_some_and(|after| after.is_over(progress))
    }
}

impl Schedule {
    /// The groups that are frozen in the step that follows `progress`.
    pub(crate) fn frozen(&self, progress: &Progress) -> Vec<usize> {
        (0..self.groups.len()).filter(|&group| self.groups[group].holds(progress)).collect()
    }

    /// Whether its last groups would have been frozen in the same steps so far as `others` were.
    pub fn froze_as(
        &self,
        others: &[Freeze],
        TrainState { cursor, history, .. }: &TrainState,
    ) -> bool {
        history.steps(cursor.step).map(|it| cursor.length.plan(it)).all(|progress| {
            let mut pairs = self.groups.iter().rev().zip(others.iter().rev());
            pairs.all(|(one, other)| one.holds(&progress) == other.holds(&progress))
        })
    }

    /// Whether an evaluation would have come before that step.
    pub fn evaluates_before(&self, cursor: &Cursor) -> bool {
        let by_steps = (1..cursor.step).contains(&self.eval_every_steps);
        self.eval_length > 0 && (by_steps || (1..=cursor.epoch).contains(&self.eval_every_epochs))
    }
}
