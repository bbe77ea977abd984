//! What NVIDIA's software on this machine is: where it lies, whether it works, and loading it.

mod gpu;
mod library;
mod places;
mod survey;

pub use gpu::{Driver, Gpu};
pub use library::{Libraries, Library, LibraryKind, Probe, Version};
pub use survey::{Finding, Survey, no_driver};
