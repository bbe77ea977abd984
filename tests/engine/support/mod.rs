//! What both test binaries build on.

mod devices;
mod fixtures;
mod net;
mod rig;

pub use devices::{DEVICE_VARIABLE, survey};
pub use fixtures::{Case, Expected, ReplayRecord, cotangent, noise, read};
pub use net::Net;
pub use rig::{ADAMW, KEY, Rig, SGD, one_term};
