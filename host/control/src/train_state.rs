//! A run's position just after a step. With the device's state, that is enough to resume.
//!
//! Whatever lies between two steps (an evaluation, a scoring pass, a revision) changes no weight,
//! so it is not recorded here: it is redone.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::Fault;
use trainer_core::{Decision, EpochPlan, Evaluation, Key, Observation, Progress, Revision};

use crate::decay::with_decays;
use crate::{ControlPlugins, Decay, Length, PluginStates, SkippedSamples};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainState {
    pub cursor: Cursor,
    pub history: History,
    /// What the sampler will be shown at the end of the epoch.
    pub observed: Vec<Arc<Observation>>,
    pub skipped_samples: Arc<SkippedSamples>,
    pub skipped_steps: Vec<u64>,
}

/// The part that is settled when a step is decided, well before it is taken.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor {
    pub length: Length,
    pub step: u64,
    /// Epochs completed before the one that the step is in.
    pub epoch: u64,
    /// That epoch's plan, and the samples used of it. There is none before the first step.
    pub plan: Option<Arc<EpochPlan>>,
    pub position: u64,
    pub train_length: u64,
    pub revision: Option<Arc<Revision>>,
    pub plugins: PluginStates,
    /// A hash of every learning rate and decay so far.
    pub rates: Key,
}

/// All that the scheduler has been told, so that it can be replayed to a new instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub steps_in_epochs: Vec<u64>,
    pub evaluations: Vec<Arc<Evaluation>>,
}

impl History {
    /// The progress before each of the first `count` steps, with `planned_steps` unset.
    pub(crate) fn steps(&self, count: u64) -> impl Iterator<Item = Progress> {
        let epochs = self.steps_in_epochs.iter().zip(0..);
        let places =
            epochs.flat_map(|(&steps, epoch)| (0..steps).map(move |nth| (epoch, nth, steps)));
        (0..count).zip(places).map(|(step, (epoch, step_in_epoch, steps_in_epoch))| Progress {
            step,
            epoch,
            step_in_epoch,
            steps_in_epoch,
            planned_steps: 0,
        })
    }

    pub(crate) fn extend(&mut self, news: Self) {
        self.steps_in_epochs.extend(news.steps_in_epochs);
        self.evaluations.extend(news.evaluations);
    }
}

pub(crate) fn with_rates(hash: Key, rates: &[f64]) -> Key {
    rates.iter().fold(hash, |hash, rate| hash.at(rate.to_bits()))
}

impl Cursor {
    /// Whether a run of that length would have come this far.
    pub fn lies_within(&self, length: Length) -> bool {
        self.step == 0 || !length.is_reached(self.step - 1, self.epoch)
    }

    pub fn is_at_epoch_end(&self) -> bool {
        self.plan.as_ref().is_none_or(|plan| self.position == plan.length)
    }

    /// Whether its run has no step left.
    pub fn is_at_end(&self) -> bool {
        self.length
            .is_reached(self.step, self.epoch + u64::from(self.step > 0 && self.is_at_epoch_end()))
    }

    /// This point of a run of another length, which it must [lie within](Self::lies_within); or
    /// `None` if that run's learning rates or decays would have differed. The scheduler must be a
    /// fresh one.
    pub fn in_run_of(
        &self,
        length: Length,
        history: &History,
        decays: &[Decay],
        control_plugins: &mut impl ControlPlugins,
    ) -> Result<Option<Self>, Fault> {
        let (mut evaluations, mut hash) = (history.evaluations.iter().peekable(), Key::default());
        for progress in history.steps(self.step).map(|it| length.plan(it)) {
            while let Some(evaluation) = evaluations.next_if(|it| it.step <= progress.step) {
                control_plugins.observe_evaluation(evaluation)?;
            }
            let Decision::Rates(rates) = control_plugins.decide(progress)? else {
                return Ok(None);
            };
            hash = with_rates(hash, &with_decays(rates, decays, &progress));
        }
        let plugins =
            PluginStates { scheduler: control_plugins.states()?.scheduler, ..self.plugins.clone() };
        Ok((hash == self.rates).then(|| Self { length, plugins, ..self.clone() }))
    }
}
