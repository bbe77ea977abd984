//! Turns checked graphs into plans that a [`Device`] can run.
//!
//! A graph's operations are lowered onto a tape of a few [`Kernel`]s, the tape is differentiated,
//! and what is needed of it gets places in one arena. Nothing here depends on the device.

mod autodiff;
mod cache;
mod describe;
mod device;
mod fusion;
mod gradients;
mod groups;
mod instruction;
mod kernel;
mod layout;
mod lower;
mod optimizer;
mod plan;
mod state_layout;
mod tape;
mod view;

pub use cache::PlanCache;
pub use device::{Device, Precision, StepResult, check_len, read_variables};
pub use fusion::{Chain, LONGEST_CHAIN, Link, Operand, Task};
pub use groups::GroupSpec;
pub use instruction::{Buffer, Instruction, Place};
pub use kernel::{Convolution, Fold, Heads, Kernel, Lines, Lookup, Matmul, Rows, Windows};
pub use layout::{BufferRule, BufferUpdate, GradientSum, Layout, Parameter, Slot, check_objective};
pub use optimizer::{Method, OptimizerSpec};
pub use plan::{LossSource, Plan, PlanRequest, Seed, Upload};
pub use state_layout::{StateLayout, StateTensor};
pub use view::{Axis, View};
