//! How a fault ends a command.

use trainer_base::Fault;
use trainer_base::command::FAULT;
use trainer_base::output::remark;

pub fn exit_status(outcome: Result<(), Fault>) -> u8 {
    outcome.inspect_err(|fault| remark(format_args!("error: {fault}"))).map_or(FAULT, |()| 0)
}
