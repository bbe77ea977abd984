//! What both test binaries build on.

mod devices;
mod fixtures;
mod harness;
mod net;

pub use devices::{DEVICE_VARIABLE, survey};
pub use fixtures::{Case, Expected, GraphSpec, cotangent, noise, read};
pub use harness::{ADAMW, Harness, KEY, SGD, one_term};
pub use net::Net;
