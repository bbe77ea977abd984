//! A whole plan as operations, cut where an all-reduce can begin.

use std::ops::Range;

use trainer_core::{Result, Tensor, with_elements};
use trainer_graph::{Layout, Plan, cut_at_buckets};

use super::{ALIGNMENT, Compiler, Target};
use crate::driver::Address;
use crate::modules::Family;
use crate::operation::{Call, Launch, Operation};

/// A bucket has about this many floats, and the gradient is cut in two at the least.
const BUCKET: usize = 2 << 20;
const MOST_BUCKETS: usize = 16;

/// The ranges of the gradient buffer that are all-reduced one by one, in the order that backward
/// tends to finish them: the last layers first. They follow from the layout, so all ranks have the
/// same.
pub(crate) fn buckets(layout: &Layout) -> Vec<Range<usize>> {
    let parameters = layout.parameters().iter().map(|each| layout.slots()[each.slot].buffer.count);
    let gradients = parameters.sum::<usize>() * layout.gradients().len();
    let count = (gradients / BUCKET).clamp(2, MOST_BUCKETS);
    let size = gradients.div_ceil(count).max(1).next_multiple_of(ALIGNMENT);
    let parts = (0..gradients).step_by(size).rev().map(|start| start..gradients.min(start + size));
    parts.chain(std::iter::once(gradients..layout.grad_len())).collect()
}

/// The one bucket of a rank that has no peers.
pub(crate) fn single_bucket(layout: &Layout) -> Vec<Range<usize>> {
    std::iter::once(0..layout.grad_len()).collect()
}

/// A plan's constants end to end, and where each starts.
pub(crate) fn pack_constants(constants: &[Tensor]) -> (Vec<u8>, Vec<Address>) {
    let (mut bytes, mut starts) = (Vec::<u8>::new(), Vec::new());
    for constant in constants {
        starts.push(bytes.len() as u64);
        with_elements!(&constant.elements, values => bytes.extend(bytemuck::cast_slice::<_, u8>(values)));
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    }
    (bytes, starts)
}

pub(crate) struct Compiled {
    pub prologue: Vec<Operation>,
    pub forward: Vec<Operation>,
    /// Once the `n`th has run, nothing touches the `n`th bucket again.
    pub backward: Vec<Vec<Operation>>,
    pub scratch_bytes: usize,
}

impl Compiled {
    pub fn new(
        target: Target,
        plan: &Plan,
        layout: &Layout,
        buckets: &[Range<usize>],
    ) -> Result<Self> {
        let (mut compiler, [prologue, forward, tasks]) = (Compiler::new(target), plan.parts());
        let prologue = compiler.compile(prologue)?;
        let forward = compiler.compile(forward)?;
        let pieces = match plan.buckets() {
            _ if plan.backward().is_none() => Vec::new(),
            [] => cut_at_buckets(tasks, buckets),
            own => own.iter().map(|bucket| bucket.instructions.clone()).collect(),
        };
        let backward = pieces.into_iter().map(|piece| compiler.compile(&tasks[piece]));
        let mut backward = backward.collect::<Result<Vec<_>>>()?;
        if let Some(last) = backward.last_mut() {
            let total = compiler.at(&plan.summed_totals(layout).part(0..1));
            let spoil = Launch::over(Family::Lookup.kernel("spoil_if_bad_index"), 1);
            let call = Call::Launch(spoil.writes(total).reads(target.fixtures.bad_index()));
            last.push(Operation { call, task: "the check of indices".into() });
        }
        Ok(Self { prologue, forward, backward, scratch_bytes: compiler.most_scratch })
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.prologue.iter().chain(&self.forward).chain(self.backward.iter().flatten())
    }
}
