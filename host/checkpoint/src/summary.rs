//! The shapes of `events.jsonl` and `summary.json`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use trainer_base::Fault;
use trainer_base::text::unused_name;
use trainer_base::watch::wall_clock;
use trainer_core::Figure;

/// A JSON object whose keys keep their order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record(Map<String, Value>);

impl Record {
    /// A line of `events.jsonl`, stamped now.
    pub fn event(name: &str) -> Self {
        let time = wall_clock();
        Self::default().with("time", time.as_micros() as f64 / 1e6).with("event", name)
    }

    pub fn fault(number: u64, fault: &Fault) -> Self {
        Self::event("fault")
            .with("number", number)
            .with("kind", fault.kind)
            .with("message", &fault.message)
            .with_place_of(fault)
            .with_known("backtrace", Some(&fault.backtrace).filter(|frames| !frames.is_empty()))
            .with("notes", &fault.notes)
    }

    #[must_use]
    pub fn with_place_of(self, fault: &Fault) -> Self {
        self.with_known("step", fault.step)
            .with_known("rank", fault.rank)
            .with_known("plugin", fault.plugin.as_ref())
            .with_known("plugin_kind", fault.plugin_kind.as_ref())
            .with_known("sample", fault.sample.as_ref())
            .with_known("index", fault.index)
    }

    /// As `events.jsonl` holds it.
    pub fn line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }

    #[must_use]
    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.0.insert(key.to_owned(), serde_json::to_value(value).unwrap_or_default());
        self
    }

    #[must_use]
    pub fn with_known(self, key: &str, value: Option<impl Serialize>) -> Self {
        value.into_iter().fold(self, |record, value| record.with(key, value))
    }

    #[must_use]
    pub fn with_figures(self, figures: &[Figure]) -> Self {
        figures.iter().fold(self, |record, figure| {
            let key = unused_name(&figure.name, |key| record.0.contains_key(key));
            record.with(&key, figure.value)
        })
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
    /// The last evaluation: `samples`, `loss` and each metric.
    pub eval: Option<Record>,
    pub skipped_samples: Vec<String>,
    pub skipped_steps: Vec<u64>,
    /// Over the training steps after the third; none if there were no such steps.
    pub samples_per_second: Option<f64>,
    /// How many micro-batches each rank computed in training.
    pub micro_batches: Vec<u64>,
}
