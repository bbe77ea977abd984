//! Write `trainer` plugins in Rust: implement one trait, call one macro, and build a `cdylib` for
//! `wasm32-unknown-unknown`.
//!
//! ```
//! use trainer_sdk::prelude::*;
//!
//! #[derive(Deserialize, JsonSchema)]
//! struct Noise {
//!     /// Of the normal noise that is added to each element.
//!     deviation: f32,
//! }
//!
//! impl Transform for Noise {
//!     type Config = Self;
//!
//!     fn open(config: Self, data: &mut Description) -> Result<Self> {
//!         ensure!(config.deviation >= 0.0, key = "deviation", "it cannot be negative");
//!         data.field_mut("input")?.dtype = Some(DType::Float32);
//!         Ok(config)
//!     }
//!
//!     fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
//!         let mut random = key.stream();
//!         for value in sample.tensor_mut("input")?.make_float() {
//!             *value += self.deviation * random.normal();
//!         }
//!         Ok(())
//!     }
//! }
//!
//! transform!(Noise);
//! ```
//!
//! `trainer plugin new KIND NAME --lang rust` makes a project with such a file and a unit test.
//!
//! | Trait | Macro | Decides |
//! |---|---|---|
//! | [`Dataset`] | [`dataset!`] | What the samples are |
//! | [`Transform`] | [`transform!`] | How a sample or a micro-batch is changed |
//! | [`Sampler`] | [`sampler!`] | Which samples an epoch has, and in what order |
//! | [`Model`] | [`model!`] | The outputs, as a [`graph`] |
//! | [`GraphLoss`] | [`graph_loss!`] | What is minimised, as a graph |
//! | [`SandboxLoss`] | [`sandbox_loss!`] | What is minimised, and its gradient, in plain Rust |
//! | [`Metric`] | [`metric!`] | The metrics of an evaluation |
//! | [`Scheduler`] | [`scheduler!`] | The learning rates, and when to stop |
//!
//! [`config`] says how a plugin's keys are read, and [`host`] has files, images and the log. The
//! same code builds natively, where the `testing` module stands in for the host.

#![warn(missing_docs)]

#[cfg(target_arch = "wasm32")]
#[doc(hidden)]
pub mod abi;
pub mod config;
pub mod graph;
pub mod host;
mod kinds;
mod macros;
pub mod mixing;
pub mod regression;
pub mod schedule;
pub mod sequences;
pub mod state;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;

pub use kinds::{Dataset, GraphLoss, Metric, Model, Sampler, SandboxLoss, Scheduler, Transform};
pub use trainer_core::{
    Batch, Better, DType, Decision, Dependence, Description, Element, Elements, Epoch, EpochPlan,
    Error, Evaluation, Field, Figure, Form, Gradient, Group, Key, LossValue, MAX_AXES,
    MAX_ELEMENTS, Mode, Named, Objective, Observation, Progress, Random, Ratio, Request, Result,
    Role, Sample, Scoring, Stage, Tensor, TensorType, Term, bail, ensure, find, with_dtype,
    with_elements,
};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// What most plugins need.
pub mod prelude {
    pub use schemars::{self, JsonSchema};
    pub use serde::{Deserialize, Serialize};

    pub use crate::graph::{Graph, Init, Value, nn};
    pub use crate::host::{self, File, files, images, index};
    pub use crate::schedule::{Span, WarmUp};
    pub use crate::{
        Batch, Better, DType, Dataset, Decision, Dependence, Description, Element, Epoch,
        EpochPlan, Error, Evaluation, Field, Figure, Form, GraphLoss, Group, Key, LossValue,
        Metric, Mode, Model, Objective, Observation, Progress, Random, Request, Result, Role,
        Sample, Sampler, SandboxLoss, Scheduler, Scoring, Stage, Tensor, TensorType, Transform,
        bail, dataset, ensure, find, graph_loss, metric, model, sampler, sandbox_loss, scheduler,
        state, transform, with_elements,
    };
}
