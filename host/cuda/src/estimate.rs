//! What a step would launch and allocate, read off the compiled step itself. It needs no GPU.

use serde::Serialize;
use trainer_core::Result;
use trainer_graph::{Layout, OptimizerSpec, Plan, StateLayout};

use crate::blas::WORKSPACE;
use crate::compile::Target;
use crate::compile::program::{Compiled, pack_constants, single_bucket};
use crate::cost::Cost;
use crate::cudnn::{Engine, Graph};
use crate::operation::Operation;
use crate::optimizer::Optimizer;
use crate::{Gpu, Settings, transfer};

/// One micro-batch, and then the update if it trains.
pub struct Estimate {
    pub launches: Vec<Cost>,
    pub memory: DeviceMemory,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DeviceMemory {
    pub weights: usize,
    pub optimizer: usize,
    /// One copy. A rank has several if it adds up micro-batches.
    pub gradients: usize,
    pub activations: usize,
    /// Scratch memory, the libraries' workspaces, constants, and batches on their way in.
    pub workspaces: usize,
}

impl DeviceMemory {
    pub fn total(&self, gradient_copies: usize) -> usize {
        let Self { weights, optimizer, gradients, activations, workspaces } = self;
        weights + optimizer + gradient_copies * gradients + activations + workspaces
    }
}

impl Estimate {
    /// cuDNN answers only on a GPU, so it is taken to serve every graph, with the largest
    /// workspace that it would be allowed.
    pub fn new(
        (layout, optimizer, plan): (&Layout, &OptimizerSpec, &Plan),
        gpu: &Gpu,
        &Settings { precision, uses_cudnn, .. }: &Settings,
    ) -> Result<Self> {
        let (packed, constants) = pack_constants(plan.constants());
        let choose = |graph: &Graph| {
            Ok(uses_cudnn.then(|| Engine::any(graph.workspace_allowed(gpu.largest_workspace()))))
        };
        let target = Target::without_gpu(&constants, precision, &choose);
        let compiled = Compiled::new(target, plan, layout, &single_bucket(layout))?;
        let variables = layout.variables_len() * size_of::<f32>();
        let mut optimizer_bytes = StateLayout::new(layout, &optimizer.method).bytes - variables;
        let optimizer = Optimizer::new(layout, optimizer, target, &mut |bytes, _| {
            optimizer_bytes += bytes;
            Ok(0)
        })?;

        let uploads =
            || plan.uploads().iter().map(|it| it.buffer.bytes()).chain([size_of::<u64>()]);
        let copies = uploads()
            .map(|bytes| Cost { task: "the batch".into(), ..Cost::new("memcpy", bytes, bytes) });
        let update = optimizer.operations().filter(|_| plan.backward().is_some());
        let operations = compiled.operations().chain(update);
        Ok(Self {
            launches: copies.chain(operations.map(Operation::cost)).collect(),
            memory: DeviceMemory {
                weights: variables + layout.frozen_bytes(),
                optimizer: optimizer_bytes,
                gradients: layout.grad_len() * size_of::<f32>(),
                activations: plan.arena_bytes().max(optimizer.arena_bytes),
                workspaces: compiled.scratch_bytes.max(optimizer.scratch_bytes)
                    + WORKSPACE
                    + packed.len()
                    + transfer::landing_bytes(uploads(), variables),
            },
        })
    }
}
