//! From a config to a run that is ready to start, for training and for the tools alike.

mod cores;
pub mod hardware;
pub mod intent;
pub mod kept;
pub mod libraries;
mod micro_batch;
pub mod preflight;
pub mod rescans;
mod resolve;
pub mod ulimits;

pub use self::resolve::Resolved;
