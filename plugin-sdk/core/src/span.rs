//! Lengths of training, for schedulers and for stages.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Progress;

/// A length of training, written as `10`, `"10 steps"`, `"2 epochs"` or `"0.5 epochs"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    /// A number of steps.
    Steps(u64),
    /// A number of epochs, which need not be whole.
    Epochs(f64),
}

impl Default for Span {
    fn default() -> Self {
        Self::Steps(0)
    }
}

impl Span {
    /// Whether it is no steps, or no epochs.
    pub fn is_zero(self) -> bool {
        matches!(self, Self::Steps(0) | Self::Epochs(0.0))
    }

    /// The nearest number of steps, if every epoch is as long as the present one.
    pub fn steps(self, progress: &Progress) -> u64 {
        match self {
            Self::Steps(steps) => steps,
            Self::Epochs(epochs) => (epochs * progress.steps_in_epoch as f64).round() as u64,
        }
    }

    /// Whether this much training is done, even where epochs differ in length.
    pub fn is_over(self, progress: &Progress) -> bool {
        match self {
            Self::Steps(steps) => progress.step >= steps,
            Self::Epochs(epochs) => {
                let end = (epochs as u64, Self::Epochs(epochs.fract()).steps(progress));
                (progress.epoch, progress.step_in_epoch) >= end
            }
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let singular = text.strip_suffix('s').unwrap_or(text);
        if let Some(steps) = singular.strip_suffix("step") {
            return steps.trim_end().parse().ok().map(Self::Steps);
        }
        let epochs: f64 = singular.strip_suffix("epoch")?.trim_end().parse().ok()?;
        (epochs.is_finite() && epochs >= 0.0).then_some(Self::Epochs(epochs))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpanVisitor)
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "title": "span", "type": ["integer", "string"] })
    }
}

struct SpanVisitor;

impl Visitor<'_> for SpanVisitor {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a whole number of steps, or a span such as "10 steps" or "0.5 epochs""#)
    }

    fn visit_u64<E: de::Error>(self, steps: u64) -> Result<Span, E> {
        Ok(Span::Steps(steps))
    }

    fn visit_i64<E: de::Error>(self, steps: i64) -> Result<Span, E> {
        let negative = |_| E::invalid_value(Unexpected::Signed(steps), &self);
        steps.try_into().map(Span::Steps).map_err(negative)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
        Span::parse(text).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Steps(steps) => serializer.collect_str(&format_args!("{steps} steps")),
            Self::Epochs(epochs) => serializer.collect_str(&format_args!("{epochs} epochs")),
        }
    }
}
