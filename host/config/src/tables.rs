//! The config file: its keys, their defaults, and the values that they may take.

use std::time::Duration;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_path_to_error::Segment;
use trainer_base::Limits;
use trainer_base::limits::{BATCH, THREADS, Time};
use trainer_base::text::with_suggestion;
use trainer_control::{Batching, Decay, EarlyStopping, Length};
use trainer_core::{Error, Result, ensure};
use trainer_graph::{Fusion, LayoutSpec, Lora, Precision};
use trainer_sandbox::Kind;
use trainer_weights::Pretrained;

use crate::data::Data;
use crate::moving_average::MovingAverage;
use crate::optimizer::Optimizer;
use crate::plugin_table::PluginTable;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Seeds weight initialization, shuffling, augmentation and dropout.
    #[serde(default)]
    pub seed: u64,
    /// Another run to [go on from](experiments.md#going-on-from-a-run), as `--from` sets it.
    pub from: Option<Parent>,
    /// The model. Its `weights` key loads starting weights from a safetensors or `torch.save` file,
    /// a checkpoint or the Hugging Face hub. Its `trainable` key lists the parameters to train,
    /// with `*` as a wildcard; the others are frozen. Its `lora` key adds
    /// [adapters](large-models.md#lora), and its `moving_averages` key makes
    /// [one part follow another](moving-averages.md).
    pub model: PluginTable,
    /// The datasets.
    pub data: Data,
    /// The order of samples; by default `shuffle`, or `bucket` for tokenized text.
    #[schemars(with = "Option<PluginTable>")]
    pub sampler: PluginTable,
    /// The loss.
    pub loss: PluginTable,
    /// Metrics computed in evaluation, in addition to the loss's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<PluginTable>,
    /// The learning rate schedule; by default `constant`.
    #[schemars(with = "Option<PluginTable>")]
    pub scheduler: PluginTable,
    /// How weights are updated, with PyTorch's meanings and defaults.
    pub optimizer: Optimizer,
    /// The run's length and batch size.
    pub train: Train,
    /// How samples are loaded.
    #[serde(default)]
    pub loader: Loader,
    /// When checkpoints are saved, and which are kept.
    #[serde(default)]
    pub checkpoint: Checkpoint,
    /// Timeouts and size limits.
    #[serde(default)]
    pub limits: Limits,
}

pub const DEFAULT_FILE: &str = "trainer.toml";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Parent {
    /// The folder of the run to go on from.
    pub run: String,
    /// Which of its checkpoints: `last`, `best`, `best-METRIC`, a step's number or a checkpoint's
    /// name.
    #[serde(default = "last")]
    pub checkpoint: String,
}

fn last() -> String {
    "last".into()
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Train {
    /// Ends the run after this many epochs. Give this, `max_steps` or both.
    pub epochs: Option<u64>,
    /// Ends the run after this many steps, if that comes first.
    pub max_steps: Option<u64>,
    /// Samples per step, over all ranks. An epoch's short last batch is kept.
    pub batch: usize,
    /// The most samples computed at once. By default 32, or `batch` ÷ 8 if that is more; on a GPU,
    /// halved until a step fits in memory.
    pub micro_batch: Option<usize>,
    /// The default for this run, once it is known.
    #[serde(skip)]
    pub default_micro_batch: Option<usize>,
    /// `false` lets GPUs sum gradients in any order. The CPU always uses the fixed order.
    #[serde(default = "yes")]
    pub exact: bool,
    /// `bf16` stores activations and their gradients in bfloat16. `tf32` rounds the inputs of a
    /// GPU's matmuls and convolutions.
    #[serde(default)]
    pub precision: Precision,
    /// [Fusions](architecture.md#the-engine) to turn off, to find one that is at fault.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disable_fusions: Vec<Fusion>,
    /// Recomputes activations in the backward pass, which saves memory and changes no bit. `"auto"`
    /// does so only where a step would not fit.
    #[serde(default, skip_serializing_if = "Switch::is_auto")]
    #[schemars(extend("default" = "auto"))]
    pub recompute: Switch,
    /// [Divides](large-models.md#sharding) the optimizer's state, the gradients and the update
    /// among the ranks, which changes no bit. `"auto"` does so only where a step would not fit even
    /// with recomputing.
    #[serde(default, skip_serializing_if = "Switch::is_auto")]
    #[schemars(extend("default" = "auto"))]
    pub shard: Switch,
    /// Epochs between evaluations; 0 for never. The final weights are always evaluated.
    #[serde(default = "one")]
    pub eval_every_epochs: u64,
    /// Steps between evaluations; 0 for never.
    #[serde(default)]
    pub eval_every_steps: u64,
    /// Ends the run once a metric stops improving, and keeps the checkpoint of its best.
    pub early_stopping: Option<EarlyStopping>,
}

/// `true`, `false` or `"auto"`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be true, false or \"auto\"")]
pub enum Switch {
    Auto(Auto),
    Set(bool),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Auto {
    Auto,
}

impl Default for Switch {
    fn default() -> Self {
        Self::Auto(Auto::Auto)
    }
}

impl Switch {
    fn is_auto(&self) -> bool {
        matches!(self, Self::Auto(_))
    }
}

fn yes() -> bool {
    true
}

fn one() -> u64 {
    1
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Loader {
    /// Loader threads per rank. By default half a rank's cores, from 1 to 8; on a GPU all but one,
    /// up to 64.
    pub threads: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoint {
    /// Steps between checkpoints; 0 for never.
    pub every_steps: Option<u64>,
    /// Time between checkpoints. By default `"5m"`, unless `every_steps` is given.
    pub every: Option<Time>,
    /// How many of the latest checkpoints are kept.
    pub keep: usize,
    /// Metrics, such as `["accuracy", "loss"]`. Each keeps the checkpoint of its best evaluation.
    pub best: Vec<String>,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { every_steps: None, every: None, keep: 3, best: Vec::new() }
    }
}

impl Checkpoint {
    /// By default checkpoints come by time, unless they come by steps.
    pub fn interval(&self) -> Option<Duration> {
        let default = self.every_steps.is_none().then_some(Duration::from_secs(300));
        self.every.map(|time| time.0).or(default)
    }
}

impl Train {
    pub fn length(&self) -> Length {
        Length { epochs: self.epochs, max_steps: self.max_steps }
    }

    /// Whether the device may yet choose the micro-batch.
    pub fn is_micro_batch_open(&self) -> bool {
        self.micro_batch.or(self.default_micro_batch).is_none()
    }

    /// By default a batch is split into at most 8 micro-batches, and no further than to 32 samples
    /// each.
    pub fn batching(&self) -> Batching {
        let default = self.default_micro_batch.unwrap_or(self.batch.div_ceil(8).max(32));
        Batching {
            batch: self.batch,
            micro_batch: self.micro_batch.unwrap_or(default).min(self.batch),
        }
    }
}

/// Keys of the model's table that are the host's, though other kinds of plugin may have them.
pub const MODEL_KEYS: [&str; 4] = [WEIGHTS_KEY, TRAINABLE_KEY, LORA_KEY, MOVING_AVERAGES_KEY];
pub const WEIGHTS_KEY: &str = "weights";
const TRAINABLE_KEY: &str = "trainable";
const LORA_KEY: &str = "lora";
pub const MOVING_AVERAGES_KEY: &str = "moving_averages";

impl Config {
    /// The label that the loss ignores.
    pub fn ignore_index(&self) -> Option<i64> {
        self.loss.options.get("ignore_index")?.as_integer()
    }

    pub fn weights(&self) -> Result<Option<Pretrained>> {
        self.of_model(WEIGHTS_KEY)
    }

    pub fn lora(&self) -> Result<Option<Lora>> {
        self.of_model(LORA_KEY)
    }

    fn moving_averages(&self) -> Result<Vec<MovingAverage>> {
        self.of_model(MOVING_AVERAGES_KEY).map(Option::unwrap_or_default)
    }

    /// Of each moving average.
    pub fn decays(&self) -> Result<Vec<Decay>> {
        Ok(self.moving_averages()?.iter().map(MovingAverage::decay).collect())
    }

    /// It has no stored types yet.
    pub fn layout(&self) -> Result<LayoutSpec> {
        let (optimizer, trains_new) = (&self.optimizer, self.lora()?.is_some());
        Ok(LayoutSpec {
            groups: optimizer.group_specs()?,
            trainable: self.of_model(TRAINABLE_KEY)?.or(trains_new.then(Vec::new)),
            trains_new,
            layer_decay: optimizer.layer_decay,
            decays_only_matrices: optimizer.decay_norms_and_biases == Some(false),
            average: optimizer.average_momentum(),
            moving_averages: self.moving_averages()?.iter().map(MovingAverage::spec).collect(),
            has_master_weights: self.train.precision == Precision::Bf16,
            ..LayoutSpec::default()
        })
    }

    fn of_model<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.model.options.get(name) else { return Ok(None) };
        serde_path_to_error::deserialize(value.clone()).map(Some).map_err(|error| {
            let path = error.path().iter().filter_map(segment_name);
            let key = path.fold(format!("model.{name}"), |key, part| format!("{key}.{part}"));
            Error::config(&key, with_suggestion(error.inner().message(), &[]))
        })
    }

    /// Every plugin table, with its dotted key and the kind that it needs. A dataset's transforms
    /// follow it. A holdout has only those.
    pub fn visit_plugins<E>(
        &mut self,
        mut visit: impl FnMut(&str, Kind, &mut PluginTable) -> Result<(), E>,
    ) -> Result<(), E> {
        visit("model", Kind::Model, &mut self.model)?;
        let has_holdout = self.data.holdout().is_some();
        for (key, data) in
            [("data.train", Some(&mut self.data.train)), ("data.eval", self.data.eval.as_mut())]
        {
            let Some(data) = data else { continue };
            if key == "data.train" || !has_holdout {
                visit(key, Kind::Dataset, data)?;
            }
            for (nth, transform) in data.transforms.iter_mut().enumerate() {
                visit(&format!("{key}.transforms.{nth}"), Kind::Transform, transform)?;
            }
        }
        visit("sampler", Kind::Sampler, &mut self.sampler)?;
        visit("loss", Kind::Loss, &mut self.loss)?;
        for (nth, metric) in self.metrics.iter_mut().enumerate() {
            visit(&format!("metrics.{nth}"), Kind::Metric, metric)?;
        }
        visit("scheduler", Kind::Scheduler, &mut self.scheduler)
    }

    fn settle_early_stopping(&mut self) -> Result<()> {
        let Some(EarlyStopping { metric, patience, min_delta }) = &self.train.early_stopping else {
            return Ok(());
        };
        let is_evaluated = self.data.eval.is_some()
            && self.train.eval_every_epochs.max(self.train.eval_every_steps) > 0;
        ensure!(
            is_evaluated,
            key = "train.early_stopping",
            "needs [data.eval], and evaluations before the end"
        );
        ensure!(*patience > 0, key = "train.early_stopping.patience", "must be at least 1");
        ensure!(
            (0.0..f64::INFINITY).contains(min_delta),
            key = "train.early_stopping.min_delta",
            "must be 0 or more"
        );
        if !self.checkpoint.best.contains(metric) {
            self.checkpoint.best.push(metric.clone());
        }
        Ok(())
    }

    /// Checks what types cannot, and fills in the defaults that depend on other keys.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let Train { epochs, max_steps, batch, micro_batch, .. } = self.train;
        ensure!(
            epochs.or(max_steps).is_some(),
            key = "train",
            "give `epochs`, `max_steps` or both"
        );
        ensure!((1..=BATCH).contains(&batch), key = "train.batch", "must be 1 to {BATCH}");
        ensure!(micro_batch != Some(0), key = "train.micro_batch", "must be at least 1");
        let (threads, share) = (self.loader.threads.unwrap_or(1), self.limits.bad_samples);
        ensure!((1..=THREADS).contains(&threads), key = "loader.threads", "must be 1 to {THREADS}");
        ensure!((0.0..=1.0).contains(&share), key = "limits.bad_samples", "must be 0 to 1");
        self.data.settle()?;
        self.settle_early_stopping()?;
        let Checkpoint { keep, best, .. } = &self.checkpoint;
        ensure!(*keep > 0, key = "checkpoint.keep", "must be at least 1");
        let can_rank = best.is_empty() || self.data.eval.is_some();
        ensure!(can_rank, key = "checkpoint.best", "needs an evaluation set, [data.eval]");
        let is_name = |name: &String| (1..=40).contains(&name.len());
        ensure!(best.iter().all(is_name), key = "checkpoint.best", "a name has 1 to 40 bytes");
        self.weights()?;
        self.lora()?.iter().try_for_each(Lora::check)?;
        MovingAverage::check_all(&self.moving_averages()?)?;
        self.visit_plugins(|key, kind, table| {
            let may_rescan = key == "data.train" || !table.rescan;
            ensure!(may_rescan, key = &format!("{key}.rescan"), "only the training set has this");
            ensure!(
                key == "data.eval" || !table.own_transforms,
                key = &format!("{key}.own_transforms"),
                "only the evaluation set has this"
            );
            let key = &format!("{key}.transforms");
            ensure!(
                kind == Kind::Dataset || table.transforms.is_empty(),
                key = key,
                "only a dataset has these"
            );
            Ok(())
        })?;
        self.optimizer.settle()?;
        let is_idle =
            self.layout()?.trainable.is_some_and(|it| it.is_empty()) && self.lora()?.is_none();
        ensure!(
            !is_idle,
            key = "model.trainable",
            "the list is empty, so nothing would be trained"
        );
        Ok(())
    }
}

/// As a part of a dotted key.
pub(crate) fn segment_name(segment: &Segment) -> Option<String> {
    match segment {
        Segment::Seq { index } => Some(index.to_string()),
        Segment::Map { key } => Some(key.clone()),
        Segment::Enum { .. } | Segment::Unknown => None,
    }
}
