//! What the contract's records cannot say of a variable or a field. It crosses as JSON, so a new
//! key needs no new contract.

use serde::{Deserialize, Serialize};

/// What is known of a variable beyond its declaration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VariableAttributes {
    /// Its type in weights files. It is computed as float32 regardless.
    pub dtype: SavedType,
    /// For a frozen variable of whole numbers that float32 cannot hold: what is saved.
    pub values: Option<Vec<i64>>,
    /// Where the host reads its initial values from, in place of its `Init`.
    pub file: Option<FilePlace>,
    /// Other names that a weights file may have it under.
    pub also_named: Vec<String>,
    /// It belongs to a new head or an adapter. A weights file may lack it, and LoRA leaves it
    /// trained.
    pub is_new: bool,
    /// Patterns of the tensors in a weights file that the model has no use for, such as another
    /// head's.
    pub replaces: Vec<String>,
}

/// Little-endian floats, in row-major order, in a file that the plugin may read. They must be
/// finite, though a frozen variable may hold infinities.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilePlace {
    /// As the plugin would open it.
    pub path: String,
    /// Of the first element, in bytes.
    pub offset: u64,
    /// A variable that stays frozen is also held in this type.
    #[serde(default)]
    pub dtype: FloatType,
}

/// A type of float in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum FloatType {
    #[default]
    Float32,
    Bfloat16,
    Float16,
}

/// A type of element in a weights file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum SavedType {
    #[default]
    Float32,
    Int64,
    Int32,
    Uint8,
    Bool,
}

/// What is known of a field beyond its description.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FieldAttributes {
    /// How its classes are matched to the training set's. By default, by name, unless its own are
    /// "0", "1" and so on, or the training set's are and its own are words.
    pub class_order: Option<ClassOrder>,
    /// What its values are.
    pub units: Option<Units>,
    /// From the host, for a dataset: a negative label that the loss ignores, and so is no class.
    pub ignore_index: Option<i64>,
    /// In increasing order. The host pads a micro-batch's first axis to the least that holds it, so
    /// that there are few shapes.
    pub padded_lengths: Vec<usize>,
    /// A model that does not read the field would be wrong, and is refused.
    pub must_be_read: bool,
    /// How many of the samples that follow one share data with it.
    pub overlap: u64,
    /// How a dataset encodes it. The host keeps the training set's with the run, and gives them to
    /// every later instance and set. It undoes the scaling of a `target` for metrics and
    /// predictions.
    pub statistics: Option<Vec<ColumnStatistics>>,
    /// From the host, with `input`: the samples that statistics must leave out, in order.
    pub held_out: Vec<u64>,
}

/// What a training set has shown of one column of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnStatistics {
    /// As in the file.
    pub name: String,
    /// How its cells become elements.
    pub encoding: ColumnEncoding,
}

/// How a column's cells become elements of a field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnEncoding {
    /// `(cell - mean) / std`.
    Number {
        /// 0 if it is not scaled.
        mean: f64,
        /// 1 if it is not scaled.
        std: f64,
        /// What stands in for an empty cell, if any may be.
        fill: Option<f64>,
        /// A second element is 1 where the cell is empty.
        marks_gaps: bool,
    },
    /// An element for each of these values, and a last one for any other.
    OneHot(Vec<String>),
    /// A class for each of these values, and a last one for any other.
    Embedded(Vec<String>),
}

/// What tells two sets' classes to be the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClassOrder {
    /// Their names, even if those look like numbers.
    ByName,
    /// Their places in the list, whatever they are called.
    ByNumber,
}

/// What a field's values measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Units {
    /// An image's brightness from 0 to 255, as a uint8 field's always is.
    Levels,
}
