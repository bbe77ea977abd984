//! How a fault ends a command.

use trainer_base::Fault;
use trainer_base::command::FAULT;
use trainer_base::output::print_error;

pub fn exit_status(outcome: Result<(), Fault>) -> u8 {
    outcome.inspect_err(|fault| print_error(format_args!("error: {fault}"))).map_or(FAULT, |()| 0)
}
