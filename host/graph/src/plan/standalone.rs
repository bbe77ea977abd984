//! Plans that come from no graph, for checking and timing kernels by themselves.

use trainer_core::{Named, TensorType};

use super::{Plan, Upload, next_id};
use crate::{Buffer, Instruction, Place};

impl Plan {
    /// A forward pass of these very instructions, whose buffers all lie in the arena. The batch gives the
    /// `inputs` as vectors, and the `outputs` can be fetched.
    pub fn standalone(
        forward: Vec<Instruction>,
        inputs: Named<Buffer>,
        outputs: Named<Buffer>,
    ) -> Self {
        let ends = forward.iter().flat_map(Instruction::buffers).map(|buffer| match buffer.place {
            Place::Arena(start) => start + buffer.bytes(),
            other => panic!("a standalone plan has no {other:?}"),
        });
        let uploads = inputs.into_iter().map(|(name, buffer)| Upload {
            name,
            tensor_type: TensorType::new(buffer.element.dtype(), [buffer.count]),
            buffer,
        });
        Self {
            id: next_id(),
            extents: None,
            recomputes: false,
            arena_bytes: ends.max().unwrap_or(0).next_multiple_of(size_of::<u64>()),
            constants: Vec::new(),
            uploads: uploads.collect(),
            prologue: Vec::new(),
            forward,
            fetches: outputs.into_iter().map(|(name, it)| (name, (vec![it.count], it))).collect(),
            totals: None,
            sandbox_outputs: None,
            seeds: Vec::new(),
            backward: None,
            buckets: Vec::new(),
            unreached: Vec::new(),
        }
    }

    /// Such a plan runs on a device of any layout, and is not worth keeping compiled.
    pub fn is_standalone(&self) -> bool {
        self.extents.is_none()
    }
}
