//! How a config differs from the one that a run folder was made with.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use crate::plugin_table::FILE_KEYS;

/// Tables that cannot change the result.
const FREE: [&str; 3] = ["limits", "loader", "checkpoint"];

/// Likewise, keys.
const FREE_KEYS: [&str; 2] = ["train.recompute", "train.shard"];

const LENGTH: [&str; 2] = ["train.epochs", "train.max_steps"];

/// Keys of standard plugins that a run may gain, since an earlier build did without them. If one
/// changes the samples, the dataset's index shows it.
const ADDED_KEYS: [&str; 9] = [
    "encoding",
    "keep",
    "all_splits",
    "box_format",
    "relative",
    "as_exported",
    "accept",
    "ignore",
    "unlabelled",
];

#[derive(Clone)]
pub struct Change {
    /// Dotted. It is a table's if the change is in a file that the table's plugin reads.
    pub key: String,
    pub phrase: String,
}

impl Change {
    pub fn phrases<'a>(changes: impl IntoIterator<Item = &'a Self>) -> Vec<String> {
        changes.into_iter().map(|change| change.phrase.clone()).collect()
    }
}

/// The changed keys. Except for `in_result`, a change still allows a resume if it
/// would have had no effect so far.
#[derive(Default)]
pub struct Differences {
    pub in_result: Vec<Change>,
    pub in_length: Vec<Change>,
    /// The scheduler, and the learning rates that it starts from.
    pub in_rates: Vec<Change>,
    /// When groups of parameters are frozen.
    pub in_freezes: Vec<Change>,
    /// The evaluation set, the metrics, and when they are used.
    pub in_evaluation: Vec<Change>,
    /// Where a standard plugin's files are.
    pub in_paths: Vec<Change>,
    /// A standard plugin is from another release.
    pub in_build: Vec<Change>,
    /// One of the user's plugins is another file. That change is in one of the lists.
    pub has_rebuilt_plugin: bool,
}

impl Differences {
    pub fn between(stored: &Table, given: &Table) -> Self {
        let [stored, given] = [stored, given].map(leaves);
        let is_built_in = |table: &str| {
            [&stored, &given].iter().all(|config| config.contains_key(&format!("{table}.built_in")))
        };
        // A rescanned set's index, which checkpoints hold, has its paths.
        let may_move =
            |table: &str| is_built_in(table) && !given.contains_key(&format!("{table}.rescan"));
        let shown =
            |value: Option<&&Value>| value.map_or("not set".to_owned(), ToString::to_string);
        let mut differences = Self::default();
        for key in stored.keys().chain(given.keys()).collect::<BTreeSet<_>>() {
            let (was, now) = (stored.get(key), given.get(key));
            let (table, name) = key.rsplit_once('.').unwrap_or(("", key));
            let is_group = table.starts_with("optimizer.groups.");
            let list = match name {
                _ if was == now => continue,
                "if_missing" | "built_in" | "own_transforms" => continue,
                _ if was.is_none() && ADDED_KEYS.contains(&name) && is_built_in(table) => {
                    continue;
                }
                "sha256" if is_built_in(table) => &mut differences.in_build,
                _ if key == "data.eval.holdout" => &mut differences.in_result,
                _ if is_path(name) && was.and(now).is_some() && may_move(table) => {
                    &mut differences.in_paths
                }
                _ if LENGTH.contains(&key.as_str()) => &mut differences.in_length,
                _ if key.starts_with("scheduler.") => &mut differences.in_rates,
                "lr" if is_group || table == "optimizer" => &mut differences.in_rates,
                "frozen_until" | "frozen_after" if is_group => &mut differences.in_freezes,
                _ if is_of_evaluation(key) => &mut differences.in_evaluation,
                _ => &mut differences.in_result,
            };
            let phrase = format!("{key} was {}, and is now {}", shown(was), shown(now));
            list.push(Change { key: key.clone(), phrase });
            differences.has_rebuilt_plugin |= name == "sha256"
                && stored.contains_key(&format!("{table}.plugin"))
                && !stored.contains_key(&format!("{table}.built_in"));
        }
        differences
    }

    /// The differences that would affect later steps.
    pub fn in_settings(&self) -> Vec<Change> {
        let Self { in_result, in_length, in_rates, in_freezes, in_evaluation, .. } = self;
        [in_result, in_length, in_rates, in_freezes, in_evaluation]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }
}

/// For a key of a standard plugin's table.
fn is_path(name: &str) -> bool {
    matches!(name, "path" | "read") || FILE_KEYS.contains(&name)
}

/// For a dotted key, or that of a table.
pub fn is_of_evaluation(key: &str) -> bool {
    ["data.eval", "metrics", "train.eval_every_"].iter().any(|start| key.starts_with(start))
}

/// The keys that a step's result depends on, by dotted name, each with its value as TOML.
pub fn result_keys(config: &Table) -> BTreeMap<String, String> {
    let matters = |key: &str| !LENGTH.contains(&key) && !key.ends_with(".if_missing");
    let kept = leaves(config).into_iter().filter(|(key, _)| matters(key));
    kept.map(|(key, value)| (key, value.to_string())).collect()
}

/// The keys that say what a run is, by dotted name, each as a string, a number or a boolean.
pub fn hyperparameters(config: &Table) -> serde_json::Map<String, serde_json::Value> {
    let is_bookkeeping =
        |key: &str| [".sha256", ".built_in", ".if_missing"].iter().any(|end| key.ends_with(end));
    let plain =
        |value: &Value| if value.is_array() { value.to_string().into() } else { value.clone() };
    let kept = leaves(config).into_iter().filter(|(key, _)| !is_bookkeeping(key));
    kept.map(|(key, value)| (key, serde_json::json!(plain(value)))).collect()
}

fn leaves(config: &Table) -> BTreeMap<String, &Value> {
    let mut leaves = BTreeMap::new();
    for (key, value) in config.iter().filter(|(key, _)| !FREE.contains(&key.as_str())) {
        flatten(key.clone(), value, &mut leaves);
    }
    leaves.retain(|key, _| !FREE_KEYS.contains(&key.as_str()));
    leaves
}

fn flatten<'a>(key: String, value: &'a Value, leaves: &mut BTreeMap<String, &'a Value>) {
    match value {
        Value::Table(table) => {
            table.iter().for_each(|(name, value)| flatten(format!("{key}.{name}"), value, leaves));
        }
        Value::Array(items) if items.iter().any(Value::is_table) => {
            items
                .iter()
                .zip(0..)
                .for_each(|(value, nth)| flatten(format!("{key}.{nth}"), value, leaves));
        }
        _ => _ = leaves.insert(key, value),
    }
}
