//! Adds the gradients of a step's micro-batches in one fixed binary tree, whichever ranks hold them.

mod reduction;
pub mod rehearsal;
mod shared_memory;
pub mod tree;

pub use reduction::Reduction;
pub use shared_memory::{Exchange, Geometry};
