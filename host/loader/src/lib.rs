//! From sample indices to micro-batches: dataset, transforms and collation, on threads that work
//! ahead of the device.

mod class_order;
mod collate;
mod conform;
mod load;
mod pipeline;
mod prefetch;
pub mod python;
mod subset;

pub use conform::{check as check_sample, check_batch};
pub use load::Load;
pub use pipeline::{Pipeline, Source};
pub use prefetch::{LoadStats, Loaded, Loader, Ready, Request, Staged, Stager};
pub use subset::Subset;
