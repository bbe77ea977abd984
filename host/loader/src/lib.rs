//! From sample indices to micro-batches: dataset, transforms and collation, on threads that work
//! ahead of the device.

mod collate;
mod conform;
mod pipeline;
mod prefetch;

pub use conform::check_batch;
pub use pipeline::{Load, Pipeline, Source};
pub use prefetch::{Loaded, Loader, Request};
