//! Adds the gradients of a step's micro-batches in one fixed binary tree, whichever ranks hold them.

mod bridge;
mod reduction;
pub mod rehearsal;
mod shared_memory;
mod switchboard;
#[cfg(test)]
mod tests;
pub mod tree;

pub use reduction::Reduction;
pub use shared_memory::{Exchange, Geometry};
pub use switchboard::{Switchboard, Wiring};
