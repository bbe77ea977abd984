use serde::{Deserialize, Serialize};

/// Something that a plugin's results are meant to depend on, where that is usually a mistake.
/// `trainer plugin check` then reports it, and does not fail it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dependence {
    /// A model draws at random in evaluation, as with Monte Carlo dropout.
    Randomness,
    /// In evaluation, a model's output for a sample depends on the others in its micro-batch.
    Batch,
    /// A model, loss or metric does not mask padding.
    Padding,
    /// In evaluation a model reads the labels, as with teacher forcing.
    Target,
    /// A loss or metric uses samples whose target is ignored, as semi-supervised ones do.
    Unlabelled,
    /// A metric depends on the order of the samples.
    Order,
}

impl Dependence {
    /// Where a plugin's JSON Schema lists them.
    pub const SCHEMA_KEY: &str = "x-depends-on";
}
