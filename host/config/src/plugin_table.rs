//! A table that names a plugin: the few keys that the host reads, and the rest for the plugin.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};
use trainer_base::files::explain;
use trainer_base::limits::Time;
use trainer_base::watch::blocking;
use trainer_core::{Error, Result, bail, ensure};
use trainer_sandbox::{Grants, Pattern, PluginSpec};
use trainer_weights::HubFile;

use crate::patterns;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(expecting = "a table with a `plugin` key")]
#[schemars(title = "plugin table")]
pub struct PluginTable {
    /// A standard plugin's name, or the stem of a file under `--plugins`.
    pub plugin: String,
    /// Refuses the plugin unless its file has this hash.
    pub sha256: Option<String>,
    /// Set in a stored config for a standard plugin, whose `sha256` is then recorded but not
    /// enforced.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub built_in: bool,
    /// Files and folders that the plugin may read, besides its `path`. A link that leads outside
    /// all of them is refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<String>,
    /// Text to add to the error when files are missing, such as where to get them.
    pub if_missing: Option<String>,
    /// `[data.train]` only: picks up new files before each epoch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rescan: bool,
    /// `[data.eval]` only: allows transforms that normalize differently from the training set's, or
    /// are random.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own_transforms: bool,
    #[serde(flatten)]
    #[schemars(skip)]
    pub options: Table,
    /// Datasets only: transforms, applied in order.
    #[schemars(schema_with = "list_of_tables")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub transforms: Vec<PluginTable>,
}

/// The standard datasets that read rows of named values.
pub const TABLES: [&str; 4] = ["csv", "jsonl", "parquet", "tokenized"];
/// Keys of standard plugins, beside `path`, that name a file.
pub const FILE_KEYS: [&str; 4] = ["tokenizer", "tokenizer_config", "chat_template", "config"];

/// Those of the standard plugin of that name.
pub(crate) fn file_keys(plugin: &str) -> &'static [&'static str] {
    match plugin {
        "bert" | "llama" => &FILE_KEYS[3..],
        _ if TABLES.contains(&plugin) => &FILE_KEYS[..3],
        _ => &[],
    }
}

/// The type is recursive, which a schema without references cannot express.
fn list_of_tables(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "array", "items": { "title": "plugin table" } })
}

impl PluginTable {
    pub const HOST_KEYS: [&str; 7] =
        ["plugin", "sha256", "read", "if_missing", "rescan", "own_transforms", "transforms"];

    /// Whether it names the standard plugin `name`, and no file of the user's has taken its place.
    pub fn is_standard(&self, name: &str) -> bool {
        self.built_in && self.plugin == name
    }

    pub fn is_table(&self) -> bool {
        TABLES.contains(&&*self.plugin)
    }

    pub fn is_tokenized(&self) -> bool {
        self.is_table() && self.options.contains_key("tokenizer")
    }

    /// Those of [`FILE_KEYS`] that it has, if it names a standard plugin.
    pub fn file_keys(&self) -> &'static [&'static str] {
        file_keys(&self.plugin)
    }

    /// What the plugin is opened with. An error's key is relative to this table.
    pub fn spec(&self, base: &Path, limit: Time) -> Result<PluginSpec> {
        let mut options = self.options.clone();
        let find = |key: &str, path: &Path| {
            let path = base.join(path);
            blocking(format!("looking for {}", path.display()), limit, || existing(&path))
                .map_err(|why| Error::config(key, self.advised(why)))
        };
        let mut grants =
            Grants { base: base.into(), is_rescanned: self.rescan, ..Grants::default() };
        let spelt = |path: &Path| base.join(path).components().collect();
        match options.get_mut("path") {
            Some(Value::String(path)) => {
                let given = from_home(path);
                let matched = patterns::matches(base, &given, limit)
                    .map_err(|why| Error::config("path", self.advised(why)))?;
                let is_growing = matched.is_some() && self.rescan;
                ensure!(!is_growing, key = "rescan", "a pattern is matched once; give its folder");
                let text = |path: &Path| path.to_string_lossy().into_owned();
                match matched.as_deref().unwrap_or(std::slice::from_ref(&given)) {
                    [only] => {
                        grants.roots.push(find("path", only)?);
                        grants.origins.push(spelt(only));
                        *path = text(only);
                    }
                    several => {
                        *path = text(&given);
                        let holds_all = |it: &&Path| several.iter().all(|one| one.starts_with(it));
                        grants.origins.extend(several[0].ancestors().find(holds_all).map(spelt));
                        let roots = several.iter().map(|it| find("path", it));
                        grants.pattern = Some(Arc::new(Pattern {
                            text: path.clone(),
                            matches: several.iter().map(|it| text(it)).collect(),
                            roots: roots.collect::<Result<_>>()?,
                        }));
                    }
                }
            }
            Some(other) => bail!(key = "path", "expected a path in quotes, found {other}"),
            None => {}
        }
        for (nth, path) in self.read.iter().enumerate() {
            grants.roots.push(find(&format!("read.{nth}"), &from_home(path))?);
            grants.origins.push(spelt(&from_home(path)));
        }
        for (key, value) in &options {
            ensure!(fits_json(value), key = key, "plugins take no dates, `inf` or `nan`");
        }
        let config = serde_json::to_string(&options)?;
        Ok(PluginSpec {
            name: self.plugin.clone(),
            config,
            grants,
            fields: Default::default(),
            python: None,
        })
    }

    /// Adds `if_missing` to a message about a missing file.
    pub fn advised(&self, message: String) -> String {
        self.if_missing
            .iter()
            .fold(message, |message, advice| format!("{message}. {}", advice.trim()))
    }

    /// Makes the paths independent of the folder that the config is in.
    pub fn anchor(&mut self, base: &Path) {
        for &key in self.file_keys().iter().filter(|_| self.built_in) {
            if let Some(Value::String(path)) = self.options.get_mut(key).filter(|it| !is_on_hub(it))
            {
                *path = spelt_from(base, path).to_string_lossy().into_owned();
            }
        }
        let path = self.options.get_mut("path").and_then(|path| match path {
            Value::String(path) => Some(path),
            _ => None,
        });
        for path in self.read.iter_mut().chain(path) {
            *path = anchored(base, path).to_string_lossy().into_owned();
        }
    }
}

/// Where a path in the config leads.
pub fn anchored(base: &Path, path: &str) -> PathBuf {
    let joined = base.join(from_home(path));
    joined.canonicalize().unwrap_or(joined)
}

/// As [`anchored`], but a link is not followed: in the hub's cache it leads away from the file's
/// siblings.
pub fn spelt_from(base: &Path, path: &str) -> PathBuf {
    base.join(from_home(path)).components().collect()
}

pub(crate) fn is_on_hub(path: &Value) -> bool {
    path.as_str().is_some_and(|it| it.starts_with(HubFile::SCHEME))
}

/// Reads a leading `~/` as a shell would.
pub(crate) fn from_home(path: &str) -> PathBuf {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| path.into())
}

fn existing(path: &Path) -> Result<PathBuf, String> {
    path.canonicalize().map_err(|error| format!("{}: {}", path.display(), explain(path, &error)))
}

fn fits_json(value: &Value) -> bool {
    match value {
        Value::Float(number) => number.is_finite(),
        Value::Datetime(_) => false,
        Value::Array(items) => items.iter().all(fits_json),
        Value::Table(table) => table.values().all(fits_json),
        _ => true,
    }
}
