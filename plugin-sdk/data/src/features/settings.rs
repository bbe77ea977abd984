//! The keys that say how a table's columns are encoded.

use trainer_sdk::host::attributes::{self, ColumnEncoding};
use trainer_sdk::prelude::*;

/// Columns of categories. Each becomes one-hot, with a place for values that training has not seen.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Categorical(Vec<String>);

/// Columns of categories that the model embeds, as `mlp` does. They become the field `categories`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Embedded(Vec<String>);

/// What stands in for a missing number: the training set's `"mean"` or `"median"`, or a number. A
/// column that has gaps in training gains another that marks them. By default, a gap is an error.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be \"mean\", \"median\" or a number")]
pub enum Missing {
    Typical(Typical),
    Value(f32),
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Typical {
    Mean,
    Median,
}

/// Gives each column of numbers a mean of 0 and a standard deviation of 1, in the training set.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Standardize(bool);

/// Standardizes a regression target for the model and the loss. Metrics and predictions stay in its
/// own units. By default it does so [where it is needed](datasets.md#categories-gaps-and-scales).
#[derive(Clone, Copy, Deserialize, JsonSchema)]
pub struct ScaleLabel(bool);

#[derive(Default)]
pub struct Settings {
    pub(super) categorical: Vec<String>,
    pub(super) embedded: Vec<String>,
    pub(super) missing: Option<Missing>,
    pub(super) standardizes: bool,
    pub(super) scales_label: Option<bool>,
    pub(super) has_shape: bool,
}

impl Settings {
    /// Once there are statistics of the training set, those say how its columns are read.
    pub fn new(
        (Categorical(categorical), Embedded(embedded), missing): (
            Categorical,
            Embedded,
            Option<Missing>,
        ),
        Standardize(standardizes): Standardize,
        scale_label: Option<ScaleLabel>,
        has_shape: bool,
    ) -> Self {
        let Some(columns) = attributes::of_field("input").statistics else {
            let scales_label = scale_label.map(|it| it.0);
            return Self { categorical, embedded, missing, standardizes, scales_label, has_shape };
        };
        let mut settings = Self { standardizes: !columns.is_empty(), ..Self::default() };
        for column in columns {
            match column.encoding {
                ColumnEncoding::Number { fill, .. } => {
                    settings.missing = fill.map(|it| Missing::Value(it as f32))
                }
                _ => settings.categorical.push(column.name),
            }
        }
        settings
    }

    pub fn all_categorical(&self) -> impl Iterator<Item = &String> {
        self.categorical.iter().chain(&self.embedded)
    }

    /// The first key that changes the features, if any does.
    pub(super) fn encoding_key(&self) -> Option<&'static str> {
        let keys = [
            ("categorical", !self.categorical.is_empty()),
            ("embedded", !self.embedded.is_empty()),
            ("missing", self.missing.is_some()),
            ("standardize", self.standardizes),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }
}
