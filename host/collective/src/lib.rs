//! Adds the gradients of a step's micro-batches in one fixed binary tree, whichever ranks hold them.

mod shared_memory;
mod tree;

pub use shared_memory::{Exchange, Geometry};
