//! The config file: its keys, their defaults, and the values that they may take.

mod difference;
mod groups;
mod optimizer;
mod plugin_table;
mod source;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_base::limits::{BATCH, THREADS, Time};
use trainer_base::text::with_suggestion;
use trainer_control::{Batching, Length};
use trainer_core::{Error, Result, ensure};

pub use difference::Differences;
pub use groups::{GroupTable, check_patterns};
pub use optimizer::Optimizer;
pub use plugin_table::{PluginTable, anchored};
pub use source::{Refusal, Source, read_file};
use trainer_graph::Precision;
use trainer_sandbox::Kind;
use trainer_store::Pretrained;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    pub seed: u64,
    pub model: PluginTable,
    pub data: Data,
    pub sampler: PluginTable,
    pub loss: PluginTable,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub metrics: Vec<PluginTable>,
    pub scheduler: PluginTable,
    pub optimizer: Optimizer,
    pub train: Train,
    #[serde(default)]
    pub loader: Loader,
    #[serde(default)]
    pub checkpoint: Checkpoint,
    #[serde(default)]
    pub limits: Limits,
}

/// Tables whose `plugin` may be left out.
const DEFAULT_PLUGINS: [(&str, &str); 2] = [("sampler", "shuffle"), ("scheduler", "constant")];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Data {
    pub train: PluginTable,
    pub eval: Option<PluginTable>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Train {
    pub epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub batch: usize,
    pub micro_batch: Option<usize>,
    /// `false` allows any order of sums. The processor's reduction keeps the exact one regardless.
    #[serde(default = "yes")]
    pub exact: bool,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default = "one")]
    pub eval_every_epochs: u64,
    #[serde(default)]
    pub eval_every_steps: u64,
}

fn yes() -> bool {
    true
}

fn one() -> u64 {
    1
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loader {
    pub threads: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoint {
    pub every_steps: Option<u64>,
    pub every: Option<Time>,
    pub keep: usize,
    /// Metrics, each of which keeps the checkpoint where it was best.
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

    /// By default a batch is cut in at most 8, but never finer than it takes to get down to 32 samples.
    pub fn batching(&self) -> Batching {
        let default = self.batch.div_ceil(8).max(32);
        Batching {
            batch: self.batch,
            micro_batch: self.micro_batch.unwrap_or(default).min(self.batch),
        }
    }
}

/// A key of the model's table that is the host's, though other kinds of plugin may have one.
pub const WEIGHTS_KEY: &str = "weights";

impl Config {
    pub fn weights(&self) -> Result<Option<Pretrained>> {
        let Some(value) = self.model.options.get(WEIGHTS_KEY) else { return Ok(None) };
        serde_path_to_error::deserialize(value.clone()).map(Some).map_err(|error| {
            let key = format!("model.{WEIGHTS_KEY}.{}", error.path());
            Error::config(key.trim_end_matches('.'), with_suggestion(error.inner().message(), &[]))
        })
    }

    /// Every plugin table, with its dotted key and the kind that it needs. A dataset's transforms
    /// follow it.
    pub fn visit_plugins<E>(
        &mut self,
        mut visit: impl FnMut(&str, Kind, &mut PluginTable) -> Result<(), E>,
    ) -> Result<(), E> {
        visit("model", Kind::Model, &mut self.model)?;
        for (key, data) in
            [("data.train", Some(&mut self.data.train)), ("data.eval", self.data.eval.as_mut())]
        {
            let Some(data) = data else { continue };
            visit(key, Kind::Dataset, data)?;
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

    /// Checks what types cannot, and fills in the defaults that depend on other keys.
    fn settle(&mut self) -> Result<()> {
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
        let Checkpoint { keep, best, .. } = &self.checkpoint;
        ensure!(*keep > 0, key = "checkpoint.keep", "must be at least 1");
        let can_rank = best.is_empty() || self.data.eval.is_some();
        ensure!(can_rank, key = "checkpoint.best", "needs an evaluation set, [data.eval]");
        let is_name = |name: &String| (1..=40).contains(&name.len());
        ensure!(best.iter().all(is_name), key = "checkpoint.best", "a name has 1 to 40 bytes");
        self.weights()?;
        self.visit_plugins(|key, kind, table| {
            let may_rescan = key == "data.train" || !table.rescan;
            ensure!(may_rescan, key = &format!("{key}.rescan"), "only the training set has this");
            let key = &format!("{key}.transforms");
            ensure!(
                kind == Kind::Dataset || table.transforms.is_empty(),
                key = key,
                "only a dataset has these"
            );
            Ok(())
        })?;
        self.optimizer.settle()
    }
}
