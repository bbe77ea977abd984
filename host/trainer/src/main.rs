//! The `trainer` command: a supervisor, one of the ranks that a supervisor starts, or a tool for a
//! run folder or the machine.

mod backend;
mod blueprint;
mod catalog;
mod cli;
mod config;
mod doctor;
mod logging;
mod programs;
mod protocol;
mod rank;
mod recipe;
mod replay;
mod runner;
mod state;
mod status;
mod supervisor;

use std::process::ExitCode;

use clap::Parser;

use crate::cli::{Cli, Command};

const BAD_INPUT: u8 = 2;
const FAULT: u8 = 3;

fn main() -> ExitCode {
    let cli = Cli::parse();
    match cli.command {
        Some(Command::Status(args)) => status::main(&args),
        Some(Command::Replay(args)) => replay::main(&args),
        Some(Command::Doctor(args)) => doctor::main(args),
        Some(Command::Rank { .. }) => rank::main(),
        None => supervisor::main(&cli.train),
    }
}
