//! Stands in for the host in a plugin's native unit tests. Configs are given as JSON.

pub use serde_json::{Value as Json, json};
pub use trainer_core::graph::CheckedGraph;

use crate::graph::Graph;
use crate::host::native::{EARLIER, FILES, INDEX, KEPT, LOG, MICRO_BATCHES};
use crate::{
    Batch, Better, DType, Dataset, Description, Epoch, Evaluation, Field, Figure, GraphLoss, Key,
    Metric, Mode, Model, Named, Progress, Result, Role, Tensor, TensorType,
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

/// The role of a set that is predicted by a model of the given training set.
pub fn prediction(training: Description) -> Role {
    Role { mode: Mode::Predict, ..evaluation(training) }
}

/// Makes a file in memory, which [`host::File`](crate::host::File) and
/// [`host::files`](crate::host::files) on this thread find at `path`. No folder lists it.
pub fn put_file(path: &str, contents: impl Into<Vec<u8>>) {
    FILES.with_borrow_mut(|files| files.insert(path.to_owned(), contents.into()));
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

/// A micro-batch as a loss or a metric gets it: a row of `output` and a `target` for each sample.
pub fn scored_batch<const CLASSES: usize>(samples: &[([f32; CLASSES], i64)]) -> Batch {
    let scores = samples.iter().flat_map(|(scores, _)| *scores).collect();
    Batch { size: samples.len(), ..Batch::default() }
        .with("output", Tensor { shape: vec![samples.len(), CLASSES], ..Tensor::vector(scores) })
        .with("target", Tensor::vector(samples.iter().map(|(_, target)| *target).collect()))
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

/// A loss's graph for micro-batches shaped like this one. Only the host can compute its values.
pub fn build_loss(loss: &impl GraphLoss, batch: &Batch) -> Result<CheckedGraph> {
    let graph = Graph::new(Mode::Train, batch.types());
    loss.build(&graph).map(|()| graph.finish())
}

/// A metric's values over one micro-batch. Its records pass through JSON, as they do in a run.
pub fn figures(metric: &impl Metric, batch: &Batch) -> Result<Named<f64>> {
    let mut tally = Default::default();
    for record in metric.records(batch)? {
        metric.fold(&mut tally, serde_json::from_str(&serde_json::to_string(&record)?)?)?;
    }
    Ok(metric.finish(tally)?.into_iter().map(|figure| (figure.name, figure.value)).collect())
}

/// An epoch with a key of its own, in which each step takes one sample.
pub fn epoch(number: u64, dataset_length: u64) -> Epoch {
    Epoch { number, dataset_length, batch: 1, key: Key(0).at(number) }
}

/// Sets what [`host::micro_batches`](crate::host::micro_batches) gives on this thread.
pub fn set_micro_batches(sizes: &[usize]) {
    MICRO_BATCHES.set(sizes.to_vec());
}

/// An evaluation whose only metric is `loss`, for a scheduler to observe.
pub fn evaluated(loss: f64) -> Evaluation {
    Evaluation { step: 0, epoch: 0, figures: vec![Figure::new("loss", loss, Better::WhenLower)] }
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
