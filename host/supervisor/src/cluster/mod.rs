//! A job on several machines. The first one's supervisor coordinates, as on one machine. Each other
//! runs an agent, which starts its own ranks and passes on what is said to and by them.

pub mod agent;
mod fingerprint;
mod launch;
mod link;
mod messages;
mod nodes;

pub use fingerprint::Fingerprint;
pub use launch::Launch;
pub use messages::ExitReason;
pub use nodes::{Cluster, Incoming, NodeEvent};
