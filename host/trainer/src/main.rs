//! The `trainer` command: a supervisor, or one of the ranks that a supervisor starts.

mod blueprint;
mod catalog;
mod cli;
mod config;
mod logging;
mod programs;
mod protocol;
mod rank;
mod supervisor;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    match cli.command {
        Some(cli::Command::Rank { .. }) => rank::main(),
        None => supervisor::main(&cli.train),
    }
}
