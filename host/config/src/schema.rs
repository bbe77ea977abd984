//! The keys of a table, read from its JSON Schema, for people and for the conformance suite.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use trainer_base::output::print_table;
use trainer_base::text::clipped;
use trainer_core::Dependence;

/// A plugin that lists more is not describing a table that people write.
const MOST_KEYS: usize = 1000;
const SCHEMA_BYTES: usize = 1 << 20;

#[derive(Serialize)]
pub struct Key {
    /// Dotted, for a key inside a table.
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub required: bool,
    /// As TOML.
    pub default: Option<String>,
    pub meaning: String,
    /// The JSON types that it takes. If there is none, it takes any.
    #[serde(skip)]
    pub takes: BTreeSet<String>,
}

pub struct Keys {
    pub all: Vec<Key>,
    /// The schema's own example, or else one of each required key that has one.
    pub example: Map<String, Json>,
    /// The schema says that it takes keys beyond these.
    pub is_open: bool,
    /// What the plugin says that its results depend on.
    pub depends_on: Vec<Dependence>,
}

impl Keys {
    pub fn parse(schema: &str) -> Result<Self, String> {
        if schema.len() > SCHEMA_BYTES {
            return Err(format!("its schema has more than {SCHEMA_BYTES} bytes"));
        }
        let schema: Json =
            serde_json::from_str(schema).map_err(|why| format!("its schema is not JSON: {why}"))?;
        if schema["type"] != "object" {
            return Err(r#"its schema does not have `"type": "object"`"#.into());
        }
        let depends_on = Option::<Vec<_>>::deserialize(&schema[Dependence::SCHEMA_KEY])
            .map_err(|why| format!("`{}` in its schema: {why}", Dependence::SCHEMA_KEY))?;
        let keys = Self { depends_on: depends_on.unwrap_or_default(), ..Self::of(&schema) };
        let is_modest = keys.all.len() <= MOST_KEYS;
        is_modest.then_some(keys).ok_or_else(|| format!("it has more than {MOST_KEYS} keys"))
    }

    pub fn of(schema: &Json) -> Self {
        let mut all = Vec::new();
        gather(schema, "", &mut all);
        let of_required = || {
            let required = properties(schema).filter(|(name, _)| is_required(schema, name));
            required.filter_map(|(name, it)| Some((name.clone(), it["examples"].get(0)?.clone())))
        };
        let whole = schema["examples"][0].as_object().cloned();
        let is_open =
            schema["additionalProperties"] == true || schema["additionalProperties"].is_object();
        let example = whole.unwrap_or_else(|| of_required().collect());
        Self { all, is_open, example, depends_on: Vec::new() }
    }

    pub fn print(&self, indent: &str) {
        let rows = self.all.iter().map(|key| {
            let unset = if key.required { "required" } else { "-" };
            let default = key.default.as_deref().unwrap_or(unset);
            [&key.name, &key.type_name, default, &key.meaning].map(String::from)
        });
        let heads = ["KEY", "TYPE", "DEFAULT", "MEANING"].map(String::from);
        print_table(indent, [heads].into_iter().chain(rows));
    }
}

/// The keys that have a `default_with_weights`, which holds where `model.weights` is set.
pub fn defaults_with_weights(schema: &Json) -> impl Iterator<Item = (&String, &Json)> {
    properties(schema).filter_map(|(name, it)| Some((name, it.get("default_with_weights")?)))
}

fn properties(schema: &Json) -> impl Iterator<Item = (&String, &Json)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn list(value: &Json) -> &[Json] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn is_required(table: &Json, name: &str) -> bool {
    list(&table["required"]).iter().any(|required| required == name)
}

/// A type with a `title` is described elsewhere, so its keys are not listed.
fn gather(table: &Json, prefix: &str, keys: &mut Vec<Key>) {
    for (name, schema) in properties(table) {
        if keys.len() > MOST_KEYS {
            return;
        }
        // An optional key of a documented type has its meaning on that choice.
        let meaning =
            [schema].into_iter().chain(choices(schema)).find_map(|it| it["description"].as_str());
        let words = meaning.unwrap_or_default().split_whitespace();
        keys.push(Key {
            name: clipped(format!("{prefix}{name}")),
            type_name: clipped(type_name(schema)),
            required: is_required(table, name),
            default: as_toml(&schema["default"]).map(clipped),
            meaning: clipped(words.collect::<Vec<_>>().join(" ")),
            takes: json_types(schema),
        });
        for inner in [schema, &schema["items"]].into_iter().filter(|it| it["title"].is_null()) {
            gather(inner, &clipped(format!("{prefix}{name}.")), keys);
        }
    }
}

fn choices(schema: &Json) -> impl Iterator<Item = &Json> {
    list(&schema["anyOf"]).iter().chain(list(&schema["oneOf"]))
}

fn own_types(schema: &Json) -> impl Iterator<Item = &str> {
    let named = &schema["type"];
    list(named).iter().chain([named]).filter_map(Json::as_str).filter(|&name| name != "null")
}

fn json_types(schema: &Json) -> BTreeSet<String> {
    own_types(schema).map(String::from).chain(choices(schema).flat_map(json_types)).collect()
}

fn type_name(schema: &Json) -> String {
    if let Some(title) = schema["title"].as_str() {
        return title.into();
    }
    let values = list(&schema["enum"]).iter().chain([&schema["const"]]);
    let mut names: Vec<_> = values.filter_map(as_toml).collect();
    if names.is_empty() {
        names.extend(own_types(schema).map(|name| match name {
            "array" => list_name(schema),
            "object" => "table".into(),
            other => other.into(),
        }));
        names.extend(choices(schema).filter(|it| it["type"] != "null").map(type_name));
    }
    if names.is_empty() { "any".into() } else { names.join(" or ") }
}

fn list_name(schema: &Json) -> String {
    let item = type_name(&schema["items"]);
    match schema["maxItems"].as_u64().filter(|&most| schema["minItems"] == most) {
        Some(count) => format!("[{item}; {count}]"),
        None => format!("[{item}]"),
    }
}

fn as_toml(value: &Json) -> Option<String> {
    to_toml(value).map(|value| value.to_string())
}

/// TOML has no null, so a key that is null is left out.
pub fn to_toml(value: &Json) -> Option<toml::Value> {
    Some(match value {
        Json::Null => return None,
        Json::Array(items) => items.iter().filter_map(to_toml).collect::<Vec<_>>().into(),
        Json::Object(table) => {
            let entries = table.iter().filter_map(|(key, it)| Some((key.clone(), to_toml(it)?)));
            entries.collect::<toml::Table>().into()
        }
        Json::Number(number) if number.is_f64() => {
            // A float32's 0.1 comes as 0.10000000149011612.
            let (wide, narrow) = (number.as_f64()?, number.as_f64()? as f32);
            if f64::from(narrow) == wide { narrow.to_string().parse().ok()? } else { wide }.into()
        }
        plain => toml::Value::try_from(plain).ok()?,
    })
}
