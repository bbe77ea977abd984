//! What a run's config says of a model's variables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{ElementType, Method};

/// By name: the tensors whose starting values are floats of 16 bits.
pub type StoredTypes = BTreeMap<String, ElementType>;

/// Full names, in which `*` matches any text and `?` one character.
pub fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
}

/// What is left of a name below a module, if it lies there.
pub fn below<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    let rest = name.strip_prefix(module)?;
    if module.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// Both are modules, or single tensors. The whole model is the module with no name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MovingAverageSpec {
    pub of: String,
    pub copy: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupSpec {
    pub patterns: Vec<String>,
    pub weight_decay: Option<f64>,
    pub method: Option<Method>,
    /// For the whole run.
    pub is_frozen: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayoutSpec {
    /// A parameter is in the first that takes it, counted from 1. Group 0 has the rest.
    pub groups: Vec<GroupSpec>,
    /// Patterns. Any other parameter is frozen.
    pub trainable: Option<Vec<String>>,
    /// New heads and adapters are trained too, whatever `trainable` says.
    pub trains_new: bool,
    /// Each layer's learning rate, over that of the layer after it.
    pub layer_decay: Option<f64>,
    /// Biases and vectors have no weight decay, unless their group gives one.
    pub decays_only_matrices: bool,
    /// The momentum of the parameters' moving average, if there is one.
    pub average: Option<f32>,
    pub moving_averages: Vec<MovingAverageSpec>,
    /// Passes read bfloat16 copies of the weights that they would otherwise cast.
    pub has_master_weights: bool,
    pub stored: StoredTypes,
}
