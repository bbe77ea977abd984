//! The host's side of the `attributes` interface.

use std::collections::BTreeMap;

use trainer_core::attributes::{FieldAttributes, VariableAttributes};

use crate::bindings::trainer::plugin::attributes::{Host, Subject};
use crate::imports::Context;

/// By the field's name.
pub type FieldsAttributes = BTreeMap<String, FieldAttributes>;

/// What one instance has been given, or has set.
#[derive(Default)]
pub(crate) struct Attributes {
    pub fields: FieldsAttributes,
    pub variables: BTreeMap<String, VariableAttributes>,
    /// Of all that it has set, since its variables' were last taken.
    pub bytes: usize,
}

impl Host for Context {
    fn set(&mut self, subject: Subject, name: String, json: String) -> Result<(), String> {
        self.attributes.bytes += size_of::<VariableAttributes>() + name.len() + json.len();
        self.fitting(self.attributes.bytes as u64)?;
        let Attributes { fields, variables, .. } = &mut self.attributes;
        let parsed = match subject {
            Subject::Field => {
                serde_json::from_str(&json).map(|it| _ = fields.insert(name.clone(), it))
            }
            Subject::Variable => {
                serde_json::from_str(&json).map(|it| _ = variables.insert(name.clone(), it))
            }
        };
        parsed.map_err(|error| format!("the attributes of `{name}`: {error}"))
    }

    fn get(&mut self, subject: Subject, name: String) -> String {
        let json = match subject {
            Subject::Field => self.attributes.fields.get(&name).map(serde_json::to_string),
            Subject::Variable => self.attributes.variables.get(&name).map(serde_json::to_string),
        };
        json.and_then(Result::ok).unwrap_or_else(|| "{}".into())
    }
}
