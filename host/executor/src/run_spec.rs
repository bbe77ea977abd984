//! A checked run, in the form in which ranks receive it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::{Handle, Limits};
use trainer_collective::ShmLayout;
use trainer_control::{RankFacts, Task};
use trainer_core::attributes::ColumnEncoding;
use trainer_core::{Description, Key, Named, Role, TensorType};
use trainer_cuda::RENDEZVOUS_FLOATS;
use trainer_graph::{Layout, LayoutSpec, Lora, OptimizerSpec, PlanOptions};
use trainer_loader::Subset;
use trainer_sandbox::PluginSpec;

use crate::hardware::Hardware;

#[derive(Clone, Serialize, Deserialize)]
pub struct RunSpec {
    pub key: Key,
    pub limits: Limits,
    /// Each plugin's native code, compiled once and shared.
    pub code: Named<Handle>,
    /// The training set, then the evaluation set if there is one.
    pub data: Vec<DataSpec>,
    pub network: NetworkSpec,
    pub metrics: Vec<PluginSpec>,
    pub optimizer: OptimizerSpec,
    pub leaves: usize,
    pub loader_threads: usize,
    pub hardware: Hardware,
}

/// The config key of each dataset, by its number.
pub const DATA_KEYS: [&str; 2] = ["data.train", "data.eval"];

/// What a process works out for itself, from files that may have changed since the run began. The
/// binary, config, plugins and indexes need no comparing: a rank is given the supervisor's own.
pub fn rank_facts(data: &[Description], layout: &Layout) -> RankFacts {
    let hash = |text: String| Key(0).named(&text).0 as u32;
    let data = DATA_KEYS.iter().zip(data).map(|(key, Description { length, fields })| {
        (key.to_string(), format!("{length} samples (fields {:08x})", hash(format!("{fields:?}"))))
    });
    let variables: Vec<_> =
        layout.slots().iter().map(|it| (&it.variable.name, &it.variable.shape)).collect();
    let names = hash(format!("{variables:?}{:?}", layout.objective()));
    let values: usize = layout.slots().iter().map(|it| it.buffer.count).sum();
    data.chain([("model".into(), format!("{values} values (layout {names:08x})"))]).collect()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DataSpec {
    pub dataset: PluginSpec,
    pub transforms: Vec<PluginSpec>,
    pub role: Role,
    pub index: Handle,
    pub subset: Option<Arc<Subset>>,
}

/// A transform that a training step runs on the device.
#[derive(Clone, Serialize, Deserialize)]
pub struct GraphTransform {
    pub plugin: PluginSpec,
    pub takes: Description,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    /// The last of the training set's.
    pub transforms: Vec<GraphTransform>,
    /// With the attributes of the fields, as they leave the last transform.
    pub model: PluginSpec,
    pub lora: Option<Lora>,
    pub loss: PluginSpec,
    /// The training samples, as they leave the last transform.
    pub data: Description,
    /// The micro-batch whose graph says which variables there are.
    pub first_inputs: Named<TensorType>,
    pub layout: LayoutSpec,
    /// The loss's `ignore_index`, if its table has one.
    pub ignored_class: Option<i64>,
    pub options: PlanOptions,
}

impl NetworkSpec {
    /// The mean and the standard deviation by which the dataset has scaled `target`, if it has.
    pub fn target_scale(&self) -> Option<[f64; 2]> {
        match self.model.fields.get("target")?.statistics.as_ref()?.first()?.encoding {
            ColumnEncoding::Number { mean, std, .. } => Some([mean, std]),
            _ => None,
        }
    }
}

impl RunSpec {
    /// With [`Hardware::versions`], what the bits depend on.
    pub fn device_kind(&self) -> String {
        self.hardware.kind(self.network.options.precision)
    }

    /// How many transforms the loader leaves to the device. A sampler must see fields as they end.
    pub fn transforms_on_device(&self, task: &Task) -> usize {
        let is_plain = matches!(task, Task::Train { observe, .. } if observe.is_empty());
        if is_plain { self.network.transforms.len() } else { 0 }
    }

    pub fn is_sharded(&self) -> bool {
        self.network.options.is_sharded
    }

    /// The most floats that the ranks of a sharded run exchange at a time.
    pub fn chunk(&self, layout: &Layout) -> Option<usize> {
        self.is_sharded().then(|| self.hardware.chunk(layout))
    }

    /// The shared memory of a generation's all-reduce. On GPUs it serves only for rendezvous and
    /// barriers.
    pub fn shm_layout(&self, layout: &Layout, ranks: usize) -> ShmLayout {
        match self.hardware {
            Hardware::Cpu => ShmLayout {
                ranks,
                length: self.chunk(layout).unwrap_or(layout.grad_len()),
                leaves: self.leaves,
            },
            Hardware::Cuda(_) => ShmLayout { ranks, length: RENDEZVOUS_FLOATS, leaves: 1 },
        }
    }
}
