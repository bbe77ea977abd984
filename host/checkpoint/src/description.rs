//! `description.json`: what it takes to use a run's weights, once its training data is gone.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use trainer_core::attributes::ColumnStatistics;
use trainer_core::{Description, Named, TensorType};
use trainer_graph::Adapters;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct RunDescription {
    #[serde(flatten)]
    pub origin: Origin,
    /// The training samples as the dataset gives them, and as they leave the last transform.
    pub dataset: Description,
    pub transformed: Description,
    /// The micro-batch whose graph says which variables there are.
    pub first_inputs: Named<TensorType>,
    /// The default micro-batch, if it was halved to fit a GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fitted_micro_batch: Option<NonZeroUsize>,
    /// `data.train.path` as the config spelt it, which is how the dataset's index has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub train_path: Option<String>,
    #[serde(flatten)]
    pub preparation: Preparation,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<Adaptation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Lineage>,
}

/// What a run's first start has worked out from its training set. Later ones take it as it is.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preparation {
    /// By field: how the dataset encodes it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub statistics: BTreeMap<String, Vec<ColumnStatistics>>,
    /// The places of the training transforms that a holdout has taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holdout_transforms: Vec<usize>,
}

/// A run's LoRA.
#[derive(Clone, Serialize, Deserialize)]
pub struct Adaptation {
    #[serde(flatten)]
    pub adapters: Adapters,
    /// The tensors that are not frozen, those of the adapters included.
    pub changing: Vec<String>,
}

/// The checkpoint that a run has gone on from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lineage {
    pub checkpoint: String,
    pub step: u64,
    /// A phrase for each key that differs from that run's.
    pub changes: Vec<String>,
}

/// Those of `target`, or else of the first field that has any, such as a box's label.
pub fn class_names(data: &Description) -> Option<&[String]> {
    let fields = data.field("target").into_iter().chain(&data.fields);
    fields.map(|field| &field.classes[..]).find(|classes| !classes.is_empty())
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    rest: T,
}

impl RunDescription {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { format: FORMAT, rest: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let damaged = |error| format!("it is damaged: {error}");
        let Versioned::<serde_json::Value> { format, rest } =
            serde_json::from_slice(bytes).map_err(damaged)?;
        if format != FORMAT {
            return Err(format!("it has format {format}, and this trainer reads {FORMAT}"));
        }
        serde_json::from_value(rest).map_err(damaged)
    }
}

/// What the stored config does not say about where a run's files are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// The folder that the config was in.
    pub base: PathBuf,
    pub plugins: Vec<PathBuf>,
}

impl Origin {
    /// Text holds only Unicode, and a path that is not must be given again by whoever needs it.
    pub fn as_text(&self) -> Self {
        let text = |path: &PathBuf| path.to_string_lossy().into_owned().into();
        Self { base: text(&self.base), plugins: self.plugins.iter().map(text).collect() }
    }
}
