//! What a plugin is opened with.

use serde::{Deserialize, Serialize};

use crate::{FieldsAttributes, Grants};

#[derive(Clone, Serialize, Deserialize)]
pub struct PluginSpec {
    pub name: String,
    pub config: String,
    pub grants: Grants,
    pub fields: FieldsAttributes,
}
