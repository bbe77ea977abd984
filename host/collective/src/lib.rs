//! Adds the gradients of a step's micro-batches in one fixed binary tree, whichever ranks hold them.

mod bridge;
mod memory;
mod reduction;
pub mod rehearsal;
mod shared_memory;
mod switchboard;
#[cfg(test)]
mod tests;
pub mod tree;

pub use memory::Geometry;
pub use reduction::Reduction;
pub use shared_memory::Exchange;
pub use switchboard::{Switchboard, Wiring};
