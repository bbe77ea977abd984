//! A job on several machines. The first one's supervisor coordinates, as on one machine. Each other
//! runs an agent, which starts its own ranks and relays their commands and reports.

pub mod agent;
mod fingerprint;
mod launch;
mod link;
mod messages;
mod nodes;
mod piece;

pub use fingerprint::Fingerprint;
pub use launch::Launch;
pub use link::Frame;
pub use messages::{ExitReason, ToAgent, ToCoordinator};
pub use nodes::{Cluster, Incoming, NodeEvent};
