//! What every host crate stands on: the limits, the faults, the one way to wait, and shared memory.

mod fault;
pub mod limits;
mod shared;
pub mod text;
pub mod watch;

pub use fault::{Fault, FaultKind};
pub use limits::Limits;
pub use shared::SharedFile;
