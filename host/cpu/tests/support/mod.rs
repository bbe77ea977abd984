//! What both test binaries build on.

mod fixtures;
mod net;
mod rig;

pub use fixtures::{Case, Expected, Recipe, cotangent, noise, read};
pub use net::Net;
pub use rig::{ADAMW, KEY, Rig, SGD, one_term};
