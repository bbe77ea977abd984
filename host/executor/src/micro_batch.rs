//! A micro-batch on its way through a step: what is loaded, what goes in and what comes out.

use std::sync::Arc;

use trainer_base::text::with_suggestion;
use trainer_base::{Fault, FaultKind};
use trainer_control::{MicroBatch, Order, Pass, TRAINING_SET, Task};
use trainer_core::{Batch, Error, Key, LossValue, Named, Observation, Revision, Tensor, ensure};
use trainer_loader::{Load, Ready, Staged};

/// What the loader must do for one micro-batch of an order.
pub fn load_for(
    seed: Key,
    order: &Order,
    micro: &MicroBatch,
    revision: Option<&Arc<Revision>>,
) -> Load {
    Load {
        places: micro.places.clone(),
        epoch_key: pass_key(seed, order).named("transforms"),
        position: micro.position,
        revision: revision.filter(|_| order.task.set() == TRAINING_SET).cloned(),
        only: if let Task::Read { tensors } = &order.task { Some(tensors.clone()) } else { None },
        left_out: 0,
    }
}

/// The key of all that is random in a pass over the data. Every evaluation has the same one, so
/// that two of them differ by the weights alone.
fn pass_key(seed: Key, order: &Order) -> Key {
    match order.task {
        Task::Train { .. } | Task::Probe { .. } => seed.named("train").at(order.work.epoch),
        Task::Score { .. } => seed.named("score").at(order.work.epoch),
        _ => seed.named("evaluate"),
    }
}

pub struct Input {
    pub batch: Batch,
    /// Each row's index in its dataset.
    pub indices: Vec<u64>,
    /// For dropout and the model's other random draws.
    pub key: Key,
    pub staged: Option<Staged>,
    /// Its share of a loss that has seen the whole batch. With none, it is a whole batch by itself.
    pub loss: Option<LossValue>,
}

impl Input {
    /// `batch` is what [`load_for`] gave.
    pub fn new(seed: Key, order: &Order, micro: &MicroBatch, batch: impl Into<Ready>) -> Self {
        let Ready { batch, staged } = batch.into();
        let key = pass_key(seed, order).named("graph").at(micro.position);
        Self { batch, indices: micro.indices().collect(), key, staged, loss: None }
    }

    /// For a batch that is part of no run.
    pub fn standalone(batch: Batch) -> Self {
        Self {
            indices: (0..batch.size as u64).collect(),
            batch,
            key: Key(0),
            staged: None,
            loss: None,
        }
    }
}

#[derive(Default)]
pub struct Output {
    /// The fields, with the outputs that were read back.
    pub batch: Batch,
    pub indices: Vec<u64>,
    /// From a loss in sandbox form.
    pub per_sample: Named<Tensor>,
    pub pass: Pass,
}

impl From<Input> for Output {
    fn from(Input { batch, indices, .. }: Input) -> Self {
        Self { batch, indices, ..Self::default() }
    }
}

impl Output {
    /// What goes back to the supervisor, with the `wanted` tensors.
    pub fn into_pass(self, wanted: &[String]) -> Result<Pass, Fault> {
        let Self { mut batch, indices, per_sample, mut pass } = self;
        if !wanted.is_empty() && batch.size > 0 {
            per_sample.into_iter().for_each(|(name, tensor)| batch.set(&name, tensor));
            pass.observation = Some(observe(&batch, wanted, indices).map_err(for_sampler)?);
        }
        Ok(pass)
    }

    /// A prediction made from NaN would look like any other. Minus infinity is a masked class's score.
    pub(crate) fn check_finite(&self, outputs: &[String]) -> Result<(), Fault> {
        let Self { batch, indices, .. } = self;
        for name in outputs {
            let tensor = batch.tensor(name).ok().filter(|it| it.shape.first() == Some(&batch.size));
            let Some(rows) = tensor.and_then(|it| it.each_row::<f32>().ok()) else { continue };
            let is_bad = |row: &[f32]| row.iter().any(|&it| it.is_nan() || it == f32::INFINITY);
            if let Some((_, &index)) = rows.zip(indices).find(|(row, _)| is_bad(row)) {
                let message = format_args!("the model's `{name}` is not finite");
                let mut fault = Fault::new(FaultKind::NonFinite, message);
                (fault.index, fault.sample_is_bad) = (Some(index), true);
                return Err(fault);
            }
        }
        Ok(())
    }
}

/// The whole batch, or one sample of it.
pub(crate) fn rows(batch: &Batch, row: Option<usize>) -> Batch {
    row.map_or_else(|| batch.clone(), |row| batch.rows(row..row + 1))
}

pub fn observe(batch: &Batch, wanted: &[String], indices: Vec<u64>) -> Result<Observation, Error> {
    let mut tensors = Vec::new();
    for name in wanted {
        let tensor = batch.tensor(name)?;
        let shape = &tensor.shape;
        ensure!(
            shape.first() == Some(&batch.size),
            "`{name}` has shape {shape:?}, and needs one row per sample"
        );
        tensors.push((name.clone(), tensor.clone()));
    }
    Ok(Observation { indices, tensors })
}

fn for_sampler(error: Error) -> Fault {
    let cause = with_suggestion(&error.message, &[]);
    Fault::new(
        FaultKind::Contract,
        format_args!("the sampler asked for a tensor it cannot have: {cause}"),
    )
}
