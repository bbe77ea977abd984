//! Settings that are each valid, but together are probably a mistake.

use toml::Value;
use trainer_base::text::nearest;
use trainer_base::{ConfigError, Fault};
use trainer_config::PluginTable;
use trainer_control::TRAINING_SET;
use trainer_core::attributes::Units;
use trainer_core::{DType, Evaluation, Field};
use trainer_loader::{Load, Pipeline};
use trainer_sandbox::Scheduler;

use crate::preflight::Run;
use crate::resolve::Resolved;

/// The largest share of the final EMA that the initial weights may have.
const INITIAL_WEIGHTS_SHARE: f64 = 0.5;

/// For a run that has yet to take a step.
pub fn check(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    check_average(resolved, run)?;
    check_ignored_class(resolved, run)?;
    check_scheduler(resolved, run)?;
    check_image_units(resolved, run)?;
    check_preprocessing(resolved, run)
}

fn check_average(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    let (train, length) = (&resolved.config.train, run.run_spec.network.data.length);
    let by_epochs = train.epochs.map(|it| it.saturating_mul(length.div_ceil(train.batch as u64)));
    let steps = by_epochs.into_iter().chain(train.max_steps).min().unwrap_or_default();
    let Some(momentum) = resolved.config.optimizer.average_momentum() else { return Ok(()) };
    let share = (1.0 - f64::from(momentum)).powf(steps as f64);
    // A sampler may make an epoch of any length.
    let has_own_epochs = train.max_steps != Some(steps)
        && (!resolved.config.sampler.built_in
            || resolved.config.sampler.options.contains_key("samples"));
    if steps == 0 || has_own_epochs || share <= INITIAL_WEIGHTS_SHARE {
        return Ok(());
    }
    let why = format!(
        "after the run's {steps} steps the moving average, which is the run's result, would still \
         be {:.0}% the initial weights",
        100.0 * share
    );
    let fitting = (1000.0 * 0.01f64.powf(1.0 / steps as f64)).floor() / 1000.0;
    let advice = format!("Train for longer, remove the key, or set ema_decay = {fitting}");
    Err(resolved.source.refuse("optimizer.ema_decay", why).with_lines([advice]))
}

fn check_ignored_class(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    let network = &run.run_spec.network;
    let Some((ignored, target)) = network.ignored_class.zip(network.data.field("target").ok())
    else {
        return Ok(());
    };
    let Field { classes, padding, shape, .. } = target;
    // A mask's 255 has become "no class" by now, which is what the key asks for.
    let is_met = ignored as f64 == *padding || ignored == 255 && shape.len() == 2;
    let spelt = classes.iter().position(|name| *name == ignored.to_string());
    // A dataset is told of a negative one, and makes no class of it.
    if is_met
        || classes.is_empty()
        || ignored < classes.len() as i64 && (ignored >= 0 || spelt.is_none())
    {
        return Ok(());
    }
    let why = match spelt {
        Some(class) => format!(
            "the label {ignored} is read as a class, number {class}; write {} for a row that has \
             none, or set ignore_index = {class}",
            Field::NO_CLASS
        ),
        None => format!(
            "there is no class {ignored}, so nothing would be ignored; the classes are 0 to {}",
            classes.len() - 1
        ),
    };
    Err(resolved.source.refuse("loss.ignore_index", why))
}

fn check_scheduler(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    let config = &resolved.config;
    let is_evaluated = config.data.eval.is_some()
        && config.train.eval_every_epochs.max(config.train.eval_every_steps) > 0;
    if config.scheduler.is_standard("plateau") && !is_evaluated {
        let why = "`plateau` depends on evaluations, and this run has none before its end; it \
                   needs [data.eval], and train.eval_every_epochs or train.eval_every_steps";
        return Err(resolved.source.refuse("scheduler", why));
    }
    let Some(figures) = run.trial_metrics.clone().filter(|_| is_evaluated) else { return Ok(()) };
    let observed = Scheduler::open(&resolved.bind("scheduler"), &run.groups)
        .and_then(|mut it| it.observe(Evaluation { step: 1, epoch: 1, figures }));
    // Only an error about its own table is sure to recur at a real evaluation.
    let is_of_table = |fault: &Fault| fault.key.is_some();
    observed.err().filter(is_of_table).map_or(Ok(()), |it| Err(resolved.refuse("scheduler", &it)))
}

/// `[checkpoint]` may change at any start, so this is for a resumed run too.
pub fn check_best(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    let Some(figures) = &run.trial_metrics else { return Ok(()) };
    let known = || figures.iter().map(|figure| figure.name.as_str());
    let mut best = resolved.config.checkpoint.best.iter();
    let Some(unknown) = best.find(|name| known().all(|known| known != *name)) else {
        return Ok(());
    };
    let advice = nearest(unknown, known()).map_or_else(
        || format!("the metrics are {}", Vec::from_iter(known().take(20)).join(", ")),
        |near| format!("did you mean `{near}`?"),
    );
    let why = format!("there is no metric `{unknown}`; {advice}");
    let is_monitored =
        resolved.config.train.early_stopping.as_ref().is_some_and(|it| it.metric == *unknown);
    Err(resolved
        .source
        .refuse(if is_monitored { "train.early_stopping.metric" } else { "checkpoint.best" }, why))
}

/// 16-bit images come on the scale of bytes. A `normalize` that was worked out from the files' own
/// values would leave nothing of them.
fn check_image_units(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    const STORED_PER_LEVEL: f32 = 257.0;
    let mut transforms = resolved.config.data.train.transforms.iter().enumerate();
    let first =
        transforms.find(|(_, it)| it.is_standard("normalize") && always_applies(it, "input"));
    let Some(((nth, table), level)) = first.and_then(|it| Some((it, mean_of_deep_images(run)?)))
    else {
        return Ok(());
    };
    let [scale, mean, std] = normalization(table).map(|all| all[0]);
    let (centre, spread, stored) = (mean / scale, std / scale, level * STORED_PER_LEVEL);
    if centre.max(spread) <= 256.0 && (centre - level).abs() <= (centre - stored).abs() {
        return Ok(());
    }
    let why = format!(
        "these settings suit the images' 16-bit values, which average {stored:.0}, but images come \
         from 0 to 255, where they average {level:.2}"
    );
    let advice = format!("In each set's `normalize`, set scale = {:?}", scale * STORED_PER_LEVEL);
    Err(resolved.source.refuse(&format!("data.train.transforms.{nth}"), why).with_lines([advice]))
}

/// Of a few from all over the training set. `None` unless it has images of more than 8 bits.
fn mean_of_deep_images(run: &Run) -> Option<f32> {
    const IMAGES: u64 = 8;
    run.raw
        .field("input")
        .ok()
        .filter(|field| field.dtype == Some(DType::Float32) && field.shape.len() == 3)?;
    let mut dataset = Pipeline::of_dataset(&run.sources[TRAINING_SET]).ok()?;
    dataset.raw_attributes().get("input")?.units.filter(|&units| units == Units::Levels)?;
    // The first failure ends it, as each may take a deadline.
    let means = (0..IMAGES).map_while(|nth| {
        let places = vec![Some(nth * run.raw.length / IMAGES)];
        let batch = dataset.load(&Load { places, ..Load::default() }).ok()?;
        let pixels = batch.tensor("input").ok()?.values::<f32>().ok()?;
        Some(pixels.iter().map(|&it| f64::from(it)).sum::<f64>() / pixels.len() as f64)
    });
    let means: Vec<_> = means.collect();
    (!means.is_empty()).then(|| (means.iter().sum::<f64>() / means.len() as f64) as f32)
}

fn check_preprocessing(resolved: &Resolved, run: &Run) -> Result<(), ConfigError> {
    const IF_MEANT: &str = "if this is intended, set own_transforms = true in [data.eval]";
    let data = &resolved.config.data;
    let Some(eval) = data.eval.as_ref().filter(|eval| {
        !eval.own_transforms && (data.holdout().is_none() || !eval.transforms.is_empty())
    }) else {
        return Ok(());
    };
    for field in ["input", "target"] {
        let both = [&data.train, eval].map(|set| value_transforms(set, field));
        if both[0] != both[1] {
            let [trained, evaluated] =
                both.map(|all| if all.is_empty() { "none".into() } else { all.join(", then ") });
            let why = format!("its `{field}` would not be preprocessed as it is in training");
            return Err(resolved.source.refuse("data.eval", why).with_lines([
                format!("training has {trained}"),
                format!("evaluation has {evaluated}"),
                format!("Make them match; or {IF_MEANT}"),
            ]));
        }
    }
    if run.is_evaluation_random {
        tracing::warn!(
            "data.eval: a transform is random, so the metrics are computed on augmented samples; \
             {IF_MEANT}"
        );
    }
    Ok(())
}

/// The standard transforms that change the values of `field` in every sample, deterministically.
/// Each is put in a canonical form, so that `mean = 1` equals `mean = [1.0, 1.0, 1.0]`.
fn value_transforms(data: &PluginTable, field: &str) -> Vec<String> {
    let spell = |table: &PluginTable| {
        if !always_applies(table, field) {
            return None;
        }
        if table.is_standard("grayscale") {
            return Some("`grayscale`".into());
        }
        table.is_standard("normalize").then(|| {
            let [scale, mean, std] = normalization(table);
            format!("`normalize` with scale {}, mean {mean:?} and std {std:?}", scale[0])
        })
    };
    data.transforms.iter().filter_map(spell).collect()
}

fn always_applies(transform: &PluginTable, field: &str) -> bool {
    let is_of_field = match values(transform, "field") {
        [] => field == "input",
        named => named.iter().any(|it| it.as_str() == Some(field)),
    };
    is_of_field && numbers(transform, "probability", 1.0) == [1.0]
}

/// The scale, mean and standard deviation of a `normalize`.
fn normalization(table: &PluginTable) -> [Vec<f32>; 3] {
    [("scale", 1.0), ("mean", 0.0), ("std", 1.0)].map(|(key, default)| numbers(table, key, default))
}

/// A key that takes one value or a list.
fn values<'a>(table: &'a PluginTable, key: &str) -> &'a [Value] {
    match table.options.get(key) {
        Some(Value::Array(many)) => many,
        one => one.map(std::slice::from_ref).unwrap_or_default(),
    }
}

/// There is always one, and only one if all are equal.
fn numbers(table: &PluginTable, key: &str, default: f32) -> Vec<f32> {
    let all = values(table, key).iter().filter_map(|it| it.clone().try_into().ok());
    let all: Vec<f32> = all.collect();
    let first = all.first().copied().unwrap_or(default);
    if all.iter().all(|&it| it == first) { vec![first] } else { all }
}
