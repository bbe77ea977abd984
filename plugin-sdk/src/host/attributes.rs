//! What a [`Field`](crate::Field) or a variable's declaration cannot say.

pub use trainer_core::attributes::{
    ClassOrder, ColumnEncoding, ColumnStatistics, FieldAttributes, FilePlace, FloatType, SavedType,
    Units, VariableAttributes,
};

use super::{Subject, services};
use crate::{Error, Result};

/// For a model, by the end of its first `build`.
pub fn set_variable(name: &str, attributes: &VariableAttributes) -> Result<()> {
    let json = serde_json::to_string(attributes)?;
    services::set_attributes(Subject::Variable, name, &json).map_err(Error::new)
}

/// For a dataset, by the end of `describe`; or for a transform, in `open`.
pub fn set_field(name: &str, attributes: &FieldAttributes) -> Result<()> {
    let json = serde_json::to_string(attributes)?;
    services::set_attributes(Subject::Field, name, &json).map_err(Error::new)
}

/// Those that this plugin has set, or else that came with the field. Keys of a later SDK are left
/// out.
pub fn of_field(name: &str) -> FieldAttributes {
    let all: serde_json::Value = services::field_attributes(name).parse().unwrap_or_default();
    fn known<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> Option<T> {
        T::deserialize(value).ok()
    }
    FieldAttributes {
        class_order: known(&all["class_order"]),
        units: known(&all["units"]),
        ignore_index: known(&all["ignore_index"]),
        padded_lengths: known(&all["padded_lengths"]).unwrap_or_default(),
        must_be_read: all["must_be_read"] == true,
        overlap: known(&all["overlap"]).unwrap_or_default(),
        statistics: known(&all["statistics"]),
        held_out: known(&all["held_out"]).unwrap_or_default(),
    }
}
