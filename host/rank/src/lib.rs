//! A rank process, and the protocol that its supervisor speaks with it.

mod link;
mod micro_batches;
mod previews;
mod probe;
mod process;
pub mod protocol;
mod training;
mod verification;
mod worker;

pub use process::main;
