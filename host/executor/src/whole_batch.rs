//! For a loss that needs the whole batch: each rank gathers every micro-batch's outputs, runs the loss
//! on them, and keeps its own micro-batches' shares of the gradient.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use trainer_base::{Fault, FaultKind};
use trainer_collective::tree::Subtree;
use trainer_collective::{AllReduce, Extent};
use trainer_core::{
    Batch, Error, Gradient, Key, LossValue, Objective, Tensor, Term, ensure, with_elements,
};

use crate::backend::{Backend, on_device};

/// What the loss needs of one micro-batch.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    /// Its place in the batch.
    pub leaf: usize,
    pub indices: Vec<u64>,
    pub key: Key,
    /// The model's outputs and the fields.
    pub batch: Batch,
}

/// A rank's place among those that gather, and the most floats that they exchange at a time.
#[derive(Clone, Copy)]
pub struct Gather {
    pub rank: usize,
    pub ranks: usize,
    pub chunk: usize,
}

impl Gather {
    /// Every rank's parts, in the batch's order.
    pub fn run<D: Backend>(
        self,
        (device, all_reduce): (&mut D, &mut D::AllReduce),
        mut own: Vec<Part>,
    ) -> Result<Vec<Part>, Fault> {
        own.sort_by_key(|part| part.leaf);
        if self.ranks == 1 {
            return Ok(own);
        }
        let garbled = |error| {
            Fault::new(FaultKind::Device, format_args!("cannot gather the outputs: {error}"))
        };
        let (own, mut all) = (postcard::to_stdvec(&own).map_err(garbled)?, Vec::new());
        for sender in 0..self.ranks {
            let mut length = own.len().to_le_bytes();
            self.broadcast((device, all_reduce), sender, &mut length)?;
            let mut bytes = if sender == self.rank { own.clone() } else { Vec::new() };
            bytes.resize(usize::from_le_bytes(length).next_multiple_of(size_of::<f32>()), 0);
            self.broadcast((device, all_reduce), sender, &mut bytes)?;
            all.extend(postcard::from_bytes::<Vec<Part>>(&bytes).map_err(garbled)?);
        }
        all_reduce.release();
        all.sort_by_key(|part| part.leaf);
        Ok(all)
    }

    /// A sum of one leaf adds nothing to it, so its floats may hold any bits.
    fn broadcast<D: Backend>(
        self,
        (device, all_reduce): (&mut D, &mut D::AllReduce),
        sender: usize,
        bytes: &mut [u8],
    ) -> Result<(), Fault> {
        let edges = Vec::from_iter((0..=self.ranks).map(|rank| usize::from(rank > sender)));
        for bytes in bytes.chunks_mut(self.chunk * size_of::<f32>()) {
            let extent = Extent { floats: bytes.len() / size_of::<f32>(), receiver: None };
            if sender == self.rank {
                let mut floats = vec![0.0; extent.floats];
                cast_slice_mut(&mut floats).copy_from_slice(bytes);
                let leaf = all_reduce.next_leaf(device)?;
                device.upload(leaf, &floats).map_err(on_device)?;
                all_reduce.push(Subtree::leaf(0), device)?;
            }
            let sent = all_reduce.reduce_extent(&edges, extent, device)?;
            bytes.copy_from_slice(cast_slice(
                &device.download(sent, 0..extent.floats).map_err(on_device)?,
            ));
        }
        Ok(())
    }
}

/// There must be a part.
pub(crate) fn join(parts: &[Part]) -> Result<Batch, Error> {
    let mut whole = parts[0].batch.clone();
    for Part { batch, .. } in &parts[1..] {
        for (name, Tensor { shape, elements }) in &mut whole.tensors {
            let more = batch.tensor(name)?;
            ensure!(
                shape.first() == Some(&whole.size),
                "`{name}` has shape {:?}, and needs a row for each sample",
                more.shape
            );
            ensure!(
                more.shape == [&[batch.size], &shape[1..]].concat(),
                "`{name}` has shape {:?} in one micro-batch and {:?} in another; pad samples to one \
                 size, or set train.micro_batch to train.batch",
                parts[0].batch.tensor(name)?.shape,
                more.shape
            );
            with_elements!(elements, all => all.extend_from_slice(more.values()?));
            shape[0] += batch.size;
        }
        for (name, texts) in &mut whole.texts {
            texts.extend_from_slice(trainer_core::find(&batch.texts, name)?);
        }
        whole.size += batch.size;
    }
    Ok(whole)
}

/// A whole batch's terms count once for each of its samples, so that an evaluation averages batches by
/// their sizes.
pub(crate) fn weigh(value: &mut LossValue, objective: &Objective, samples: usize) {
    let is_weighed = |name: &str| {
        let mut terms = objective.terms.iter().filter(|term| term.per == Term::WHOLE_BATCH);
        terms.any(|term| term.name == name || term.per == name)
    };
    let totals =
        value.totals.iter_mut().filter(|(name, _)| is_weighed(name)).map(|(_, total)| total);
    let gradients = value.gradients.iter_mut().filter(|it| is_weighed(&it.term));
    let gradients = gradients.flat_map(|it| it.tensor.values_mut::<f32>().unwrap_or_default());
    totals.chain(gradients).for_each(|number| *number *= samples as f32);
}

/// What belongs to some rows of a batch of `size`. The first rows have the totals.
pub(crate) fn share(value: &LossValue, size: usize, rows: Range<usize>) -> LossValue {
    let cut = |tensor: &Tensor| tensor.rows_of_batch(size, rows.clone());
    let totals = value
        .totals
        .iter()
        .map(|(name, total)| (name.clone(), if rows.start == 0 { *total } else { 0.0 }));
    let gradients = value.gradients.iter().map(|Gradient { term, output, tensor }| Gradient {
        term: term.clone(),
        output: output.clone(),
        tensor: cut(tensor),
    });
    let per_sample = value.per_sample.iter().map(|(name, tensor)| (name.clone(), cut(tensor)));
    LossValue {
        totals: totals.collect(),
        gradients: gradients.collect(),
        per_sample: per_sample.collect(),
    }
}
