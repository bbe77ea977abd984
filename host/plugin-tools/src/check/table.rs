//! Checks of a plugin's table: that it says which keys it takes, opens, and refuses bad ones.

use serde_json::{Map, Value as Json, json};
use trainer_base::{Fault, FaultKind};
use trainer_config::schema::{Key, Keys};
use trainer_sandbox::{Binding, Kind, Plugin};

use super::report::{Check, CheckLog, CheckResult};
use crate::failure::{Failure, require};
use crate::harness::is_the_hosts;

type Table = Map<String, Json>;

pub fn read_keys(plugin: &Plugin, kind: Kind) -> Result<(Keys, String), Failure> {
    let keys = Keys::parse(&plugin.schema(kind)?).map_err(Failure::Wrong)?;
    for Key { name, .. } in &keys.all {
        require!(
            !is_the_hosts(name, kind),
            "the host keeps the key `{name}`, so the plugin would never get it"
        );
    }
    let names: Vec<_> = keys.all.iter().map(|key| key.name.as_str()).collect();
    let listed = if names.is_empty() { "none".into() } else { names.join(", ") };
    Ok((keys, listed))
}

/// Opens the plugin with its own table, and then with invalid ones. Returns the first instance.
pub fn open<T>(
    log: &mut CheckLog,
    subject: &Binding,
    keys: &Keys,
    open: impl Fn(&Binding) -> Result<T, Fault>,
) -> Option<T> {
    let opened = open_once(log, subject, &open)?;
    log.check(Check::Config, || bad_tables(subject, keys, true, &open));
    Some(opened)
}

pub fn open_once<T>(
    log: &mut CheckLog,
    subject: &Binding,
    open: impl Fn(&Binding) -> Result<T, Fault>,
) -> Option<T> {
    log.obtain(Check::Opens, || Ok((open(subject)?, format!("with {}", subject.config))))
}

/// `tries_edges` adds values such as 0, which the plugin may take or refuse, but not crash on.
pub fn bad_tables<T>(
    subject: &Binding,
    keys: &Keys,
    tries_edges: bool,
    open: impl Fn(&Binding) -> Result<T, Fault>,
) -> CheckResult {
    let good: Table = serde_json::from_str(&subject.config).unwrap_or_default();
    let mut changes = vec![("no_such_key", Some(json!(1)), !keys.is_open)];
    for key in keys.all.iter().filter(|key| !key.name.contains('.')) {
        changes.extend(key.required.then_some((&*key.name, None, true)));
        changes.extend(mistyped(key).map(|value| (&*key.name, Some(value), true)));
        let edges = edges(key).filter(|_| tries_edges);
        changes.extend(edges.map(|value| (&*key.name, Some(value), false)));
    }
    for (key, value, must_refuse) in &changes {
        let mut table = good.clone();
        let how = match value {
            Some(value) => {
                table.insert(key.to_string(), value.clone());
                format!("with `{key} = {value}`")
            }
            None => {
                table.shift_remove(*key);
                format!("without the required `{key}`")
            }
        };
        match open(&Binding { config: Json::Object(table).to_string(), ..subject.clone() }) {
            Err(fault) if matches!(fault.kind, FaultKind::PluginError | FaultKind::Io) => {}
            // Such as a dataset that is left with no samples, which the host refuses.
            Err(fault) if fault.kind == FaultKind::Contract && !must_refuse => {}
            Err(fault) => return Err(Failure::from(fault).when(how)),
            Ok(_) => {
                require!(!must_refuse, "it opens {how}");
            }
        }
    }
    Ok(format!("bad tables refused, and no crash, in {} tries", changes.len()))
}

fn mistyped(key: &Key) -> Option<Json> {
    let takes = |name: &str| key.takes.contains(name);
    let others = [("string", json!("text")), ("boolean", json!(true)), ("array", json!([[]]))];
    let (_, value) = others.into_iter().find(|(name, _)| !takes(name))?;
    (!key.takes.is_empty()).then_some(value)
}

fn edges(key: &Key) -> impl Iterator<Item = Json> {
    key.takes.iter().flat_map(|name| match name.as_str() {
        "integer" | "number" => vec![json!(0), json!(-1)],
        "string" => vec![json!("")],
        "array" => vec![json!([]), json!([0])],
        _ => Vec::new(),
    })
}
