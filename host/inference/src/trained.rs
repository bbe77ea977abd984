//! A run's model, with its weights, opened for some data. The training data is not needed.

use std::sync::{Arc, Mutex};

use toml::{Table, Value};
use trainer_base::ConfigError;
use trainer_base::text::shell_word;
use trainer_checkpoint::{CONFIG, RunDescription, RunView};
use trainer_config::{Config, PluginTable, Source, is_of_evaluation};
use trainer_control::{EVALUATION_SET, LossFormula};
use trainer_core::{Key, Mode, Named, Role, TensorType};
use trainer_executor::state::HostState;
use trainer_executor::{ConvMethods, RunSpec, confusion};
use trainer_graph::{OptimizerSpec, StateLayout};
use trainer_loader::{Load, Pipeline, Source as DataSource};
use trainer_setup::identity::Identity;
use trainer_setup::{Resolved, datasets, empty_state, hardware, open_plans, trials};

use crate::args::InferenceArgs;
use crate::weights;

const DATA: &str = "data.eval";

pub struct Trained {
    pub resolved: Resolved,
    pub run_spec: RunSpec,
    pub source: DataSource,
    pub length: u64,
    pub state: HostState,
    pub step: u64,
    pub loss_formula: LossFormula,
    /// The model's, and the lengths of padded fields, which tell how much of those is real.
    pub outputs: Named<TensorType>,
    pub conv_methods: Mutex<ConvMethods>,
}

impl Trained {
    pub fn open(args: &InferenceArgs, mode: Mode) -> Result<Self, ConfigError> {
        let limits = args.set.iter().filter(|set| set.trim_start().starts_with("limits"));
        let (_, stored) =
            Source::load(&args.weights.run.join(CONFIG), &Vec::from_iter(limits.cloned()))?;
        let chosen = weights::choose(&args.weights, &stored)?;
        let described = describe(args, &stored)?;
        let mut resolved = resolve(args, mode, &stored, &described)?;
        resolved.keep_classes(&described.dataset);
        let config = &resolved.config;
        check_files(args, &stored, &resolved)?;

        let role = Role { mode, ..resolved.role(DATA, Some(&described.dataset)) };
        let data = datasets::open_data(&resolved, EVALUATION_SET, role, &mut Identity::default())?;
        let length = data.pipeline.description().length;
        if stored.data.eval.is_none() && !sets(args, "data.eval.transforms") {
            check_steady(&stored, &data.source, length)?;
        }

        let hardware = hardware::choose(&args.compute, config, true)?;
        let limits = hardware.limits(config.limits);
        let mut network = resolved.network(
            described.transformed,
            described.first_inputs,
            hardware.gpus().is_some(),
        );
        // No step is taken, so no moment is kept.
        network.layout.groups.iter_mut().for_each(|group| group.method = None);
        _ = resolved.stored_types.set(RunView::new(&args.weights.run, &limits).frozen_types());
        let mut plans = open_plans(&resolved, &mut network, limits)?;
        let fit = trials::check_fit(&resolved, &mut plans, mode, &data);
        let lacks_labels =
            mode == Mode::Evaluate && data.pipeline.description().field("target").is_err();
        let advice =
            lacks_labels.then(|| "They have no labels; `trainer predict` needs none.".into());
        let mut outputs = fit.map_err(|error| error.with_lines(advice))?;
        outputs
            .extend(data.batch.types().into_iter().filter(|(name, _)| name.ends_with(".lengths")));
        let (layout, optimizer) = (plans.layout().clone(), OptimizerSpec::PLAIN);
        let state_layout = StateLayout::new(&layout, &optimizer.method);
        let state = empty_state(&state_layout, &limits)?;
        chosen
            .files
            .load(&state_layout.variables, &|buffer, bytes| state.write(buffer, bytes))
            .map_err(|why| ConfigError::new("the weights do not fit the model", why))?;

        let is_guessed =
            mode == Mode::Predict && stored.metrics.is_empty() && !sets(args, "metrics");
        let classes = confusion::classes(&network.data).map(<[_]>::len);
        let scores_classes = |(name, output): &(String, TensorType)| {
            name == confusion::OUTPUT && output.shape.get(1..) == Some(classes.as_slice())
        };
        let metrics = match is_guessed && !outputs.iter().any(scores_classes) {
            true => Vec::new(),
            false => {
                trials::check_metrics(&resolved, &mut plans, &network.data, Some((mode, &data)))?
            }
        };
        let run_spec = RunSpec {
            key: Key(config.seed),
            limits,
            code: Vec::new(),
            data: Vec::new(),
            network,
            metrics,
            optimizer,
            leaves: 1,
            loader_threads: config
                .loader
                .threads
                .unwrap_or(args.compute.default_loader_threads(&hardware)),
            hardware,
        };
        let (objective, names) = (layout.objective().clone(), layout.total_names().to_vec());
        let (loss_formula, step) = (LossFormula { objective, names }, chosen.step);
        let (source, conv_methods) = (data.source, Mutex::default());
        Ok(Self {
            resolved,
            run_spec,
            source,
            length,
            state,
            step,
            loss_formula,
            outputs,
            conv_methods,
        })
    }
}

/// The tables that the command line leaves as they were must find the files that the run read.
fn check_files(
    args: &InferenceArgs,
    stored: &Config,
    resolved: &Resolved,
) -> Result<(), ConfigError> {
    let (run, mut places) = (&args.weights.run, resolved.places());
    let is_replaced = |table: &str| match table {
        DATA => args.input.is_some() || sets(args, "data.eval.path") || stored.data.eval.is_none(),
        "model" => sets(args, "model.plugin"),
        _ => sets(args, table),
    };
    let is_used = |table: &str| is_of_evaluation(table) || matches!(table, "model" | "loss");
    places.0.retain(|table, _| is_used(table) && !is_replaced(table));
    if stored.data.eval.is_none() {
        let own = |table: String| table.replacen(DATA, "data.train", 1);
        places.0 = places.0.into_iter().map(|(table, grants)| (own(table), grants)).collect();
    }
    let identity = Identity::read(&RunView::new(run, &stored.limits), u64::MAX);
    let mut identity = identity.map_err(|error| ConfigError::new(run.display(), error))?;
    let changes = identity.verify(&places, resolved.config.limits.io);
    let is_of_data = changes.iter().any(|line| line.contains("data.eval reads"));
    let advice =
        is_of_data.then(|| "To use the samples as they are now, name them with --input.".into());
    match changes.is_empty() {
        true => Ok(()),
        false => {
            Err(ConfigError::new(run.display(), "its files have changed since the run read them")
                .with_lines(changes.into_iter().chain(advice)))
        }
    }
}

/// Whether a `--set` is of that key, of one inside it, or of a table around it.
fn sets(args: &InferenceArgs, key: &str) -> bool {
    let mut keys = args.set.iter().filter_map(|set| Some(set.split_once('=')?.0.trim()));
    keys.any(|set| set.split('.').zip(key.split('.')).all(|(one, other)| one == other))
}

fn describe(args: &InferenceArgs, stored: &Config) -> Result<RunDescription, ConfigError> {
    let run = &args.weights.run;
    let refuse = |why: String| ConfigError::new(run.join("description.json").display(), why);
    let bytes =
        RunView::new(run, &stored.limits).description().map_err(|it| refuse(it.to_string()))?;
    RunDescription::decode(&bytes.ok_or_else(|| refuse("it is missing".into()))?).map_err(refuse)
}

/// The stored config, less what only training needs, with the data to be read as its `data.eval`.
fn resolve(
    args: &InferenceArgs,
    mode: Mode,
    stored: &Config,
    described: &RunDescription,
) -> Result<Resolved, ConfigError> {
    let (mut config, path) = (stored.clone(), args.weights.run.join(CONFIG));
    let mut data = config.data.eval.clone().unwrap_or_else(|| config.data.train.clone());
    data.rescan = false;
    if let Some(input) = &args.input {
        let input =
            std::path::absolute(input).map_err(|error| ConfigError::new("--input", error))?;
        data.options.insert("path".into(), input.to_string_lossy().as_ref().into());
        // It chose among the samples of another file.
        data.options.remove("part");
        data.if_missing = None;
        data.read.retain(|path| std::path::Path::new(path).exists());
        if mode == Mode::Evaluate && !data.read.is_empty() && !sets(args, DATA) {
            tracing::warn!("--input replaces only `path`, so {:?} is still read", data.read);
        }
    } else if config.data.eval.is_none() && !sets(args, "data.eval.path") {
        return Err(ConfigError::new(
            args.weights.run.display(),
            "it has no [data.eval], so give --input",
        ));
    }
    config.data.eval = Some(data);

    let mut table =
        Table::try_from(config).map_err(|error| ConfigError::new(path.display(), error))?;
    table.retain(|key, _| !matches!(key, "sampler" | "scheduler"));
    if mode == Mode::Predict && confusion::classes(&described.transformed).is_some() {
        let metric = Table::from_iter([("plugin".to_owned(), "classification".into())]);
        table.entry("metrics").or_insert(Value::Array(vec![metric.into()]));
    }
    let base = described.origin.base.clone();
    let (source, mut config) = Source::of_text(&path, table.to_string(), base, &args.set)?;
    let source = args.input.iter().fold(source.without_lines(), |source, input| {
        source.blaming(DATA, format!("--input {}", input.display()))
    });
    // The training set is never opened, and its files may be gone.
    let PluginTable { options, read, transforms, rescan, .. } = &mut config.data.train;
    (*options, *read, *transforms, *rescan) = Default::default();

    let (found, gone): (Vec<_>, Vec<_>) =
        described.origin.plugins.iter().cloned().partition(|it| it.exists());
    let plugins = if args.plugins.is_empty() { &found } else { &args.plugins };
    Resolved::new(source, config, plugins, &Arc::default()).map_err(|error| {
        let gone = gone.iter().filter(|_| args.plugins.is_empty()).map(|it| it.display());
        error.with_lines(
            gone.map(|it| format!("The run had plugins in {it}, which is gone; see --plugins.")),
        )
    })
}

/// A run with no evaluation set has only its training transforms, which may augment.
fn check_steady(stored: &Config, source: &DataSource, length: u64) -> Result<(), ConfigError> {
    const PLACES: u64 = 32;
    const DRAWS: u64 = 8;
    let mut whole = Pipeline::restartable(source.clone());
    let loads = |&index: &u64| {
        whole.call(|it| it.load(&Load { places: vec![Some(index)], ..Load::default() })).is_ok()
    };
    let sound: Vec<_> = (0..length.min(PLACES)).filter(loads).collect();
    let places: Vec<_> = sound.into_iter().cycle().take(PLACES as usize).map(Some).collect();
    let draws_at_random = |&count: &usize| {
        let source = DataSource { transforms: source.transforms[..count].into(), ..source.clone() };
        let Ok(mut pipeline) = Pipeline::open(&source) else { return false };
        let mut draws = (0..DRAWS).filter_map(|draw| {
            let load = Load { places: places.clone(), epoch_key: Key(draw), ..Load::default() };
            postcard::to_stdvec(&pipeline.load(&load).ok()?).ok()
        });
        draws.next().is_some_and(|first| draws.any(|other| other != first))
    };
    let Some(count) = (1..=source.transforms.len()).find(draws_at_random) else { return Ok(()) };
    let name = &stored.data.train.transforms[count - 1].plugin;
    let example = shell_word(r#"data.eval.transforms=[{plugin="normalize", mean=0.5, std=0.5}]"#);
    let why = format!("the run has none, and its training transform {name:?} is random");
    Err(ConfigError::new(DATA, why)
        .with_lines([format!("Say which to apply, as in --set {example}")]))
}
