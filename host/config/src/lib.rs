//! Reads and checks a config. It runs no plugin.

mod data;
mod difference;
mod groups;
mod moving_average;
mod optimizer;
mod patterns;
mod plugin_table;
pub mod schema;
mod source;
mod tables;
#[cfg(test)]
mod tests;

pub use difference::{Change, Differences, hyperparameters, is_of_evaluation, result_keys};
pub use groups::{GroupTable, check_parameters};
pub use moving_average::MovingAverage;
pub use plugin_table::{FILE_KEYS, PluginTable, TABLES, anchored, spelt_from};
pub use source::Source;
pub use tables::{
    Config, DEFAULT_FILE, MODEL_KEYS, MOVING_AVERAGES_KEY, Parent, Switch, WEIGHTS_KEY,
};
