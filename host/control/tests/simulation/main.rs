//! The machine among model ranks and scripted plugins, with time in the test's hands.
//!
//! [`world`] runs a [`scenario`], [`chaos`] disturbs it, and [`oracle`] judges it.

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
