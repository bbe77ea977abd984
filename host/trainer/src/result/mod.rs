//! Using a run's weights: `trainer eval`, `predict` and `export`.

mod destination;
mod eval;
mod export;
mod passes;
mod predict;
mod rows;
mod trained;
mod weights;

use trainer_base::Fault;

pub use self::eval::main as eval;
pub use self::export::main as export;
pub use self::predict::main as predict;
use crate::FAULT;
use crate::tool::remark;

fn exit_status(outcome: Result<(), Fault>) -> u8 {
    outcome.inspect_err(|fault| remark(format_args!("error: {fault}"))).map_or(FAULT, |()| 0)
}
