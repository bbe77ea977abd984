//! The config in which a plugin is tried: its author's, or one on synthetic data.

use std::path;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use toml::{Table, Value};
use trainer_base::files::read_file;
use trainer_base::limits::CONFIG_BYTES;
use trainer_base::text::decode;
use trainer_base::{ConfigError, Limits};
use trainer_config::schema::{Keys, to_toml};
use trainer_config::{Config, DEFAULT_FILE, MODEL_KEYS, PluginTable, Source};
use trainer_packaging::PluginFile;
use trainer_sandbox::Kind;
use trainer_setup::Resolved;
use trainer_setup::catalog::Catalog;

use super::table::{Harness, TRAIN};
use crate::args::TrialArgs;

const SYNTHETIC: &str = r#"
    model = { plugin = "mlp", hidden = [8] }
    loss.plugin = "cross-entropy"
    optimizer = { kind = "sgd", lr = 0.1 }
    train = { epochs = 40, batch = 8 }
    [data.train]
    plugin = "synthetic"
    length = 67
    classes = 4
"#;

/// Each sort of synthetic data, and what makes it.
const SORTS: [(&str, &str); 5] = [
    ("images", "shape = [3, 16, 16]"),
    ("images of bytes", "shape = [3, 16, 16]\nbytes = true"),
    ("vectors", "shape = [16]"),
    ("regression data", "shape = [16]\nquantity = true"),
    ("tokens", "shape = [16]\ntokens = true"),
];

pub fn is_the_hosts(key: &str, kind: Kind) -> bool {
    PluginTable::HOST_KEYS.contains(&key)
        || key == "built_in"
        || kind == Kind::Model && MODEL_KEYS.contains(&key)
}

pub struct Harnesses<'a> {
    file: &'a PluginFile,
    args: &'a TrialArgs,
    /// The author's config.
    config: Option<PathBuf>,
}

impl<'a> Harnesses<'a> {
    pub fn find(file: &'a PluginFile, args: &'a TrialArgs) -> Result<Self, ConfigError> {
        let mut this = Self { file, args, config: args.config.clone() };
        match &this.config {
            Some(path) if !this.is_used_by(path)? => {
                let why = format_args!("no table in it has `plugin = {:?}`", file.name);
                return Err(ConfigError::new(path.display(), why));
            }
            Some(_) => {}
            None => this.config = this.nearby_config()?,
        }
        Ok(this)
    }

    /// In the current folder, or beside the file, or beside the folder that the file is in.
    fn nearby_config(&self) -> Result<Option<PathBuf>, ConfigError> {
        let above = self.file.path.iter().flat_map(|path| path.ancestors().skip(1).take(2));
        for path in [Path::new("")].into_iter().chain(above).map(|folder| folder.join(DEFAULT_FILE))
        {
            let text = read_file(&path, CONFIG_BYTES, Limits::default().io).unwrap_or_default();
            let names_it = |text: &str| text.contains(&self.file.name);
            let is_set = !text.is_empty() && self.args.set.iter().any(|it| names_it(it));
            if (is_set || decode(&text).is_ok_and(|it| names_it(&it))) && self.is_used_by(&path)? {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    fn is_used_by(&self, path: &Path) -> Result<bool, ConfigError> {
        let (_, mut config) = Source::load(path, &self.args.set)?;
        Ok(Kind::ALL.into_iter().any(|kind| !self.places_in(&mut config, kind).is_empty()))
    }

    /// The dotted keys of the tables that use the plugin as a `kind`.
    fn places_in(&self, config: &mut Config, kind: Kind) -> Vec<String> {
        let mut places = Vec::new();
        let Ok(()) = config.visit_plugins(|key, wanted, table| {
            places.extend((wanted == kind && table.plugin == self.file.name).then(|| key.into()));
            Ok::<_, std::convert::Infallible>(())
        });
        places
    }

    /// One for each table of the author's config that uses the plugin as a `kind`.
    pub fn of_config(&self, kind: Kind) -> Result<Vec<Harness>, ConfigError> {
        let Some(path) = &self.config else { return Ok(Vec::new()) };
        let (source, mut config) = Source::load(path, &self.args.set)?;
        let places = self.places_in(&mut config, kind);
        if places.is_empty() {
            return Ok(Vec::new());
        }
        let beside = self.file.path.as_deref().and_then(|file| path::absolute(file).ok());
        let beside = beside.as_deref().and_then(Path::parent).map(PathBuf::from);
        let folders =
            if self.args.plugins.is_empty() { beside.as_slice() } else { &self.args.plugins };
        let resolved = self.resolve(source, config, folders)?;

        // A config that came with the file, and that nobody has named, grants only its own folder.
        let home = resolved.source.base.canonicalize().unwrap_or_default();
        let is_unasked = self.args.config.is_none() && path != Path::new(DEFAULT_FILE);
        if let Some(input) =
            resolved.inputs().iter().find(|it| is_unasked && !it.starts_with(&home))
        {
            let why =
                format_args!("it grants {}; to allow that, pass it as --config", input.display());
            return Err(ConfigError::new(path.display(), why));
        }
        let at = |key: String| {
            let title = format!("at {key} of {}", path.display());
            Harness::new(resolved.clone(), key, title)
        };
        Ok(places.into_iter().map(at).collect())
    }

    /// For each sort of data, one for each table. The plugin's is the example that its schema gives,
    /// and `--set` may add more.
    pub fn synthetic(
        &self,
        kind: Kind,
        keys: &Keys,
    ) -> impl Iterator<Item = Result<Vec<Harness>, ConfigError>> {
        let sorts = if matches!(kind, Kind::Dataset | Kind::Scheduler) { 1 } else { SORTS.len() };
        SORTS.into_iter().take(sorts).map(move |(sort, data)| {
            let mut table = keys.example.clone();
            // The plugin wrote it, and must not grant itself a path.
            table.retain(|key, _| key != "path" && !is_the_hosts(key, kind));
            table.insert("plugin".into(), self.file.name.clone().into());
            let table = to_toml(&table.into()).expect("an object is a table");
            let text = inserted(&format!("{SYNTHETIC}{data}"), kind, table);
            let (name, here) = (Path::new("the example in its schema"), std::env::current_dir());
            let (source, mut config) =
                Source::of_text(name, text, here.unwrap_or_default(), &self.args.set)?;
            let places = self.places_in(&mut config, kind);
            if places.is_empty() {
                let why = format_args!("it leaves no table with {} as a {kind}", self.file.name);
                return Err(ConfigError::new("--set", why));
            }
            let resolved = self.resolve(source.without_lines(), config, &self.args.plugins)?;
            let data = match sorts > 1 && resolved.table(TRAIN).plugin == "synthetic" {
                true => format!("on synthetic {sort}"),
                false => "with no config".into(),
            };
            let at = |key: &String| {
                let title =
                    if places.len() > 1 { format!("at {key}, {data}") } else { data.clone() };
                Harness { is_synthetic: true, ..Harness::new(resolved.clone(), key.clone(), title) }
            };
            Ok(places.iter().map(at).collect())
        })
    }

    fn resolve(
        &self,
        source: Source,
        config: Config,
        folders: &[PathBuf],
    ) -> Result<Rc<Resolved>, ConfigError> {
        let mut catalog = Catalog::new(folders, config.limits.io)?;
        self.file.path.iter().for_each(|path| catalog.add(path));
        Resolved::with_catalog(source, config, &catalog, &Arc::default()).map(Rc::new)
    }
}

/// A config's text with `table` in the place of its kind.
fn inserted(config: &str, kind: Kind, table: Value) -> String {
    let mut root: Table = config.parse().expect("it is written above");
    let (key, value) = match kind {
        Kind::Dataset => (TRAIN, table),
        Kind::Transform => ("data.train.transforms.0", vec![table].into()),
        Kind::Metric => ("metrics.0", vec![table].into()),
        Kind::Sampler => ("sampler", table),
        Kind::Model => ("model", table),
        Kind::Loss => ("loss", table),
        Kind::Scheduler => ("scheduler", table),
    };
    let mut parts: Vec<_> = key.trim_end_matches(".0").split('.').collect();
    let last = parts.pop().unwrap_or_default();
    let parent = parts.iter().try_fold(&mut root, |table, part| table[*part].as_table_mut());
    parent.expect("it is written above").insert(last.into(), value);
    root.to_string()
}
