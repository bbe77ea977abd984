//! Uses a run's weights: `trainer eval`, `predict` and `export`.

mod args;
mod destination;
mod eval;
mod exit;
mod export;
mod passes;
mod predict;
mod rows;
mod trained;
mod weights;

pub use args::{EvalArgs, ExportArgs, PredictArgs};
pub use eval::eval;
pub use export::export;
pub use predict::predict;
