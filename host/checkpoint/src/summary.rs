//! The contents of `summary.json`.

use std::collections::HashSet;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};
use trainer_base::text::unused_name;
use trainer_core::Figure;

/// Values under names that plugins choose, in order. NaN is `null` in a file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct Metrics(pub Vec<(String, f64)>);

impl Metrics {
    pub fn new(figures: &[Figure]) -> Self {
        Self(figures.iter().map(|it| (it.name.clone(), it.value)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// As extra keys of an object. `taken` lists its own keys, separated by spaces.
    pub fn serialize_beside<S: Serializer>(&self, taken: &str, to: S) -> Result<S::Ok, S::Error> {
        let mut used = HashSet::new();
        to.collect_map(self.iter().map(|(name, value)| {
            let key =
                unused_name(name, |key| used.contains(key) || taken.split(' ').any(|it| it == key));
            used.insert(key.clone());
            (key, value)
        }))
    }
}

impl From<Map<String, Value>> for Metrics {
    fn from(map: Map<String, Value>) -> Self {
        Self(map.into_iter().map(|(name, it)| (name, it.as_f64().unwrap_or(f64::NAN))).collect())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EvalSummary {
    pub samples: u64,
    pub skipped: u64,
    /// The loss, and then the others.
    #[serde(flatten, serialize_with = "EvalSummary::serialize_metrics")]
    pub metrics: Metrics,
}

impl EvalSummary {
    fn serialize_metrics<S: Serializer>(metrics: &Metrics, to: S) -> Result<S::Ok, S::Error> {
        metrics.serialize_beside("samples skipped", to)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Finished,
    Stopped,
    #[default]
    Failed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub status: Status,
    pub steps: u64,
    /// Of the file `model.safetensors`.
    pub weights_sha256: Option<String>,
    /// The last evaluation.
    pub eval: Option<EvalSummary>,
    pub skipped_samples: Vec<String>,
    pub skipped_steps: Vec<u64>,
    /// Over the training steps after the third; none if there were no such steps.
    pub samples_per_second: Option<f64>,
    /// How many micro-batches each rank computed in training.
    pub micro_batches: Vec<u64>,
}
