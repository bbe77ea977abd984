//! A run's model, with its weights, opened for some data. The training data is not needed.

use std::sync::Mutex;

use trainer_base::ConfigError;
use trainer_checkpoint::RunView;
use trainer_control::{EvalOrder, LossFormula};
use trainer_core::{Key, Mode, Named, TensorType};
use trainer_executor::state::HostState;
use trainer_executor::{ConvMethods, RunSpec, confusion};
use trainer_graph::{OptimizerSpec, StateLayout};
use trainer_loader::Source as DataSource;
use trainer_setup::{Resolved, empty_state, eval_order, hardware, open_plans, trials};

use crate::args::InferenceArgs;
use crate::stored::StoredRun;
use crate::weights;

pub struct Trained {
    pub resolved: Resolved,
    pub run_spec: RunSpec,
    pub source: DataSource,
    pub length: u64,
    pub order: EvalOrder,
    pub state: HostState,
    pub step: u64,
    pub loss_formula: LossFormula,
    /// The model's, and the lengths of padded fields, which tell how much of those is real.
    pub outputs: Named<TensorType>,
    pub conv_methods: Mutex<ConvMethods>,
}

impl Trained {
    pub fn open(args: &InferenceArgs, mode: Mode) -> Result<Self, ConfigError> {
        let run = StoredRun::open(args)?;
        let chosen = weights::choose(&args.weights, &run.config)?;
        let resolved = run.resolve(mode)?;
        let data = run.open_data(&resolved, mode)?;
        let (config, length) = (&resolved.config, data.pipeline.description().length);
        let is_guessed = run.guesses_metric(mode);

        let hardware = hardware::choose(&args.compute, config, true)?;
        let limits = hardware.limits(config.limits);
        let mut network = resolved.network(
            (run.described.transformed, data.pipeline.attributes().clone()),
            run.described.first_inputs,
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
        let order = match mode {
            Mode::Evaluate => eval_order(&data, layout.objective(), config.train.batching()),
            _ => EvalOrder::default(),
        };
        let (source, conv_methods) = (data.source, Mutex::default());
        Ok(Self {
            resolved,
            run_spec,
            source,
            length,
            order,
            state,
            step,
            loss_formula,
            outputs,
            conv_methods,
        })
    }
}
