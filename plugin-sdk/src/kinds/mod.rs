//! One trait for each kind of plugin.
//!
//! Each has a `Config`, read from the plugin's table by [`config::parse`](crate::config::parse).
//! Only samplers and schedulers may change between calls.

mod data;
mod network;
mod stateful;

pub use data::{Dataset, Transform};
pub use network::{GraphLoss, Metric, Model, SandboxLoss};
pub use stateful::{Sampler, Scheduler};
