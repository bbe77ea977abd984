//! `trainer plugin`: scaffolds, builds and the conformance suite.

mod args;
mod check;
mod commands;
mod inspect;
mod plugin_file;
mod scaffold;

pub use args::PluginCommand;
pub use commands::main;
