//! The one way to run a step. Ranks, `eval`, `predict`, `replay` and `plugin check` all call [`Executor`].

mod backend;
pub mod confusion;
mod conv_methods;
mod hardware;
mod journal;
mod library;
mod loss;
mod metrics;
mod micro_batch;
mod plans;
mod replay_record;
mod run_spec;
mod shard;
pub mod state;
mod steps;
mod transforms;
mod whole_batch;

pub use backend::{Backend, on_device};
pub use conv_methods::ConvMethods;
pub use hardware::{Gpus, Hardware};
pub use journal::{Journaled, Stateful};
pub use library::Library;
pub use loss::LossRunner;
pub use metrics::MetricAccumulators;
pub use micro_batch::{Input, Output, load_for, observe};
pub use plans::{Criterion, ModelSource, PlanKey, Plans};
pub use replay_record::{Call, ReplayRecord, StatefulCall};
pub use run_spec::{DATA_KEYS, DataSpec, GraphTransform, NetworkSpec, RunSpec, rank_facts};
pub use shard::{Round, Shard};
pub use steps::{Backward, Executor, OnRetry, TrainOptions, cannot_start, not_finite};
pub use whole_batch::{Gather, Part};
