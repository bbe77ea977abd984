//! Reads a line of `events.jsonl`. A key that is missing or of the wrong type is just not known.

use serde_json::{Map, Value};

/// What a rank's time is split into.
pub const PHASES: [&str; 3] = ["loading", "compute", "waiting"];
/// The year 9000, in Unix seconds. Dates with five digits cannot be printed.
const LATEST_TIME: f64 = 2.2e11;

#[derive(Clone, Copy)]
pub struct Event<'a>(pub &'a Map<String, Value>);

impl<'a> Event<'a> {
    pub fn name(self) -> &'a str {
        self.text("event").unwrap_or_default()
    }

    pub fn time(self) -> Option<f64> {
        self.amount("time").filter(|time| *time < LATEST_TIME)
    }

    pub fn step(self) -> Option<u64> {
        self.count("step")
    }

    /// The last step that still counts, if the run goes on from there.
    pub fn goes_back_to(self) -> Option<u64> {
        matches!(self.name(), "started" | "resumed" | "rolled_back").then(|| self.step())?
    }

    pub fn begins_attempt(self) -> bool {
        matches!(self.name(), "started" | "resumed")
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        self.0.get(key)?.as_str()
    }

    pub fn count(self, key: &str) -> Option<u64> {
        self.0.get(key)?.as_u64()
    }

    /// A number that cannot be negative.
    pub fn amount(self, key: &str) -> Option<f64> {
        number(self.0.get(key)?).filter(|amount| *amount >= 0.0)
    }

    pub fn flag(self, key: &str) -> bool {
        self.0.get(key) == Some(&Value::Bool(true))
    }

    pub fn list(self, key: &str) -> &'a [Value] {
        self.0.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn objects(self, key: &str) -> impl Iterator<Item = Event<'a>> + use<'a> {
        self.list(key).iter().filter_map(Value::as_object).map(Event)
    }

    /// What a step or an evaluation measured. Plugins choose most of the names.
    pub fn figures(self) -> impl Iterator<Item = (&'a str, f64)> {
        let counts_skipped = self.name() == "eval";
        self.0.iter().filter_map(move |(key, value)| match key.as_str() {
            "time" | "event" | "step" | "epoch" | "samples" => None,
            "skipped" if counts_skipped => None,
            name => Some((name, number(value)?)),
        })
    }

    /// A step's rates beside `lr`, with their groups' numbers from 1.
    pub fn group_rates(self) -> impl Iterator<Item = (usize, f64)> {
        (1..).zip(self.list("group_lr")).filter_map(|(group, rate)| Some((group, number(rate)?)))
    }

    /// Of one of a `usage` event's ranks.
    pub fn seconds_by_phase(self) -> [f64; 3] {
        PHASES.map(|phase| self.amount(phase).unwrap_or_default())
    }

    pub fn hyperparameters(self) -> impl Iterator<Item = (&'a String, &'a Value)> {
        self.0.get("hyperparameters").and_then(Value::as_object).into_iter().flatten()
    }
}

/// Within `f32`'s range, which TensorBoard stores, and in which no sum of ours overflows.
fn number(value: &Value) -> Option<f64> {
    Some(value.as_f64()?.clamp(f32::MIN.into(), f32::MAX.into()))
}
