//! How a config differs from the one that a run folder was made with.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

/// Tables that cannot change the result.
const FREE: [&str; 3] = ["limits", "loader", "checkpoint"];

/// A phrase for each key that can change the result, and does not have the value that it had.
pub fn differences(stored: &Table, given: &Table) -> Vec<String> {
    let [stored, given] = [stored, given].map(|config| {
        let mut leaves = BTreeMap::new();
        for (key, value) in config.iter().filter(|(key, _)| !FREE.contains(&key.as_str())) {
            flatten(key.clone(), value, &mut leaves);
        }
        leaves
    });
    let keys: BTreeSet<_> = stored.keys().chain(given.keys()).collect();
    let shown = |value: Option<&&Value>| value.map_or("not set".to_owned(), ToString::to_string);
    keys.into_iter()
        .filter(|&key| stored.get(key) != given.get(key) && !key.ends_with(".if_missing"))
        .map(|key| {
            format!("{key} was {}, and is now {}", shown(stored.get(key)), shown(given.get(key)))
        })
        .collect()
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
