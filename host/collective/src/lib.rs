//! Adds the gradients of a step's micro-batches in one fixed binary tree, whichever ranks hold them.

mod all_reduce;
mod memory;
mod peer_listener;
pub mod self_test;
mod shared_memory;
mod tcp;
#[cfg(test)]
mod tests;
pub mod tree;
mod waiting;

pub use all_reduce::AllReduce;
pub use memory::ShmLayout;
pub use peer_listener::{PeerListener, Topology};
pub use shared_memory::{Extent, ShmAllReduce};
pub use waiting::TIMEOUT_SETTING;
