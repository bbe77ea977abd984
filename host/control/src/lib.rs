//! Every decision of a run, as a state machine with no I/O and no clock.
//!
//! A driver feeds the [`Machine`] the ranks' [`Report`]s and the time, and carries out the
//! [`Action`]s that come back. The plugins that have a say reach it through [`Advisers`].

mod cut;
mod health;
mod machine;
mod order;
mod planner;
mod sampling;
mod tally;
#[cfg(test)]
mod tests;

pub use cut::Batching;
pub use machine::{Action, Machine};
pub use order::{MicroBatch, Order, Outcome, Pass, Phase, Report, Task, Work};
pub use planner::{Adviser, Advisers, Event, Schedule};
pub use tally::Tally;
