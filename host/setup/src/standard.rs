//! What the host tells standard plugins beyond their own tables: what follows from the rest of the
//! config, and where the files are that a key names.

use std::path::{Path, PathBuf};

use toml::Value;
use trainer_base::Limits;
use trainer_base::watch::blocking;
use trainer_config::{Config, PluginTable, spelt_from};
use trainer_core::{Error, Result, bail, ensure};
use trainer_weights::HubFile;

use crate::catalog::Catalog;

/// The plugin that stands in for a table with a `tokenizer`.
pub const TOKENIZED: &str = "tokenized";

/// With these losses, these datasets read integer labels as regression targets.
const REGRESSION_LOSSES: [&str; 3] = ["mse", "l1", "huber"];
const DATASETS_WITH_TASK: [&str; 7] =
    ["csv", "jsonl", "parquet", "npy", "image-list", "webdataset", TOKENIZED];

pub(crate) struct Completion<'a> {
    catalog: &'a Catalog,
    base: &'a Path,
    limits: Limits,
    /// The loss, if it is a standard one.
    loss: Option<String>,
    /// The path of `model.weights`.
    weights: Option<String>,
}

impl<'a> Completion<'a> {
    pub fn new(config: &Config, catalog: &'a Catalog, base: &'a Path) -> Self {
        let loss = Some(config.loss.plugin.clone()).filter(|it| catalog.path(it).is_none());
        let weights = config.weights().ok().flatten().map(|it| it.path);
        Self { catalog, base, limits: config.limits, loss, weights }
    }

    fn is_standard(&self, table: &PluginTable) -> bool {
        self.catalog.path(&table.plugin).is_none()
    }

    fn has_loss(&self, names: &[&str]) -> bool {
        self.loss.as_deref().is_some_and(|it| names.contains(&it))
    }

    /// An error's key is relative to the table, whose own is `key`.
    pub fn complete(&self, key: &str, table: &mut PluginTable) -> Result<()> {
        if !self.is_standard(table) {
            return Ok(());
        }
        if key == "data.train"
            && DATASETS_WITH_TASK.contains(&&*table.plugin)
            && self.has_loss(&REGRESSION_LOSSES)
        {
            let task = table.options.entry("task").or_insert("auto".into());
            if task.as_str() == Some("auto") {
                *task = "regression".into();
            }
        }
        if table.is_tokenized() {
            self.find_tokenizer(table)?;
        } else if table.is_table() {
            let text =
                ["text", "messages"].into_iter().find(|&key| table.options.contains_key(key));
            text.map_or(Ok(()), |key| {
                bail!(key = key, "it needs a `tokenizer`: a tokenizer.json, or hf:OWNER/NAME")
            })?;
            self.guard_label(table)?;
        } else if table.file_keys().contains(&"config") {
            self.find_config(table)?;
        }
        Ok(())
    }

    /// A label is scaled unasked only where nothing else has been set for its own units.
    fn guard_label(&self, table: &mut PluginTable) -> Result<()> {
        let names_target = |it: &PluginTable| it.options.to_string().contains("target");
        let is_transformed =
            table.transforms.iter().any(|it| self.is_standard(it) && names_target(it));
        let is_asked = table.options.get("scale_label") == Some(&true.into());
        ensure!(
            !(is_asked && is_transformed),
            key = "scale_label",
            "a transform changes `target` too, so its units would be lost"
        );
        let is_free = self.has_loss(&["mse", "l1"])
            && self.weights.is_none()
            && table.transforms.iter().all(|it| self.is_standard(it));
        if is_transformed || !is_free {
            table.options.entry("scale_label").or_insert(false.into());
        }
        Ok(())
    }

    fn find_tokenizer(&self, table: &mut PluginTable) -> Result<()> {
        let format = std::mem::replace(&mut table.plugin, TOKENIZED.into());
        if format != TOKENIZED {
            table.options.insert("format".into(), format.into());
        }
        let tokenizer = self.find(table, "tokenizer", "tokenizer.json")?;
        for (key, name) in [
            ("tokenizer_config", "tokenizer_config.json"),
            ("chat_template", "chat_template.jinja"),
        ] {
            let is_needed = key != "chat_template" || table.options.contains_key("messages");
            if let (None, Some(tokenizer), true) =
                (self.find(table, key, name)?, &tokenizer, is_needed)
            {
                self.find_beside(tokenizer, name)
                    .map_err(in_key("tokenizer"))?
                    .inspect(|path| grant(table, key, path));
            }
        }
        Ok(())
    }

    fn find_config(&self, table: &mut PluginTable) -> Result<()> {
        const NAME: &str = "config.json";
        if let (None, Some(weights)) = (self.find(table, "config", NAME)?, &self.weights) {
            let found =
                self.place(weights, "model.safetensors").and_then(|it| self.find_beside(&it, NAME));
            found.map_err(in_key("weights"))?.inspect(|path| grant(table, "config", path));
        }
        Ok(())
    }

    /// Fetches and grants the file that a key names, if the table has the key.
    fn find(
        &self,
        table: &mut PluginTable,
        key: &'static str,
        usual: &str,
    ) -> Result<Option<Place>> {
        let Some(given) = table.options.get(key) else { return Ok(None) };
        let Value::String(given) = given else {
            bail!(key = key, "expected a path in quotes, found {given}")
        };
        let place = self.place(given, usual).map_err(in_key(key))?;
        let path = match &place {
            Place::Hub(file) => file.fetch(&self.limits).map_err(|it| in_key(key)(it.at(given)))?,
            Place::Disk(path) if self.is_file(path) => path.clone(),
            Place::Disk(path) => bail!(
                key = key,
                "{}",
                table.advised(format!(
                    "{}: no such file; a model on the hub is hf:OWNER/NAME",
                    path.display()
                ))
            ),
        };
        grant(table, key, &path);
        Ok(Some(place))
    }

    /// `usual` is the file that a folder or a model on the hub stands for.
    fn place(&self, given: &str, usual: &str) -> Result<Place> {
        if let Some(name) = given.strip_prefix(HubFile::SCHEME) {
            return HubFile::parse_or(name, usual).map(Place::Hub);
        }
        let path = spelt_from(self.base, given);
        let is_folder = blocking(format!("looking for {given}"), self.limits.io, || path.is_dir());
        Ok(Place::Disk(if is_folder { path.join(usual) } else { path }))
    }

    fn find_beside(&self, place: &Place, name: &str) -> Result<Option<PathBuf>> {
        match place {
            Place::Hub(file) => file.fetch_sibling(name, &self.limits),
            Place::Disk(path) => Ok(Some(path.with_file_name(name)).filter(|it| self.is_file(it))),
        }
    }

    fn is_file(&self, path: &Path) -> bool {
        blocking(format!("looking for {}", path.display()), self.limits.io, || path.is_file())
    }
}

enum Place {
    Hub(HubFile),
    Disk(PathBuf),
}

fn grant(table: &mut PluginTable, key: &str, path: &Path) {
    let path = path.to_string_lossy().into_owned();
    table.options.insert(key.into(), path.clone().into());
    table.read.push(path);
}

fn in_key(key: &'static str) -> impl Fn(Error) -> Error {
    move |error| Error::config(key, error.message)
}
