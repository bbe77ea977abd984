//! Checks a GPU's kernels against the CPU's, on first use and for `trainer doctor`, and counts and
//! times what a step launches.

pub mod cases;
mod first_use;
pub mod operations;
mod patterns;
pub mod report;
mod standalone;
pub mod timings;
mod trial;

pub use first_use::{FirstUse, trials};
use trainer_core::Error;

/// Why a check has failed.
#[derive(Debug)]
pub enum Failure {
    /// The GPU works, and gives different numbers from the CPU.
    Mismatch(String),
    /// After this the GPU may be of no more use to the process.
    Device(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Device(error)
    }
}
