//! How a config differs from the one that a run folder was made with.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

/// Tables that cannot change the result.
const FREE: [&str; 3] = ["limits", "loader", "checkpoint"];

/// Whether these may change depends on the scheduler.
const LENGTH: [&str; 2] = ["train.epochs", "train.max_steps"];

/// Keys of standard plugins that a run may gain, since an earlier build did without them. If one
/// changes the samples, the dataset's index shows it.
const SAYS_WHAT_WAS_ASSUMED: [&str; 6] =
    ["encoding", "keep", "all_splits", "box_format", "relative", "as_exported"];

/// A phrase for each key that does not have the value that it had.
#[derive(Default)]
pub struct Differences {
    /// Those that make it another run.
    pub in_result: Vec<String>,
    pub in_length: Vec<String>,
    /// A standard plugin is of another release.
    pub in_build: Vec<String>,
}

impl Differences {
    pub fn between(stored: &Table, given: &Table) -> Self {
        let [stored, given] = [stored, given].map(leaves);
        let is_built_in = |table: &str| {
            [&stored, &given].iter().all(|config| config.contains_key(&format!("{table}.built_in")))
        };
        let shown =
            |value: Option<&&Value>| value.map_or("not set".to_owned(), ToString::to_string);
        let mut differences = Self::default();
        for key in stored.keys().chain(given.keys()).collect::<BTreeSet<_>>() {
            let (was, now) = (stored.get(key), given.get(key));
            let list = match key.rsplit_once('.') {
                _ if was == now => continue,
                Some((_, "if_missing" | "built_in" | "own_transforms")) => continue,
                Some((table, name))
                    if was.is_none()
                        && SAYS_WHAT_WAS_ASSUMED.contains(&name)
                        && is_built_in(table) =>
                {
                    continue;
                }
                Some((table, "sha256")) if is_built_in(table) => &mut differences.in_build,
                _ if LENGTH.contains(&key.as_str()) => &mut differences.in_length,
                _ => &mut differences.in_result,
            };
            list.push(format!("{key} was {}, and is now {}", shown(was), shown(now)));
        }
        differences
    }
}

/// The keys that a step's result depends on, by dotted name, each with its value as TOML.
pub fn result_keys(config: &Table) -> BTreeMap<String, String> {
    let matters = |key: &str| !LENGTH.contains(&key) && !key.ends_with(".if_missing");
    let kept = leaves(config).into_iter().filter(|(key, _)| matters(key));
    kept.map(|(key, value)| (key, value.to_string())).collect()
}

/// The keys that say what a run is, by dotted name, each as a string, a number or a boolean.
pub fn hyperparameters(config: &Table) -> BTreeMap<String, Value> {
    let is_bookkeeping =
        |key: &str| [".sha256", ".built_in", ".if_missing"].iter().any(|end| key.ends_with(end));
    let plain =
        |value: &Value| if value.is_array() { value.to_string().into() } else { value.clone() };
    let kept = leaves(config).into_iter().filter(|(key, _)| !is_bookkeeping(key));
    kept.map(|(key, value)| (key, plain(value))).collect()
}

fn leaves(config: &Table) -> BTreeMap<String, &Value> {
    let mut leaves = BTreeMap::new();
    for (key, value) in config.iter().filter(|(key, _)| !FREE.contains(&key.as_str())) {
        flatten(key.clone(), value, &mut leaves);
    }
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
