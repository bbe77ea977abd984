//! Reads and checks a config. It runs no plugin.

mod difference;
mod groups;
mod optimizer;
mod patterns;
mod plugin_table;
pub mod schema;
mod source;
mod tables;
#[cfg(test)]
mod tests;

pub use difference::{Differences, hyperparameters, is_of_evaluation, result_keys};
pub use groups::{GroupTable, check_parameters};
pub use plugin_table::{PluginTable, anchored};
pub use source::Source;
pub use tables::{Config, DEFAULT_FILE, Switch, TRAINABLE_KEY, WEIGHTS_KEY};
