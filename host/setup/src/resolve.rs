//! From the command line to a config whose every plugin is found, compiled and of the right kind.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;
use trainer_base::text::{sha256, with_suggestion};
use trainer_base::watch::blocking;
use trainer_base::{ConfigError, Fault, Limits};
use trainer_checkpoint::{Preparation, RunView};
use trainer_config::schema::defaults_with_weights;
use trainer_config::{
    Config, MODEL_KEYS, MOVING_AVERAGES_KEY, PluginTable, Source, WEIGHTS_KEY, anchored,
};
use trainer_control::Batching;
use trainer_core::attributes::FieldAttributes;
use trainer_core::{
    Description, Error, Key, Mode, Named, Objective, Role, TensorType, bail, ensure,
};
use trainer_executor::{Library, NetworkSpec};
use trainer_graph::{PlanOptions, StoredTypes};
use trainer_sandbox::{Binding, FieldsAttributes, Kind, PYTHON_PLUGIN, PluginSpec, Sandbox};
use trainer_weights::{HubFile, Pretrained, weights_in};

use crate::catalog::Catalog;
use crate::identity::Places;
use crate::kept::KeptFiles;
use crate::python;
use crate::standard::Completion;

pub struct Resolved {
    pub config: Config,
    pub source: Source,
    pub library: Library,
    /// The types that frozen tensors are held in. Unless a run folder has set them, they are those
    /// of the starting weights.
    pub stored_types: OnceLock<StoredTypes>,
    /// Unless a run folder has set it, it is worked out from the training set.
    pub preparation: OnceLock<Preparation>,
    /// The files of the user's own plugins, by name, until the run folder has taken them.
    pub own_plugins: HashMap<String, Vec<u8>>,
    /// By dotted key, in the order of [`Config::visit_plugins`].
    tables: Vec<(String, PluginTable, PluginSpec)>,
}

impl Resolved {
    pub fn new(
        source: Source,
        config: Config,
        plugins: &[PathBuf],
        kept: &Arc<KeptFiles>,
    ) -> Result<Self, ConfigError> {
        let catalog = Catalog::new(plugins, config.limits.io)?;
        Self::with_catalog(source, config, &catalog, kept)
    }

    /// For a run's stored config. A table that is tied to a hash takes the run's copy with that hash,
    /// and any other takes one only if `plugins` have no file of its name.
    pub fn of_run(
        source: Source,
        mut config: Config,
        plugins: &[PathBuf],
        folder: &RunView,
    ) -> Result<Self, ConfigError> {
        let mut catalog = Catalog::new(plugins, config.limits.io)?;
        let mut copies = HashMap::new();
        config.visit_plugins(|_, _, table| {
            let name = &table.plugin;
            let copy = copies.entry(name.clone()).or_insert_with(|| folder.plugin_copy(name));
            let copy = copy.as_ref().filter(|(_, hash)| match &table.sha256 {
                Some(pinned) => pinned.eq_ignore_ascii_case(hash),
                None => !table.built_in && catalog.path(name).is_none(),
            });
            if let Some((path, _)) = copy {
                catalog.add(path);
            }
            Ok::<_, ConfigError>(())
        })?;
        Self::with_catalog(source, config, &catalog, &Arc::default())
    }

    pub fn with_catalog(
        source: Source,
        mut config: Config,
        catalog: &Catalog,
        kept: &Arc<KeptFiles>,
    ) -> Result<Self, ConfigError> {
        let limits = config.limits;
        let mut library = Library::new(sandbox(limits, kept)?);

        let (mut tables, mut files) = (Vec::new(), HashMap::new());
        let completion = Completion::new(&config, catalog, &source.base);
        let ignored = config.ignore_index();
        let target =
            FieldAttributes { ignore_index: ignored.filter(|&it| it < 0), ..Default::default() };
        config.visit_plugins(|key, kind, table| {
            let refuse = |error: Error| source.refuse_error(key, &error);
            let mut own = table.clone();
            own.options.retain(|name, _| kind != Kind::Model || !MODEL_KEYS.contains(&name));
            completion.complete(key, &mut own).map_err(refuse)?;
            let mut spec = own.spec(&source.base, limits.io).map_err(refuse)?;
            spec.grants.table = key.to_owned();
            spec.fields.extend((kind == Kind::Dataset).then(|| ("target".into(), target.clone())));
            let name = &own.plugin;
            if !files.contains_key(name) {
                let wasm =
                    catalog.read(name).map_err(|why| refuse(Error::config("plugin", why)))?;
                files.insert(name.clone(), wasm);
            }
            let wasm = &files[name];
            admit(table, kind, (name, wasm), catalog, &mut library).map_err(refuse)?;
            if kind == Kind::Model {
                complete_model(table, &library, &mut spec).map_err(refuse)?;
            }
            if table.is_standard(PYTHON_PLUGIN) {
                spec.python = python::worker_command(table, &spec, limits.io).map_err(refuse)?;
            }
            tables.push((key.to_owned(), table.clone(), spec));
            Ok(())
        })?;
        let train =
            tables.iter().find(|(key, ..)| key == "data.train").map(|(.., spec)| spec.clone());
        if let Some((eval, spec)) =
            config.data.eval.clone().zip(train).filter(|_| config.data.holdout().is_some())
        {
            tables.push(("data.eval".into(), eval, spec));
        }
        let (stored_types, preparation) = Default::default();
        files.retain(|name, _| catalog.path(name).is_some());
        Ok(Self { config, source, library, stored_types, preparation, own_plugins: files, tables })
    }

    /// Takes what the folder's run has settled at its first start.
    pub fn go_on_in(&self, folder: &RunView) {
        _ = self.stored_types.set(folder.frozen_types());
        folder.described().into_iter().for_each(|it| _ = self.preparation.set(it.preparation));
    }

    /// The config as the run folder keeps it: every default, hash and path written out.
    pub fn stored_form(&self) -> Result<toml::Table, ConfigError> {
        let mut config = self.config.clone();
        config.train.micro_batch = Some(config.train.batching().micro_batch);
        if let Some(mut weights) = self.weights() {
            if let Some(path) = self.local_path(&weights) {
                weights.path = path.to_string_lossy().into_owned();
            }
            let table =
                toml::Value::try_from(weights).map_err(|error| self.source.refuse("", error))?;
            config.model.options.insert(WEIGHTS_KEY.into(), table);
        }
        blocking("resolving the config's paths", config.limits.io, || {
            config.from.iter_mut().for_each(|it| {
                it.run = anchored(&self.source.base, &it.run).to_string_lossy().into()
            });
            config.visit_plugins(|_, _, table| {
                table.anchor(&self.source.base);
                Ok(())
            })
        })?;
        toml::Table::try_from(config).map_err(|error| self.source.refuse("", error))
    }

    pub fn weights(&self) -> Option<Pretrained> {
        self.config.weights().ok()?
    }

    /// Where weights are, unless they are on the hub.
    pub fn local_path(&self, Pretrained { path, .. }: &Pretrained) -> Option<PathBuf> {
        let find = || anchored(&self.source.base, path);
        let is_local = !path.starts_with(HubFile::SCHEME);
        is_local.then(|| blocking(format!("looking for {path}"), self.config.limits.io, find))
    }

    /// Where weights are, once any from the hub are in its cache.
    pub fn fetch(&self, weights: &Pretrained) -> Result<PathBuf, ConfigError> {
        let local = self.local_path(weights).map(|path| weights_in(path, self.config.limits.io));
        local.map(Ok).unwrap_or_else(|| {
            let name = &weights.path[HubFile::SCHEME.len()..];
            let fetched = HubFile::parse(name).and_then(|file| file.fetch(&self.config.limits));
            fetched.map_err(|error| self.source.refuse("model.weights", error.at(&weights.path)))
        })
    }

    /// Every path that the run may read.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let granted = self.tables.iter().flat_map(|(.., spec)| spec.grants.all_roots().cloned());
        granted.chain(self.weights().and_then(|weights| self.local_path(&weights))).collect()
    }

    /// A label that was a class when the run began stays one, whatever the loss ignores.
    pub fn keep_classes(&mut self, begun: &Description) {
        let is_class = |label: &mut i64| {
            begun.field("target").is_ok_and(|it| it.classes.contains(&label.to_string()))
        };
        let targets = self.tables.iter_mut().filter_map(|(.., spec)| spec.fields.get_mut("target"));
        targets.for_each(|target| _ = target.ignore_index.take_if(is_class));
    }

    pub fn places(&self) -> Places {
        Places(self.tables.iter().map(|(key, _, it)| (key.clone(), it.grants.clone())).collect())
    }

    /// A hash of all that the scheduler is opened with.
    pub fn schedule_hash(&self) -> String {
        let (PluginSpec { name, config, .. }, (groups, _)) =
            (self.spec("scheduler"), self.config.optimizer.all_groups());
        let rates: Vec<_> = groups.iter().map(|group| (&group.name, group.rate)).collect();
        sha256(serde_json::json!([name, config, rates]).to_string().as_bytes())
    }

    /// What the dataset at `key` is opened for. `training` is the training set, if this is another.
    pub fn role(&self, key: &str, training: Option<&Description>) -> Role {
        let mode = if training.is_some() { Mode::Evaluate } else { Mode::Train };
        Role { mode, key: Key(self.config.seed).named(key), training: training.cloned() }
    }

    /// `data` describes the training samples as they leave the last transform.
    pub fn network(
        &self,
        (data, fields): (Description, FieldsAttributes),
        first_inputs: Named<TensorType>,
        is_on_gpu: bool,
    ) -> NetworkSpec {
        let (model, loss) =
            (PluginSpec { fields, ..self.spec("model").clone() }, self.spec("loss").clone());
        let layout = self.config.layout().expect("a config has been checked");
        let ignored_class = self.config.ignore_index();
        let (precision, disabled) =
            (self.config.train.precision, self.config.train.disable_fusions.clone());
        let options = PlanOptions {
            precision,
            disabled,
            channels_last_weights: is_on_gpu,
            ..PlanOptions::default()
        };
        NetworkSpec {
            transforms: Vec::new(),
            model,
            lora: self.config.lora().ok().flatten(),
            loss,
            data,
            first_inputs,
            layout,
            ignored_class,
            options,
        }
    }

    /// A fault of the model or the loss, whose tables are named after their kinds.
    pub fn refuse_network(&self, fault: &Fault) -> ConfigError {
        self.refuse(fault.plugin_kind.as_deref().unwrap_or("model"), fault)
    }

    pub fn table(&self, key: &str) -> &PluginTable {
        &self.entry(key).1
    }

    pub fn sha256(&self, key: &str) -> String {
        self.entry(key).1.sha256.clone().unwrap_or_default()
    }

    /// The plugin of the table at a dotted key, which must be one of the config's.
    pub fn spec(&self, key: &str) -> &PluginSpec {
        &self.entry(key).2
    }

    pub fn bind(&self, key: &str) -> Binding {
        self.library.bind(self.spec(key))
    }

    /// The sampler, which is told how a step is cut.
    pub fn sampler(&self, batching: Batching, objective: &Objective) -> Binding {
        Binding { micro_batches: batching.as_seen_by(objective).sizes(), ..self.bind("sampler") }
    }

    /// A fault of the plugin is bad input there.
    pub(crate) fn open<T>(
        &self,
        key: &str,
        open: impl FnOnce(&Binding) -> Result<T, Fault>,
    ) -> Result<T, ConfigError> {
        open(&self.bind(key)).map_err(|fault| self.refuse(key, &fault))
    }

    fn entry(&self, key: &str) -> &(String, PluginTable, PluginSpec) {
        self.tables.iter().find(|(other, ..)| other == key).expect("a key of the config")
    }

    /// A fault of the plugin at `key`, as bad input at that place in the config.
    pub fn refuse(&self, key: &str, fault: &Fault) -> ConfigError {
        let mut message = with_suggestion(&fault.message, &PluginTable::HOST_KEYS);
        if fault.missing_file {
            message = self.entry(key).1.advised(message);
        }
        let place = Source::key_within(key, fault.key.as_deref());
        self.source.refuse(&place, message).with_lines(fault.details())
    }
}

/// Compiles a table's plugin, checks it, and writes its hash into the table.
fn admit(
    table: &mut PluginTable,
    kind: Kind,
    (name, wasm): (&str, &[u8]),
    catalog: &Catalog,
    library: &mut Library,
) -> Result<(), Error> {
    let hash = sha256(wasm);
    let file =
        catalog.path(name).map_or_else(|| format!("`{name}`"), |path| path.display().to_string());
    let is_standard = catalog.path(name).is_none();
    let was_standard = std::mem::replace(&mut table.built_in, is_standard);
    let pinned = table.sha256.replace(hash.clone()).filter(|_| !(was_standard && is_standard));
    ensure!(
        pinned.is_none_or(|pinned| pinned.eq_ignore_ascii_case(&hash)),
        key = "sha256",
        "{file} has the hash {hash}"
    );
    let plugin =
        library.add(name, wasm).map_err(|why| Error::config("plugin", format!("{file}: {why}")))?;
    if !plugin.manifest.kinds.contains(&kind) {
        let kinds: Vec<_> = plugin.manifest.kinds.iter().map(ToString::to_string).collect();
        bail!(
            key = "plugin",
            "{file} is a {} plugin, and a {kind} is needed here",
            kinds.join(" and ")
        );
    }
    Ok(())
}

/// Gives a model what its schema asks for: other defaults for a run that starts from weights, and the
/// host's `moving_averages`, so that it can refuse a copy which they leave out.
fn complete_model(
    table: &PluginTable,
    library: &Library,
    spec: &mut PluginSpec,
) -> Result<(), Error> {
    let is_pretrained = table.built_in && table.options.contains_key(WEIGHTS_KEY);
    let averages = table.options.get(MOVING_AVERAGES_KEY);
    if !is_pretrained && averages.is_none() {
        return Ok(());
    }
    let schema = library.bind(spec).plugin.schema(Kind::Model);
    let schema = schema.map_err(|fault| Error::config("plugin", fault.message.clone()))?;
    let schema: Json = serde_json::from_str(&schema).unwrap_or_default();
    let mut keys: serde_json::Map<String, Json> = serde_json::from_str(&spec.config)?;
    for (key, value) in defaults_with_weights(&schema).filter(|_| is_pretrained) {
        keys.entry(key).or_insert_with(|| value.clone());
    }
    if let Some(averages) = averages.filter(|_| schema["reads_moving_averages"] == true) {
        keys.insert(MOVING_AVERAGES_KEY.into(), serde_json::to_value(averages)?);
    }
    spec.config = Json::Object(keys).to_string();
    Ok(())
}

pub fn sandbox(limits: Limits, kept: &Arc<KeptFiles>) -> Result<Sandbox, ConfigError> {
    let sandbox = Sandbox::new(limits, kept.keeper(limits.kept_files));
    sandbox.map_err(|why| ConfigError::new("cannot start the sandbox", why))
}
