//! The config in which a plugin is checked: its author's, or one on synthetic data.

use std::path;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use toml::{Table, Value};
use trainer_base::files::read_file;
use trainer_base::limits::CONFIG_BYTES;
use trainer_base::text::decode;
use trainer_base::{ConfigError, Fault, Limits};
use trainer_config::schema::{Keys, to_toml};
use trainer_config::{Config, DEFAULT_FILE, Source};
use trainer_core::{Batch, Description, Key, Role};
use trainer_loader::{Load, Pipeline, Source as DataSource};
use trainer_sandbox::{Binding, Dataset, Kind};
use trainer_setup::Resolved;
use trainer_setup::catalog::Catalog;

use super::table::is_the_hosts;
use crate::args::CheckArgs;
use crate::plugin_file::PluginFile;

pub const TRAIN: &str = "data.train";

const SYNTHETIC: &str = r#"
    model = { plugin = "mlp", hidden = [8] }
    loss.plugin = "cross-entropy"
    optimizer = { kind = "sgd", lr = 0.1 }
    train = { epochs = 10, batch = 8 }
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

pub struct Harnesses<'a> {
    file: &'a PluginFile,
    args: &'a CheckArgs,
    /// The author's config.
    config: Option<PathBuf>,
}

impl<'a> Harnesses<'a> {
    pub fn find(file: &'a PluginFile, args: &'a CheckArgs) -> Result<Self, ConfigError> {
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
            if decode(&text).is_ok_and(|it| it.contains(&self.file.name))
                && self.is_used_by(&path)?
            {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    fn is_used_by(&self, path: &Path) -> Result<bool, ConfigError> {
        let (_, mut config) = Source::load(path, &self.args.set)?;
        Ok(Kind::ALL.into_iter().any(|kind| self.place_in(&mut config, kind).is_some()))
    }

    /// The dotted key of the first table that uses the plugin as a `kind`.
    fn place_in(&self, config: &mut Config, kind: Kind) -> Option<String> {
        let found = config.visit_plugins(|key, wanted, table| {
            if wanted == kind && table.plugin == self.file.name { Err(key.into()) } else { Ok(()) }
        });
        found.err()
    }

    pub fn of_config(&self, kind: Kind) -> Result<Option<Harness>, ConfigError> {
        let Some(path) = &self.config else { return Ok(None) };
        let (source, mut config) = Source::load(path, &self.args.set)?;
        let Some(key) = self.place_in(&mut config, kind) else { return Ok(None) };
        let beside = self.file.path.as_deref().and_then(|file| path::absolute(file).ok());
        let beside = beside.as_deref().and_then(Path::parent).map(PathBuf::from);
        let folders =
            if self.args.plugins.is_empty() { beside.as_slice() } else { &self.args.plugins };
        let title = format!("at {key} of {}", path.display());
        let harness = self.harness(source, config, folders, key, title)?;

        // A config that came with the file, and that nobody has named, grants only its own folder.
        let home = harness.resolved.source.base.canonicalize().unwrap_or_default();
        let is_unasked = self.args.config.is_none() && path != Path::new(DEFAULT_FILE);
        match harness.resolved.inputs().iter().find(|input| is_unasked && !input.starts_with(&home))
        {
            Some(input) => {
                let why = format_args!(
                    "it grants {}; to allow that, pass it as --config",
                    input.display()
                );
                Err(ConfigError::new(path.display(), why))
            }
            None => Ok(Some(harness)),
        }
    }

    /// The plugin's table there is the example that its schema gives.
    pub fn synthetic(
        &self,
        kind: Kind,
        keys: &Keys,
    ) -> impl Iterator<Item = Result<Harness, ConfigError>> {
        let sorts = if matches!(kind, Kind::Dataset | Kind::Scheduler) { 1 } else { SORTS.len() };
        SORTS.into_iter().take(sorts).map(move |(sort, data)| {
            let mut table = keys.example.clone();
            // The plugin wrote it, and must not grant itself a path.
            table.retain(|key, _| key != "path" && !is_the_hosts(key, kind));
            table.insert("plugin".into(), self.file.name.clone().into());
            let table = to_toml(&table.into()).expect("an object is a table");
            let (key, text) = inserted(&format!("{SYNTHETIC}{data}"), kind, table);
            let (name, here) = (Path::new("the example in its schema"), std::env::current_dir());
            let (source, config) =
                Source::of_text(name, text, here.unwrap_or_default(), &self.args.set)?;
            let title = match sorts {
                1 => "with no config".into(),
                _ => format!("on synthetic {sort}"),
            };
            self.harness(source.without_lines(), config, &self.args.plugins, key.into(), title)
        })
    }

    fn harness(
        &self,
        source: Source,
        config: Config,
        folders: &[PathBuf],
        key: String,
        title: String,
    ) -> Result<Harness, ConfigError> {
        let catalog = Catalog::new(folders, config.limits.io)?;
        let catalog = self.file.path.iter().fold(catalog, |it, path| it.with_file(path));
        let resolved = Resolved::with_catalog(source, config, &catalog, &Arc::default())?;
        Ok(Harness { subject: resolved.bind(&key), resolved, key, title })
    }
}

/// A config's text with `table` in the place of its kind, and the dotted key of that place.
fn inserted(config: &str, kind: Kind, table: Value) -> (&'static str, String) {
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
    (key, root.to_string())
}

pub struct Harness {
    pub resolved: Resolved,
    /// The plugin under test, with its table.
    pub subject: Binding,
    /// The dotted key of that table.
    pub key: String,
    pub title: String,
}

impl Harness {
    pub fn limits(&self) -> Limits {
        self.resolved.config.limits
    }

    pub fn seed(&self) -> Key {
        Key(self.resolved.config.seed)
    }

    pub fn role(&self, set: &str) -> Result<Role, Fault> {
        let training = (set != TRAIN).then(|| self.pipeline(TRAIN, 0)).transpose()?;
        Ok(self.resolved.role(set, training.as_ref().map(Pipeline::raw_description)))
    }

    /// A dataset with the first so many of its transforms.
    pub fn source(&self, set: &str, transforms: usize) -> Result<DataSource, Fault> {
        let (dataset, role) = (self.resolved.bind(set), self.role(set)?);
        let index = Dataset::build_index(&dataset, &role, None)?;
        let bind = |nth| self.resolved.bind(&format!("{set}.transforms.{nth}"));
        let transforms = (0..transforms).map(bind).collect();
        Ok(DataSource { dataset, role, index, subset: None, transforms, limits: self.limits() })
    }

    pub fn pipeline(&self, set: &str, transforms: usize) -> Result<Pipeline, Fault> {
        Pipeline::open(&self.source(set, transforms)?)
    }

    /// The training set as the model gets it.
    pub fn training(&self) -> Result<Pipeline, Fault> {
        self.pipeline(TRAIN, self.resolved.config.data.train.transforms.len())
    }

    pub fn load(&self, indices: &[u64]) -> Load {
        let places = indices.iter().copied().map(Some).collect();
        Load { places, epoch_key: self.seed(), position: indices[0] >> 1, ..Load::default() }
    }

    /// Micro-batches of these sizes, from all over the training set, and its description.
    pub fn batches(&self, sizes: &[usize]) -> Result<(Description, Vec<Batch>), Fault> {
        let mut pipeline = self.training()?;
        let groups = spread(pipeline.description().length, sizes);
        let batches = groups.iter().map(|indices| pipeline.load(&self.load(indices)));
        let batches = batches.collect::<Result<_, _>>()?;
        Ok((pipeline.description().clone(), batches))
    }

    pub fn refuse(&self, fault: &Fault) -> ConfigError {
        let cause = format_args!("the rest of the config fails: {}", fault.message);
        ConfigError::new(&self.title, cause).with_lines(fault.details())
    }
}

/// Groups of indices of these sizes, evenly spaced from a set's first sample to its last.
pub fn spread(length: u64, sizes: &[usize]) -> Vec<Vec<u64>> {
    let gaps = (sizes.iter().sum::<usize>() as u128 - 1).max(1);
    let mut indices = (0..).map(|nth| (nth * u128::from(length - 1) / gaps) as u64);
    sizes.iter().map(|&size| indices.by_ref().take(size).collect()).collect()
}
