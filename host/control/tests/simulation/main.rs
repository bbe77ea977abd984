//! The coordinator with simulated ranks, scripted plugins and a simulated clock.
//!
//! [`world`] runs a [`scenario`], [`chaos`] injects faults, and [`oracle`] checks the result.

mod chaos;
mod meter;
mod oracle;
mod rank;
mod scenario;
mod script;
mod world;

mod blame;
mod budgets;
mod checkpoints;
mod planning;
mod scale;
mod seeds;
mod warnings;
