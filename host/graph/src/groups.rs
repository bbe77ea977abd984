//! Groups of parameters, chosen by name.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupSpec {
    /// Full names, in which `*` matches any text and `?` one character.
    pub patterns: Vec<String>,
    pub weight_decay: Option<f64>,
}

impl GroupSpec {
    pub fn takes(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }
}
