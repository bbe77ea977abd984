//! The device that a run has chosen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_base::limits::Size;
use trainer_core::Result;
use trainer_cpu::Bf16Instructions;
use trainer_cuda::{Estimate, Gpu, Libraries, Settings};
use trainer_graph::{Layout, OptimizerSpec, Plan, Precision};

/// What the supervisor has chosen, for every rank alike.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Hardware {
    #[default]
    Cpu,
    Cuda(Box<Gpus>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Gpus {
    /// The first GPU. All are the same model.
    pub gpu: Gpu,
    /// A machine's rank `r` has GPU `r % count`.
    pub count: usize,
    /// Each rank puts in its ordinal, and the run spec's limits.
    pub settings: Settings,
    pub libraries: Libraries,
    /// As the doctor describes it.
    pub driver: String,
}

impl Gpus {
    pub fn estimate(&self, step: (&Layout, &OptimizerSpec, &Plan)) -> Result<Estimate> {
        Estimate::new(step, &self.gpu, &self.settings)
    }
}

impl Hardware {
    pub fn gpus(&self) -> Option<&Gpus> {
        if let Self::Cuda(gpus) = self { Some(gpus) } else { None }
    }

    pub(crate) fn kind(&self, precision: Precision) -> String {
        match self.gpus() {
            None => match (precision == Precision::Bf16).then(Bf16Instructions::detect).flatten() {
                Some(instructions) => format!("cpu ({})", instructions.name()),
                None => "cpu".into(),
            },
            Some(it) if it.settings.uses_cudnn => format!("cuda ({})", it.gpu.name),
            Some(it) => format!("cuda ({}, without cuDNN)", it.gpu.name),
        }
    }

    /// The most floats that sharded ranks would exchange at a time: enough to dwarf a barrier's time, and
    /// little beside the gradient.
    pub fn chunk(&self, layout: &Layout) -> usize {
        let (all, most) =
            (layout.grad_len(), if self.gpus().is_some() { 16 << 20 } else { 1 << 20 });
        (all / 32).clamp(1 << 20, most).min(all)
    }

    /// By library.
    pub fn versions(&self) -> BTreeMap<String, String> {
        let libraries = self.gpus().into_iter().flat_map(|gpus| &gpus.libraries.0);
        libraries.map(|it| (it.kind.to_string(), it.version.to_string())).collect()
    }

    /// The config's, with the defaults that follow from the device.
    pub fn limits(&self, limits: Limits) -> Limits {
        let of_gpu = self.gpus().map(|gpus| Size(gpus.gpu.usable_memory() as u64));
        Limits { plan_memory: limits.plan_memory.or(of_gpu), ..limits }
    }
}
