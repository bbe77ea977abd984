//! Runs the optimizer.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use trainer_core::Result;
use trainer_graph::{StepResult, check_len};

use super::Cuda;
use crate::compile::BadIndex;
use crate::driver::Address;
use crate::optimizer::{Optimizer, Stage, StepStatus};

impl Cuda {
    pub(super) fn enqueue_stages(&self, stages: &[Stage], grads: Address) -> Result<()> {
        let bases = self.bases(grads);
        let mut operations = stages.iter().flat_map(|&it| self.optimizer.stage(it));
        operations.try_for_each(|it| it.enqueue(&self.context, &bases))
    }

    /// Runs these of the optimizer's stages, of which one steps the parameters, and waits for the result.
    pub(super) fn step(
        &mut self,
        stages: &[Stage],
        grads: Address,
        rates: &[f64],
        totals: &mut [f32],
    ) -> Result<StepResult> {
        check_len("totals", totals, self.layout.total_names().len())?;
        self.layout.check_rates(rates)?;
        self.begin_change()?;
        self.reserve(self.optimizer.arena_bytes, self.optimizer.scratch_bytes)?;
        let (stream, rates): (_, &[u8]) = (&self.context.stream, cast_slice(rates));
        let (Optimizer { rates: place, status, .. }, bases) = (&self.optimizer, self.bases(grads));
        let rates = &rates[..rates.len().min(place.bytes)];
        self.transfer.upload(stream, &[(place.address(&bases), rates)])?;
        self.enqueue_stages(stages, grads)?;
        let parts = [
            (self.fixtures.bad_index, size_of::<BadIndex>()),
            (status.address(&bases), size_of::<StepStatus>()),
            (grads + (self.layout.totals().start * size_of::<f32>()) as u64, size_of_val(totals)),
        ];
        let (bad_index, rest) =
            self.transfer.downloads.gather(stream, &parts)?.split_at(size_of::<BadIndex>());
        let (status, rest) = rest.split_at(size_of::<StepStatus>());
        cast_slice_mut(totals).copy_from_slice(rest);
        let (bad_index, StepStatus { norm, applied, .. }) =
            (pod_read_unaligned(bad_index), pod_read_unaligned(status));
        self.check_indices(bad_index)?;
        Ok(StepResult { gradient_norm: norm, applied: applied != 0 })
    }
}
