//! The all-reduce, as a rank uses it on any device.

use trainer_base::{Fault, FaultKind};
use trainer_graph::Device;

use crate::tree::Subtree;
use crate::{Extent, ShmAllReduce};

/// One rank's part in adding up a generation's gradients. After an error it can only be dropped.
pub trait AllReduce<D: Device> {
    /// Checks the transport with an all-reduce whose answer is known.
    fn self_test(&mut self, device: &mut D) -> Result<(), Fault>;

    /// Where the next micro-batch's gradient goes.
    fn next_leaf(&mut self, device: &mut D) -> Result<&mut D::GradBuffer, Fault>;

    /// Takes what was written there as the sum of these micro-batches.
    fn push(&mut self, subtree: Subtree, device: &mut D) -> Result<(), Fault>;

    /// The sum of all leaves. Rank `r` must have pushed leaves `edges[r]..edges[r + 1]`.
    fn reduce(&mut self, edges: &[usize], device: &mut D) -> Result<&D::GradBuffer, Fault>;

    /// As [`reduce`](Self::reduce), for ranks that have pushed at most one leaf each.
    fn reduce_extent(
        &mut self,
        edges: &[usize],
        extent: Extent,
        device: &mut D,
    ) -> Result<&D::GradBuffer, Fault>;

    /// Says that the last sum has been read, so that no peer need wait until this rank next comes.
    fn release(&mut self) {}

    /// The ranks that it was last waiting for.
    fn awaited(&self) -> Vec<usize>;
}

impl<D: Device<GradBuffer = [f32]>> AllReduce<D> for ShmAllReduce {
    fn self_test(&mut self, _: &mut D) -> Result<(), Fault> {
        self.self_test()
    }

    fn next_leaf(&mut self, _: &mut D) -> Result<&mut [f32], Fault> {
        self.next_leaf()
    }

    fn push(&mut self, subtree: Subtree, device: &mut D) -> Result<(), Fault> {
        self.push(subtree, |into, from| device.add(into, from))
            .map_err(|error| Fault::new(FaultKind::Device, error))
    }

    fn reduce(&mut self, edges: &[usize], _: &mut D) -> Result<&[f32], Fault> {
        self.reduce(edges)
    }

    fn reduce_extent(
        &mut self,
        edges: &[usize],
        extent: Extent,
        _: &mut D,
    ) -> Result<&[f32], Fault> {
        self.reduce_extent(edges, extent)
    }

    fn release(&mut self) {
        self.release();
    }

    fn awaited(&self) -> Vec<usize> {
        self.absent().collect()
    }
}
