//! A run's stored config, turned to the data that `eval` or `predict` reads.

use std::path::Path;

use toml::{Table, Value};
use trainer_base::ConfigError;
use trainer_base::text::shell_word;
use trainer_checkpoint::{CONFIG, RunDescription, RunView};
use trainer_config::{Config, FILE_KEYS, PluginTable, Source, is_of_evaluation};
use trainer_core::{Mode, Role};
use trainer_executor::{DATA_KEYS, confusion};
use trainer_loader::Source as DataSource;
use trainer_setup::datasets::{self, OpenData, Sets};
use trainer_setup::identity::Identity;
use trainer_setup::{Resolved, TOKENIZED};

use crate::args::InferenceArgs;

const DATA: &str = "data.eval";

pub struct StoredRun<'a> {
    args: &'a InferenceArgs,
    folder: RunView,
    pub config: Config,
    pub described: RunDescription,
}

pub fn describe(folder: &RunView) -> Result<RunDescription, ConfigError> {
    let refuse =
        |why: String| ConfigError::new(folder.path().join("description.json").display(), why);
    let bytes = folder.description().map_err(|it| refuse(it.to_string()))?;
    RunDescription::decode(&bytes.ok_or_else(|| refuse("it is missing".into()))?).map_err(refuse)
}

impl<'a> StoredRun<'a> {
    pub fn open(args: &'a InferenceArgs) -> Result<Self, ConfigError> {
        let limits = args.set.iter().filter(|set| set.trim_start().starts_with("limits"));
        let (_, config) =
            Source::load(&args.weights.run.join(CONFIG), &Vec::from_iter(limits.cloned()))?;
        let folder = RunView::new(&args.weights.run, &config.limits);
        Ok(Self { described: describe(&folder)?, args, folder, config })
    }

    /// Whether a `--set` is of that key, of one inside it, or of a table around it.
    fn sets(&self, key: &str) -> bool {
        let mut keys = self.args.set.iter().filter_map(|set| Some(set.split_once('=')?.0.trim()));
        keys.any(|set| set.split('.').zip(key.split('.')).all(|(one, other)| one == other))
    }

    fn has_new_data(&self) -> bool {
        self.args.input.is_some() || self.sets("data.eval.path")
    }

    /// Only then is the training set opened.
    fn reads_holdout(&self) -> bool {
        self.config.data.holdout().is_some() && !self.has_new_data()
    }

    /// Whether `classification` is tried unasked, on a model that may not score classes.
    pub fn guesses_metric(&self, mode: Mode) -> bool {
        mode == Mode::Predict
            && self.config.metrics.is_empty()
            && !self.sets("metrics")
            && !self.predicts_tokens()
    }

    fn predicts_tokens(&self) -> bool {
        let target = self.described.transformed.field("target");
        self.config.data.train.is_tokenized() && target.is_ok_and(|it| it.shape == [None])
    }

    /// The run's own copy of a standard plugin's file.
    fn kept(&self, plugin: &str, name: &str) -> Option<Value> {
        let path = self.folder.kept_by(plugin).join(name).canonicalize().ok()?;
        Some(path.to_str()?.into())
    }

    fn kept_model_config(&self) -> Option<Value> {
        let model = Some(&self.config.model)
            .filter(|it| it.built_in && it.file_keys().contains(&"config"))?;
        self.kept(&model.plugin, "config.json")
    }

    /// How the run would read an evaluation file.
    fn data_table(&self) -> PluginTable {
        let (data, taken) = (&self.config.data, &self.described.preparation.holdout_transforms);
        let transforms = match &data.eval {
            Some(eval) if data.holdout().is_none() => return eval.clone(),
            Some(eval) if eval.transforms.is_empty() => {
                taken.iter().filter_map(|&nth| data.train.transforms.get(nth).cloned()).collect()
            }
            Some(eval) => eval.transforms.clone(),
            None => data.train.transforms.clone(),
        };
        PluginTable { transforms, rescan: false, ..data.train.clone() }
    }

    fn data_table_for(&self, input: &Path, mode: Mode) -> Result<PluginTable, ConfigError> {
        let mut data = self.data_table();
        let input =
            std::path::absolute(input).map_err(|error| ConfigError::new("--input", error))?;
        data.options.insert("path".into(), input.to_string_lossy().as_ref().into());
        // It chose among the samples of another file.
        data.options.remove("part");
        data.if_missing = None;
        data.read.retain(|path| Path::new(path).exists());
        if mode == Mode::Evaluate && !data.read.is_empty() && !self.sets(DATA) {
            tracing::warn!("--input replaces only `path`, so {:?} is still read", data.read);
        }
        if let Some(tokenizer) =
            self.kept(TOKENIZED, "tokenizer.json").filter(|_| data.is_tokenized())
        {
            data.options.retain(|key, _| !FILE_KEYS.contains(&key));
            data.options.insert("tokenizer".into(), tokenizer);
        }
        Ok(data)
    }

    /// The stored config, less what only training needs, with the data to be read as its
    /// `data.eval`.
    pub fn resolve(&self, mode: Mode) -> Result<Resolved, ConfigError> {
        let Self { args, described, .. } = self;
        let (mut config, path) = (self.config.clone(), args.weights.run.join(CONFIG));
        if let Some(input) = &args.input {
            config.data.eval = Some(self.data_table_for(input, mode)?);
        } else if config.data.eval.is_none() && !self.has_new_data() {
            return Err(ConfigError::new(
                args.weights.run.display(),
                "it has no [data.eval], so give --input",
            ));
        } else if !self.reads_holdout() {
            config.data.eval = Some(self.data_table());
        }
        config.model.options.extend(self.kept_model_config().map(|it| ("config".into(), it)));

        let mut table =
            Table::try_from(config).map_err(|error| ConfigError::new(path.display(), error))?;
        table.retain(|key, _| !matches!(key, "sampler" | "scheduler" | "from"));
        if mode == Mode::Predict
            && (confusion::classes(&described.transformed).is_some() || self.predicts_tokens())
        {
            let metric = Table::from_iter([("plugin".to_owned(), "classification".into())]);
            table.entry("metrics").or_insert(Value::Array(vec![metric.into()]));
        }
        let base = described.origin.base.clone();
        let (source, mut config) = Source::of_text(&path, table.to_string(), base, &args.set)?;
        let source = args.input.iter().fold(source.without_lines(), |source, input| {
            source.blaming(DATA, format!("--input {}", input.display()))
        });
        if !self.reads_holdout() {
            // The training set's files may be gone.
            let PluginTable { options, read, transforms, rescan, .. } = &mut config.data.train;
            (*options, *read, *transforms, *rescan) = Default::default();
        }

        let (found, gone): (Vec<_>, Vec<_>) =
            described.origin.plugins.iter().cloned().partition(|it| it.exists());
        let plugins = if args.plugins.is_empty() { &found } else { &args.plugins };
        let mut resolved =
            Resolved::of_run(source, config, plugins, &self.folder).map_err(|error| {
                let gone = gone.iter().filter(|_| args.plugins.is_empty()).map(|it| it.display());
                error.with_lines(gone.map(|it| {
                    format!("The run had plugins in {it}, which is gone; see --plugins.")
                }))
            })?;
        resolved.keep_classes(&described.dataset);
        resolved.preparation = described.preparation.clone().into();
        self.check_files(&resolved).map(|()| resolved)
    }

    /// The tables that the command line leaves as they were must find the files that the run read.
    fn check_files(&self, resolved: &Resolved) -> Result<(), ConfigError> {
        let (run, data, mut places) =
            (self.folder.path().display(), &self.config.data, resolved.places());
        let has_training_transforms = data.eval.is_none();
        let has_taken_transforms =
            data.holdout().is_some() && data.eval.iter().all(|it| it.transforms.is_empty());
        let is_replaced = |table: &str| match table {
            DATA => self.has_new_data() || self.reads_holdout(),
            "model" => self.sets("model.plugin") || self.kept_model_config().is_some(),
            _ => self.sets(table) || has_taken_transforms && table.starts_with(DATA),
        };
        let is_used = |table: &str| {
            is_of_evaluation(table)
                || matches!(table, "model" | "loss")
                || self.reads_holdout() && table.starts_with("data.")
        };
        places.0.retain(|table, _| is_used(table) && !is_replaced(table));
        if has_training_transforms {
            let own = |table: String| table.replacen(DATA, "data.train", 1);
            places.0 = places.0.into_iter().map(|(table, grants)| (own(table), grants)).collect();
        }
        let mut identity = Identity::read(&self.folder, u64::MAX)
            .map_err(|error| ConfigError::new(&run, error))?;
        let changes = identity.verify(&places, resolved.config.limits.io);
        if changes.is_empty() {
            return Ok(());
        }
        let is_of_data = changes
            .iter()
            .any(|line| line.contains("data.eval reads") || line.contains("data.train reads"));
        let advice = is_of_data
            .then(|| "To use the samples as they are now, name them with --input.".into());
        Err(ConfigError::new(run, "its files have changed since the run read them")
            .with_lines(changes.into_iter().chain(advice)))
    }

    pub fn open_data(&self, resolved: &Resolved, mode: Mode) -> Result<OpenData, ConfigError> {
        let (described, identity) = (&self.described, &mut Identity::default());
        if self.reads_holdout() {
            if resolved.config.data.holdout() != self.config.data.holdout()
                || resolved.config.seed != self.config.seed
            {
                return Err(ConfigError::new(
                    "--set",
                    "it would move the holdout onto samples that were trained on",
                ));
            }
            let Sets { train, eval, .. } = datasets::open_sets(resolved, identity)?;
            let eval = eval.expect("it has a holdout");
            return self.check_split([&train, &eval]).map(|()| eval);
        }
        let role = Role { mode, ..resolved.role(DATA, Some(&described.dataset)) };
        let data = datasets::open_eval(resolved, role, &described.preparation, identity)?;
        if self.config.data.eval.is_none() && !self.sets("data.eval.transforms") {
            self.check_steady(&data.source)?;
        }
        Ok(data)
    }

    /// A file that has been added changes none that was read, and yet moves the holdout.
    fn check_split(&self, sides: [&OpenData; 2]) -> Result<(), ConfigError> {
        let run = self.folder.path().display();
        let reach = self
            .folder
            .checkpoints()
            .newest_reach()
            .map_err(|error| ConfigError::new(&run, error))?;
        let lengths = sides.map(|it| it.pipeline.description().length);
        let is_as_saved = |(key, length): (&str, u64)| {
            reach.iter().filter_map(|it| it.data.get(key)).all(|it| it.samples == length)
        };
        if lengths[0] == self.described.dataset.length
            && DATA_KEYS.into_iter().zip(lengths).all(is_as_saved)
        {
            return Ok(());
        }
        Err(ConfigError::new(
            run,
            "its training set has other samples now, so the holdout would move; give --input",
        ))
    }

    /// A run with no evaluation set has only its training transforms, which may augment.
    fn check_steady(&self, source: &DataSource) -> Result<(), ConfigError> {
        let is_random = |&nth: &usize| {
            DataSource { transforms: source.transforms[..=nth].into(), ..source.clone() }
                .ends_at_random()
        };
        let Some(nth) = (0..source.transforms.len()).find(is_random) else { return Ok(()) };
        let name = &self.config.data.train.transforms[nth].plugin;
        let example =
            shell_word(r#"data.eval.transforms=[{plugin="normalize", mean=0.5, std=0.5}]"#);
        let why = format!("the run has none, and its training transform {name:?} is random");
        Err(ConfigError::new(DATA, why)
            .with_lines([format!("Say which to apply, as in --set {example}")]))
    }
}
