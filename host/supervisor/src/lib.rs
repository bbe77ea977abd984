//! The process that the user starts. It checks the run, starts the ranks, drives the coordinator
//! and writes the run folder; or, on another machine, serves the process that does.

mod announce;
mod args;
mod checkpoint_writer;
mod cluster;
mod control_plugins;
mod digest_log;
mod driver;
mod folder_claim;
mod job;
mod job_status;
mod local_ranks;
mod parent;
mod recorder;
mod resume;
mod retries;
mod sample_names;
mod save_check;
mod sent_orders;
mod signals;

pub use args::{MachinesArgs, TrainArgs};
pub use cluster::{Fingerprint, Frame, Launch, ToAgent, ToCoordinator};
pub use job::main;
