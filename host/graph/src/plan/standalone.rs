//! Plans that come from no graph, for checking and timing kernels by themselves.

use std::sync::OnceLock;

use trainer_core::{Named, TensorType};

use super::{Buffer, Place, Plan, Upload, next_id};
use crate::Task;

impl Plan {
    /// A forward pass of these very tasks, whose buffers all lie in the arena. The batch gives the
    /// `inputs` as vectors, and the `outputs` can be fetched.
    pub fn standalone(tasks: Vec<Task>, inputs: Named<Buffer>, outputs: Named<Buffer>) -> Self {
        let ends = tasks.iter().flat_map(Task::buffers).map(|buffer| match buffer.place {
            Place::Arena(start) => start + buffer.bytes(),
            other => panic!("a standalone plan has no {other:?}"),
        });
        let uploads = inputs.into_iter().map(|(name, buffer)| Upload {
            name,
            tensor_type: TensorType::new(buffer.dtype, [buffer.count]),
            buffer,
        });
        Self {
            id: next_id(),
            extents: None,
            arena_bytes: ends.max().unwrap_or(0).next_multiple_of(size_of::<u64>()),
            constants: Vec::new(),
            uploads: uploads.collect(),
            forward: Vec::new(),
            fetches: outputs.into_iter().map(|(name, it)| (name, (vec![it.count], it))).collect(),
            totals: None,
            sandbox_outputs: None,
            seeds: Vec::new(),
            backward: None,
            unreached: Vec::new(),
            fused: OnceLock::from([tasks, Vec::new()]),
        }
    }

    /// Such a plan runs on a device of any layout, and is not worth keeping compiled.
    pub fn is_standalone(&self) -> bool {
        self.extents.is_none()
    }
}
