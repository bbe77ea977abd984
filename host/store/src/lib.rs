//! The run folder. Every write is under `limits.io`, and every whole file appears at once.

mod events;
mod folder;
mod weights;

pub use events::{Record, Status, Summary};
pub use folder::{RunFolder, StoreError};
pub use weights::{Weight, encode_weights};
