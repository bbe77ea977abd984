//! Where each key came from, a line of the file or a `--set`, so that an error can point there.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{io, path};

use toml::de::{DeTable, DeValue};
use toml::{Table, Value};
use trainer_base::files::{NOT_FOUND, read_file};
use trainer_base::limits::CONFIG_BYTES;
use trainer_base::text::{decode, nearest, with_suggestion};
use trainer_base::{ConfigError, Limits};
use trainer_core::Error;

use crate::data::HOLDOUT_KEY;
use crate::plugin_table::{PluginTable, file_keys, from_home, is_on_hub};
use crate::tables::{Config, DEFAULT_FILE, segment_name};

pub struct Source {
    path: PathBuf,
    text: String,
    /// The keys given by `--set`.
    overridden: Vec<String>,
    /// Errors in the table at this key name this flag instead.
    stand_in: Option<(&'static str, String)>,
    /// The folder that the file's paths start from.
    pub base: PathBuf,
}

impl Source {
    pub fn load(path: &Path, overrides: &[String]) -> Result<(Self, Config), ConfigError> {
        let refuse = |cause: &dyn Display| {
            ConfigError::new(format_args!("config {}", path.display()), cause)
        };
        let bytes = read_file(path, CONFIG_BYTES, Limits::default().io).map_err(|why| {
            let is_new_here = path == Path::new(DEFAULT_FILE) && why.starts_with(NOT_FOUND);
            refuse(&why).with_lines(is_new_here.then(|| "`trainer init` writes one.".into()))
        })?;
        let mut base = path::absolute(path).map_err(|error| refuse(&error))?;
        base.pop();
        Self::of_text(path, decode(&bytes).map_err(|why| refuse(&why))?, base, overrides)
    }

    /// As [`load`](Self::load), for a config that need not be on disk. Errors name it `path`.
    pub fn of_text(
        path: &Path,
        text: String,
        base: PathBuf,
        overrides: &[String],
    ) -> Result<(Self, Config), ConfigError> {
        let mut source =
            Self { path: path.into(), text, overridden: Vec::new(), stand_in: None, base };
        let mut root = Value::Table(source.parse()?);
        for assignment in overrides {
            let refuse = |why| ConfigError::new(format_args!("--set {assignment}"), why);
            source.overridden.push(assign(&mut root, assignment).map_err(refuse)?);
        }
        name_default_plugins(&mut root);
        let config = typed(root).and_then(|mut config| config.settle().map(|()| config));
        let config = config.map_err(|error| source.refuse_error("", &error))?;
        Ok((source, config))
    }

    /// For a config that is not in a file: errors then give no line.
    #[must_use]
    pub fn without_lines(self) -> Self {
        Self { text: String::new(), ..self }
    }

    /// For a table whose `path` a flag has given.
    #[must_use]
    pub fn blaming(self, table: &'static str, flag: String) -> Self {
        Self { stand_in: Some((table, flag)), ..self }
    }

    fn parse(&self) -> Result<Table, ConfigError> {
        self.text.parse().map_err(|error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line_and_column(offset).0 - 1);
            let shown = line.map(|line| line.trim().chars().take(200).collect());
            ConfigError::new(self.position(offset), error.message().trim()).with_lines(shown)
        })
    }

    pub fn refuse(&self, key: &str, cause: impl Display) -> ConfigError {
        let covers = |outer: &str, inner: &str| {
            inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        if let Some((table, flag)) = &self.stand_in
            && matches!(key.strip_prefix(table), Some("" | ".path"))
        {
            return ConfigError::new(flag, cause);
        }
        let (offset, is_written) = self.find(key);
        let by_flag =
            self.overridden.iter().rfind(|set| covers(set, key) || !is_written && covers(key, set));
        let place = match (by_flag, offset) {
            (Some(set), _) if set == key => {
                return ConfigError::new(format_args!("--set {key}"), cause);
            }
            (Some(set), _) => format!("--set {set}"),
            (None, Some(offset)) => self.position(offset),
            (None, None) => self.path.display().to_string(),
        };
        if key.is_empty() {
            ConfigError::new(place, cause)
        } else {
            ConfigError::new(format_args!("{place}: {key}"), cause)
        }
    }

    /// For an error whose key is relative to the table `table`.
    pub fn refuse_error(&self, table: &str, error: &Error) -> ConfigError {
        self.refuse(&Self::key_within(table, error.key.as_deref()), &error.message)
    }

    pub fn key_within(table: &str, key: Option<&str>) -> String {
        let key = key.unwrap_or_default().replace('[', ".").replace(']', "");
        format!("{table}.{key}").trim_matches('.').to_owned()
    }

    /// Where the file has the longest part of a dotted key, and whether that is all of it.
    fn find(&self, key: &str) -> (Option<usize>, bool) {
        let Ok(root) = DeTable::parse(&self.text) else { return (None, false) };
        let root = DeValue::Table(root.into_inner());
        let (mut value, mut offset) = (&root, None);
        for part in key.split('.') {
            let found = match value {
                DeValue::Table(table) => {
                    let entry = table.iter().find(|(name, _)| name.get_ref() == part);
                    entry.map(|(name, value)| (name.span(), value))
                }
                DeValue::Array(items) => part
                    .parse()
                    .ok()
                    .and_then(|nth| items.get::<usize>(nth))
                    .map(|item| (item.span(), item)),
                _ => None,
            };
            let Some((span, inner)) = found else { return (offset, false) };
            (value, offset) = (inner.get_ref(), Some(span.start));
        }
        (offset, true)
    }

    fn line_and_column(&self, offset: usize) -> (usize, usize) {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let column = before.chars().rev().take_while(|&character| character != '\n').count();
        (before.matches('\n').count() + 1, column + 1)
    }

    fn position(&self, offset: usize) -> String {
        let (line, column) = self.line_and_column(offset);
        format!("{}:{line}:{column}", self.path.display())
    }
}

/// For the tables whose `plugin` may be left out.
fn name_default_plugins(root: &mut Value) {
    let train =
        root.get("data").and_then(|it| it.get("train")?.clone().try_into::<PluginTable>().ok());
    let is_packed = |it: &PluginTable| it.options.get("pack") == Some(&true.into());
    let is_padded = train.as_ref().is_some_and(|it| it.is_tokenized() && !is_packed(it));
    for (table, plugin) in
        [("sampler", if is_padded { "bucket" } else { "shuffle" }), ("scheduler", "constant")]
    {
        if let Some(Value::Table(table)) = child(root, table) {
            table.entry("plugin").or_insert(plugin.into());
        }
    }
    let eval = root.get_mut("data").and_then(|it| it.get_mut("eval")?.as_table_mut());
    if let Some((train, eval)) = train.zip(eval.filter(|it| it.contains_key(HOLDOUT_KEY))) {
        eval.entry("plugin").or_insert(train.plugin.into());
    }
}

fn typed(root: Value) -> Result<Config, Error> {
    serde_path_to_error::deserialize(root.clone()).map_err(|error| {
        let mut key: Vec<_> = error.path().iter().filter_map(segment_name).collect();
        let mut message = with_suggestion(error.inner().message(), &[]);
        // A plugin's table takes any key, so a misspelt `plugin` shows only as a missing one.
        if message == "missing field `plugin`" {
            let mut root = root;
            let table = key.iter().try_fold(&mut root, |value, part| child(value, part));
            let keys = table.iter().filter_map(|table| table.as_table()).flat_map(Table::keys);
            if let Some(near) = nearest("plugin", keys.map(String::as_str)) {
                message = format!("unknown field `{near}`; did you mean `plugin`?");
                key.push(near.to_owned());
            }
        }
        Error::config(&key.join("."), message)
    })
}

/// An item of a list, or an entry of a table, which starts as an empty table.
fn child<'a>(value: &'a mut Value, part: &str) -> Option<&'a mut Value> {
    match value {
        Value::Table(table) => Some(table.entry(part).or_insert(Table::new().into())),
        Value::Array(items) => items.get_mut(part.parse::<usize>().ok()?),
        _ => None,
    }
}

/// Applies `KEY=VALUE`, and gives the key.
fn assign(root: &mut Value, assignment: &str) -> Result<String, String> {
    let (key, text) = assignment.split_once('=').ok_or("expected KEY=VALUE")?;
    let (key, text) = (Source::key_within("", Some(key.trim())), text.trim());
    let mut value = match text.parse::<Value>() {
        Ok(value) if !value.is_datetime() => value,
        Err(error) if text.starts_with(['[', '{', '"']) => {
            return Err(error.message().trim().into());
        }
        _ => text.into(),
    };
    // A path on the command line starts from the current folder, as any other there does.
    let (table, name) = key.rsplit_once('.').unwrap_or_default();
    let plugin = table.split('.').chain(["plugin"]).try_fold(&*root, |value, part| value.get(part));
    let may_be_on_hub = ["model.weights", "model.weights.path"].contains(&&*key)
        || plugin.and_then(Value::as_str).is_some_and(|it| file_keys(it).contains(&name));
    let is_path =
        if may_be_on_hub { !is_on_hub(&value) } else { name == "path" || key == "from.run" };
    if let (true, Value::String(path)) = (is_path, &mut value) {
        let absolute: io::Result<_> = path::absolute(from_home(path));
        *path = absolute.map_err(|error| error.to_string())?.to_string_lossy().into_owned();
    }
    if key.split('.').count() > 32 {
        return Err("the key has too many parts".into());
    }
    // `weights = "file"` is short for a table.
    if key.starts_with("model.weights.")
        && let Some(weights) = root.get_mut("model").and_then(|model| model.get_mut("weights"))
        && weights.is_str()
    {
        *weights = Table::from_iter([("path".to_owned(), weights.clone())]).into();
    }
    let place = key.split('.').try_fold(root, |value, part| {
        child(value, part).ok_or_else(|| format!("there is no `{part}` there to set"))
    })?;
    *place = value;
    Ok(key)
}
