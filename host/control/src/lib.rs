//! Every decision of a run, as a state machine with no I/O and no clock.
//!
//! A driver feeds the [`Coordinator`] the ranks' [`Report`]s and the time, and carries out the
//! [`Action`]s that come back. The plugins that influence decisions are called through
//! [`ControlPlugins`].

mod backlog;
mod batching;
mod control_plugins;
mod coordinator;
mod decay;
mod early_stopping;
mod eval_order;
mod failure_counts;
mod health;
mod length;
mod loss_formula;
mod notice;
mod order;
mod order_gate;
mod planner;
mod rank_table;
mod sampling;
mod saving;
mod schedule;
mod skipped;
mod train_state;
mod trends;

pub use batching::{Batching, couples_samples};
pub use control_plugins::{ControlPlugin, ControlPlugins, PluginStates};
pub use coordinator::{Action, Coordinator, Ending, Start};
pub use decay::{Decay, DecayCurve};
pub use early_stopping::EarlyStopping;
pub use eval_order::EvalOrder;
pub use length::Length;
pub use loss_formula::{EvalTotals, LossFormula};
pub use notice::{FailedWork, Notice, Step};
pub use order::{
    Command, Confusion, INITIAL_WEIGHTS, Membership, MicroBatch, Order, Outcome, Pass, Phase,
    RankFacts, Report, StateDigest, StateId, Task, Work,
};
pub use order_gate::OrderGate;
pub use saving::{CheckpointReason, SavePolicy, Snapshot};
pub use schedule::{Freeze, Schedule};
pub use skipped::{BadSample, EVALUATION_SET, SkippedSamples, TRAINING_SET, allowance};
pub use train_state::{Cursor, History, TrainState};
