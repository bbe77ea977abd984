//! A table's categories, gaps and scales.
//!
//! The index holds each row as its file has it: a number, NaN for a gap, or the number of a
//! category. [`Encoded`] makes samples of those by statistics of the training set, which the host
//! keeps.

mod cells;
mod encoded;
mod settings;
mod statistics;

pub use cells::{Cells, Vocabularies};
pub use encoded::{Encoded, Tabular};
pub use settings::{Categorical, Embedded, Missing, ScaleLabel, Settings, Standardize};
