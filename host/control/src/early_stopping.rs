//! Ends a run whose evaluations have stopped improving.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use trainer_core::{Better, Evaluation};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EarlyStopping {
    /// The evaluation metric to monitor. The metric itself says whether higher is better.
    pub metric: String,
    /// The number of evaluations in a row without a new best that end the run.
    pub patience: usize,
    /// The margin by which the metric must beat its best value.
    pub min_delta: f64,
}

impl Default for EarlyStopping {
    fn default() -> Self {
        Self { metric: "loss".into(), patience: 3, min_delta: 0.0 }
    }
}

impl EarlyStopping {
    /// It follows from the run's history, so it has no state to save.
    pub(crate) fn is_due<'a>(&self, evaluations: impl Iterator<Item = &'a Evaluation>) -> bool {
        let (mut lowest, mut since_best) = (f64::INFINITY, 0);
        for figure in evaluations.filter_map(|it| it.figure(&self.metric).ok()) {
            let value =
                if figure.better == Better::WhenLower { figure.value } else { -figure.value };
            (lowest, since_best) =
                if value < lowest - self.min_delta { (value, 0) } else { (lowest, since_best + 1) };
        }
        since_best >= self.patience
    }
}
