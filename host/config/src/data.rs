//! The `[data]` table, and what its evaluation set takes from its training set.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Value;
use trainer_core::{Result, bail, ensure};

use crate::plugin_table::PluginTable;

pub const HOLDOUT_KEY: &str = "holdout";
/// Beside `text` or `messages`.
const TEXT_KEYS: [&str; 8] = [
    "tokenizer",
    "tokenizer_config",
    "chat_template",
    "label",
    "positive",
    "max_length",
    "add_eos",
    "pack",
];

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Data {
    /// The training set.
    pub train: PluginTable,
    /// The evaluation set. It has its own `transforms`. In place of a plugin, `holdout = 0.1` takes
    /// [that fraction](experiments.md#a-holdout) of the training set.
    pub eval: Option<PluginTable>,
}

impl Data {
    /// The fraction of the training set that is the evaluation set.
    pub fn holdout(&self) -> Option<f64> {
        self.eval.as_ref()?.options.get(HOLDOUT_KEY)?.as_float()
    }

    pub(crate) fn settle(&mut self) -> Result<()> {
        let Self { train, eval: Some(eval) } = self else { return Ok(()) };
        if let Some(share) = eval.options.get(HOLDOUT_KEY) {
            let is_share = matches!(share, Value::Float(it) if 0.0 < *it && *it < 1.0);
            ensure!(
                is_share,
                key = "data.eval.holdout",
                "must be a fraction between 0 and 1, such as 0.1"
            );
            ensure!(
                !train.rescan,
                key = "data.eval.holdout",
                "new files would move the split, so it cannot go with `rescan`"
            );
            let own = eval.options.keys().map(String::as_str).find(|&key| key != HOLDOUT_KEY);
            if let Some(key) = own.or((eval.plugin != train.plugin).then_some("plugin")) {
                bail!(
                    key = &format!("data.eval.{key}"),
                    "a holdout is read as the training set is; leave out this key, or `holdout`"
                );
            }
        } else if train.is_tokenized() && eval.is_table() {
            let has_columns =
                ["text", "messages"].iter().any(|&key| eval.options.contains_key(key));
            for key in ["text", "messages"].into_iter().filter(|_| !has_columns).chain(TEXT_KEYS) {
                train
                    .options
                    .get(key)
                    .into_iter()
                    .for_each(|it| _ = eval.options.entry(key).or_insert(it.clone()));
            }
        }
        Ok(())
    }
}
