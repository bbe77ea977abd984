//! The decay of a moving average, over a run.

use std::f64::consts::PI;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_core::{Progress, Span};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecayCurve {
    #[default]
    Cosine,
    Linear,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decay {
    pub first: f64,
    pub last: f64,
    pub curve: DecayCurve,
    /// By default, the run's planned steps.
    pub over: Option<Span>,
}

impl Decay {
    /// How far the copy moves in the step that follows `progress`: one minus the decay.
    pub(crate) fn rate(&self, progress: &Progress) -> f64 {
        let steps = self.over.map_or(progress.planned_steps, |span| span.steps(progress));
        let done = if progress.step < steps { progress.step as f64 / steps as f64 } else { 1.0 };
        let risen = match self.curve {
            // The system's own cosine may round differently on another machine.
            DecayCurve::Cosine => (1.0 - libm::cos(PI * done)) / 2.0,
            DecayCurve::Linear => done,
        };
        1.0 - (self.first + (self.last - self.first) * risen)
    }
}

/// A step's rates: the groups' learning rates, and then those of the moving averages.
pub(crate) fn with_decays(mut rates: Vec<f64>, decays: &[Decay], progress: &Progress) -> Vec<f64> {
    rates.extend(decays.iter().map(|decay| decay.rate(progress)));
    rates
}
