//! Uses what a run has left: `trainer eval`, `predict`, `export` and `compare`.

mod args;
mod compare;
mod eval;
mod exit;
mod export;
mod passes;
mod predict;
mod rows;
mod stored;
mod trained;
mod weights;

pub use args::{CompareArgs, EvalArgs, ExportArgs, PredictArgs};
pub use compare::compare;
pub use eval::eval;
pub use export::export;
pub use predict::predict;
