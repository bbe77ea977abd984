//! A plugin in a config, with the data and the other plugins that it takes to try it.

mod configs;
mod table;

pub use configs::{Harnesses, is_the_hosts};
pub use table::{EVAL, Harness, TRAIN, spread};
