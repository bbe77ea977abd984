//! Turns checked graphs into plans that a [`Device`] can run. Nothing here depends on the device.
//!
//! | Module | What it does |
//! |---|---|
//! | `ir` | Joins the model and the loss in one typed, shaped graph |
//! | `passes` | Rewrite that graph: patterns become fused operations, and casts go in |
//! | `ops` | Lower each operation, and its gradient, onto the `tape` |
//! | `plan` | Fuses the tape's elementwise work, and gives each value a place in one arena |

mod autodiff;
mod cache;
mod device;
mod element;
mod instruction;
mod ir;
mod kernel;
mod layout;
mod lora;
mod ops;
mod optimizer;
mod options;
mod passes;
mod plan;
mod strided;
mod tape;
mod view;

pub use cache::PlanCache;
pub use device::{
    Device, FrozenBytes, ShardDevice, StateReader, StepResult, check_len, read_variables,
};
pub use element::{ElementType, Float};
pub use instruction::{Buffer, Instruction, Place};
pub use kernel::{
    Attention, Chain, Convolution, Dropout, Fold, Function, Kernel, Lines, Link, Logits, Lookup,
    Mask, Matmul, Operand, Ranking, Regions, Rows, Strides, Suppression, Windows, uniform,
};
pub use layout::{
    BufferRule, BufferUpdate, GradientSum, GroupSpec, Layout, LayoutSpec, Masters, Momentum,
    MovingAverageSpec, Parameter, Role, Slot, StateLayout, StateTensor, StoredTypes, UpdateStage,
    below, check_objective, matches_any, ratios, total_names,
};
pub use lora::{AdaptedLayer, Adapters, Lora};
pub use optimizer::{Adafactor, AdjustLr, Method, Muon, OptimizerSpec};
pub use options::{Fusion, PlanOptions, Precision};
pub use plan::{Bucket, LossSource, Plan, PlanRequest, Seed, UpdatePlan, Upload, cut_at_buckets};
pub use view::{Axis, View};
