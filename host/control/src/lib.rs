//! Every decision of a run, as a state machine with no I/O and no clock.
//!
//! A driver feeds the [`Machine`] the ranks' [`Report`]s and the time, and carries out the
//! [`Action`]s that come back. The plugins that have a say reach it through [`Advisers`].

mod advisers;
mod aside;
mod backlog;
mod cut;
mod event;
mod follower;
mod health;
mod machine;
mod mark;
mod order;
mod planner;
mod roster;
mod sampling;
mod saving;
mod schedule;
mod strikes;
mod tally;
#[cfg(test)]
mod tests;
mod trends;

pub use advisers::{Adviser, Advisers, PluginStates};
pub use aside::{BadSample, EVALUATION_SET, SetAside, TRAINING_SET, allowance};
pub use cut::Batching;
pub use event::{Event, Step, Struck};
pub use follower::Follower;
pub use machine::{Action, Ending, Machine, Start};
pub use mark::{Cursor, History, Mark};
pub use order::{
    Command, Confusion, FIRST_WEIGHTS, Membership, MicroBatch, Order, Outcome, Pass, Phase,
    RankFacts, Report, Standing, StateId, Task, Work,
};
pub use saving::{Occasion, SavePolicy, Snapshot};
pub use schedule::{Freeze, Length, Schedule};
pub use tally::{Subtotals, Tally};
