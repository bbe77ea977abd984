//! The one way to run a step. Ranks, `eval`, `predict`, `replay` and `plugin check` all call [`Executor`].

mod backend;
pub mod confusion;
mod conv_methods;
mod hardware;
mod journal;
mod library;
mod plans;
mod replay_record;
mod run_spec;
pub mod state;
mod steps;

pub use backend::Backend;
pub use conv_methods::ConvMethods;
pub use hardware::{Gpus, Hardware};
pub use journal::{Journaled, Stateful};
pub use library::Library;
pub use plans::{Programs, Purpose};
pub use replay_record::{Ask, Call, Recipe};
pub use run_spec::{Blueprint, DATA_KEYS, DataSpec, NetworkSpec, rank_facts};
pub use steps::{Forward, Runner, cannot_start, load_for, observe, on_device};
