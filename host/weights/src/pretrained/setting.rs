//! `model.weights` as the config has it.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, de};

pub(super) type Prefixes = BTreeMap<String, String>;

/// `model.weights`: a path, or a table of these keys. It is written back as the table.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pretrained {
    pub path: String,
    /// Where in a `torch.save` checkpoint the weights are. Dots lead further in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Whether a missing, extra or misshapen tensor is an error.
    pub strict: bool,
    /// From a prefix of the file's names to what replaces it. The longest one that fits is used.
    pub prefixes: BTreeMap<String, String>,
    /// Patterns of names, after `prefixes`, that are left out of both the file and the model.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignore: Vec<String>,
    /// Takes the head of an earlier run as it is, though its classes had other names or another order.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub any_classes: bool,
}

impl Pretrained {
    /// One line to paste under `[model]`.
    pub fn to_toml(&self) -> String {
        // TOML reads JSON's escapes.
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        let mut keys = vec![format!("path = {}", quoted(&self.path))];
        keys.extend(self.key.as_deref().map(|key| format!("key = {}", quoted(key))));
        if !self.strict {
            keys.push("strict = false".into());
        }
        if !self.prefixes.is_empty() {
            let rules = self.prefixes.iter();
            let rules: Vec<_> =
                rules.map(|(from, to)| format!("{} = {}", quoted(from), quoted(to))).collect();
            keys.push(format!("prefixes = {{ {} }}", rules.join(", ")));
        }
        if !self.ignore.is_empty() {
            keys.push(format!("ignore = {}", serde_json::Value::from(&self.ignore[..])));
        }
        if self.any_classes {
            keys.push("any_classes = true".into());
        }
        format!("weights = {{ {} }}", keys.join(", "))
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    path: String,
    key: Option<String>,
    strict: Option<bool>,
    #[serde(default)]
    prefixes: Prefixes,
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    any_classes: bool,
}

/// An untagged enum would hide which key of the table is wrong.
struct PathOrTable;

impl<'de> Visitor<'de> for PathOrTable {
    type Value = Table;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a path in quotes, or a table with a `path` key")
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Table, E> {
        Ok(Table { path: path.to_owned(), ..Table::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Table, A::Error> {
        Table::deserialize(MapAccessDeserializer::new(map))
    }
}

impl<'de> Deserialize<'de> for Pretrained {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Table { path, key, strict, prefixes, ignore, any_classes } =
            deserializer.deserialize_any(PathOrTable)?;
        Ok(Self { path, key, strict: strict.unwrap_or(true), prefixes, ignore, any_classes })
    }
}
