//! What the host and its plugins agree on: the contract's data as plain Rust, the graph
//! operations with their shape rules, and keyed randomness.
//!
//! Plugin authors reach all of this through `trainer-sdk`.

#![warn(missing_docs)]

pub mod attributes;
mod data;
mod dependence;
mod error;
pub mod graph;
pub mod op;
mod permutation;
mod random;
mod shape_rules;
mod span;
mod tensor;
mod training;
#[doc(hidden)]
pub mod warp;
#[doc(hidden)]
pub mod wire;

pub use data::{Batch, Description, Field, Joined, Mode, Named, Role, Sample, Stage, find};
pub use dependence::Dependence;
pub use error::{Error, Result};
pub use random::{Key, Random};
pub use shape_rules::broadcast_shapes;
pub use span::Span;
pub use tensor::{DType, Element, Elements, MAX_AXES, MAX_ELEMENTS, Tensor, TensorType};
pub use training::{
    Better, Decision, Epoch, EpochPlan, Evaluation, Figure, Form, Gradient, Group, LossValue,
    Objective, Observation, Progress, Ratio, Request, Revision, Scoring, Term,
};
