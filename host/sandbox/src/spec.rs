//! What a plugin is opened with.

use serde::{Deserialize, Serialize};

use crate::{FieldsAttributes, Grants};

/// The standard plugin that stands for a dataset or a loss in native Python.
pub const PYTHON_PLUGIN: &str = "python";

#[derive(Clone, Serialize, Deserialize)]
pub struct PluginSpec {
    pub name: String,
    pub config: String,
    pub grants: Grants,
    pub fields: FieldsAttributes,
    /// For [`PYTHON_PLUGIN`], once the user has allowed it: the command that starts its workers.
    pub python: Option<Vec<String>>,
}
