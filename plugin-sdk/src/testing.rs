//! Stands in for the host in a plugin's native unit tests. Configs are given as JSON.

pub use serde_json::{Value as Json, json};
pub use trainer_core::graph::CheckedGraph;

use crate::graph::Graph;
use crate::host::native::{EARLIER, INDEX, KEPT, LOG};
use crate::{
    DType, Dataset, Description, Field, Key, Mode, Model, Named, Progress, Result, Role, TensorType,
};

/// Reads a config as the host would hand it over.
pub fn config<T: serde::de::DeserializeOwned>(table: &Json) -> Result<T> {
    crate::config::parse(&table.to_string())
}

/// The role of a training set.
pub fn training() -> Role {
    Role { mode: Mode::Train, key: Key(0), training: None }
}

/// The role of a set that is evaluated beside the given training set.
pub fn evaluation(training: Description) -> Role {
    Role { mode: Mode::Evaluate, key: Key(1), training: Some(training) }
}

/// Builds a dataset's index, which replaces this thread's last one, and opens the dataset.
pub fn open_dataset<D: Dataset>(table: &Json, role: &Role) -> Result<D> {
    INDEX.take();
    D::build_index(config(table)?, role)?;
    D::open(config(table)?, role)
}

/// Builds the index again as a rescan does, and opens the dataset on the new one.
pub fn rescan<D: Dataset>(table: &Json, open: &D) -> Result<D> {
    let role = Role { training: Some(open.describe()?), ..training() };
    EARLIER.set(INDEX.take());
    let built = D::build_index(config(table)?, &role);
    EARLIER.take();
    built.and_then(|()| D::open(config(table)?, &training()))
}

/// Describes 100 samples, each a float32 `input` and a `target` among classes "0", "1" and so on.
pub fn classification_data(input: &[usize], classes: usize) -> Description {
    let target = Field::class("target", (0..classes).map(|class| class.to_string()).collect());
    Description { length: 100, fields: vec![Field::tensor("input", DType::Float32, input), target] }
}

/// A model's graph for a micro-batch of `size` samples, from the fields of a fixed shape.
pub fn build_model(
    model: &impl Model,
    data: &Description,
    mode: Mode,
    size: usize,
) -> Result<CheckedGraph> {
    let inputs = data.fields.iter().filter_map(|field| {
        let shape = [vec![size], field.fixed_shape()?].concat();
        Some((field.name.clone(), TensorType::new(field.dtype?, shape)))
    });
    let graph = Graph::new(mode, inputs.collect());
    model.build(&graph).map(|()| graph.finish())
}

/// Where a run with epochs of equal length stands after `step` steps.
pub fn progress(step: u64, steps_in_epoch: u64, planned_steps: u64) -> Progress {
    let (epoch, step_in_epoch) = (step / steps_in_epoch, step % steps_in_epoch);
    Progress { step, epoch, step_in_epoch, steps_in_epoch, planned_steps }
}

/// The lines logged on this thread since the last call, each after its level.
pub fn take_log() -> Vec<String> {
    LOG.take()
}

/// The files handed to [`host::keep`](crate::host::keep) on this thread since the last call.
pub fn take_kept() -> Named<Vec<u8>> {
    KEPT.take()
}
