//! From a config to a run that is ready to start: plugins resolved, data checked, identity
//! compared.

pub mod catalog;
mod compute;
pub mod datasets;
mod eval_order;
pub mod hardware;
mod holdout;
pub mod identity;
mod initial_state;
pub mod intent;
mod kept;
mod labels;
pub mod libraries;
pub mod memory;
pub mod micro_batch;
mod observed;
mod plans;
pub mod preflight;
pub mod python;
mod rescans;
mod resolve;
mod standard;
pub mod trials;
pub mod ulimits;

pub use compute::{Compute, Device, Tasks, up_to};
pub use eval_order::eval_order;
pub use initial_state::{empty_state, first_weights, load_weights, starting_state};
pub use kept::{KeptFile, KeptFiles};
pub use plans::open_plans;
pub use rescans::{Rescans, check_rescannable};
pub use resolve::{Resolved, sandbox};
pub use standard::TOKENIZED;
