//! `trainer plugin`: its arguments, single calls and the conformance suite.

mod args;
mod batches;
mod call;
mod check;
mod commands;
mod epochs;
mod failure;
mod harness;
mod network;
mod schedule;

pub use args::PluginCommand;
pub use commands::main;
