//! The `trainer` command: a supervisor, one of the ranks that a supervisor starts, or a tool for a
//! run folder, a plugin or the machine.

mod backend;
mod blueprint;
mod catalog;
mod cli;
mod cluster;
mod config;
mod confusion;
mod conv_methods;
mod description;
mod doctor;
mod gpu_plan;
mod identity;
mod init;
mod journal;
mod keys;
mod logging;
mod plugin;
mod programs;
mod protocol;
mod rank;
mod recipe;
mod refusal;
mod replay;
mod result;
mod runner;
mod setup;
mod signals;
mod site;
mod state;
mod status;
mod supervisor;
mod tool;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub use crate::catalog::StandardPlugins;
use crate::cli::{Cli, Command};

const BAD_INPUT: u8 = 2;
const FAULT: u8 = 3;

/// `standard_plugins` are those that the binary carries.
pub fn main(standard_plugins: StandardPlugins) -> ExitCode {
    trainer_base::panics::end_process_on_panic(FAULT);
    trainer_base::tuning::spare_address_space();
    catalog::carry(standard_plugins);
    let cli = Cli::parse();
    match cli.command {
        Some(Command::Eval(args)) => tool::run(|| result::eval(&args)),
        Some(Command::Predict(args)) => tool::run(|| result::predict(&args)),
        Some(Command::Export(args)) => tool::run(|| result::export(&args)),
        Some(Command::Status(args)) => status::main(&args),
        Some(Command::Replay(args)) => replay::main(&args),
        Some(Command::Doctor(args)) => tool::run(|| doctor::main(&args)),
        Some(Command::GpuPlan(args)) => tool::run(|| gpu_plan::main(&args)),
        Some(Command::Init(args)) => tool::run(|| init::main(&args).map(|()| 0)),
        Some(Command::Plugin(command)) => tool::run(|| plugin::main(command)),
        Some(Command::Keys { json }) => {
            config::say_keys(json);
            tool::exit_with(Ok(0))
        }
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "trainer", &mut script);
            tool::write_out(script);
            tool::exit_with(Ok(0))
        }
        Some(Command::Rank { .. }) => rank::main(),
        Some(Command::Probe { probe }) => setup::libraries::answer_probe(&probe),
        Some(Command::DoctorWorker { suite, first }) => doctor::serve(&suite, first),
        None => supervisor::main(cli.train),
    }
}
