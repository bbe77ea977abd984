//! Shared by every host crate: limits, faults, waits with deadlines, and shared memory.

pub mod cache;
mod clock;
pub mod command;
mod config_error;
pub mod destination;
mod fault;
pub mod files;
pub mod limits;
pub mod logging;
pub mod memory;
pub mod output;
pub mod panics;
pub mod process;
pub mod profile;
mod shared;
pub mod shutdown;
mod sync;
pub mod text;
pub mod thread_status;
pub mod tuning;
pub mod watch;

pub use clock::wall_clock;
pub use config_error::ConfigError;
pub use fault::{Fault, FaultKind};
pub use limits::Limits;
pub use shared::{Handle, SharedFile};
pub use sync::lock;
