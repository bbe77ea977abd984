//! The `trainer` command: a supervisor, one of the ranks that a supervisor starts, or a tool for a
//! run folder, a plugin or the machine.

mod args;
mod init;
mod keys;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use trainer_base::command;
use trainer_base::command::FAULT;
pub use trainer_setup::catalog::StandardPlugins;

use crate::args::{Cli, Command};

/// `standard_plugins` are those that the binary carries.
pub fn main(standard_plugins: StandardPlugins) -> ExitCode {
    trainer_base::panics::end_process_on_panic(FAULT);
    trainer_base::tuning::spare_address_space();
    trainer_setup::catalog::carry(standard_plugins);
    let cli = Cli::parse();
    if cli.allow_python {
        trainer_setup::python::allow();
    }
    trainer_fit::stop_with_caller();
    match cli.command {
        Some(Command::Eval(args)) => command::run(|| trainer_inference::eval(&args)),
        Some(Command::Predict(args)) => command::run(|| trainer_inference::predict(&args)),
        Some(Command::Export(args)) => command::run(|| trainer_inference::export(&args)),
        Some(Command::Compare(args)) => command::run(|| trainer_inference::compare(&args)),
        Some(Command::Status(args)) => status::main(&args),
        Some(Command::Replay(args)) => trainer_diagnostics::replay::main(&args),
        Some(Command::Doctor(args)) => command::run(|| trainer_diagnostics::doctor::main(&args)),
        Some(Command::GpuPlan(args)) => command::run(|| trainer_diagnostics::gpu_plan::main(&args)),
        Some(Command::Init(args)) => command::run(|| init::main(&args).map(|()| 0)),
        Some(Command::Plugin(command)) => command::run(|| trainer_plugin_tools::main(command)),
        Some(Command::Keys { json }) => {
            keys::print_keys(json);
            command::exit_with(Ok(0))
        }
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "trainer", &mut script);
            trainer_base::output::write_out(script);
            command::exit_with(Ok(0))
        }
        Some(Command::Fit(command)) => command::run(|| trainer_fit::main(command)),
        Some(Command::Rank { .. }) => trainer_rank::main(),
        Some(Command::Probe { probe }) => trainer_setup::libraries::answer_probe(&probe),
        Some(Command::DoctorWorker { suite, first }) => {
            trainer_diagnostics::doctor::serve(&suite, first)
        }
        None => trainer_supervisor::main(cli.train),
    }
}
