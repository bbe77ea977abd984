//! The state before the first step: as the model plugin starts it, or loaded from `model.weights`.

use std::path::Path;

use trainer_base::ConfigError;
use trainer_checkpoint::{RunDescription, RunView, class_names};
use trainer_core::graph::VariableKind;
use trainer_executor::state;
use trainer_weights::{Loaded, Pretrained};

use crate::preflight::Run;
use crate::resolve::Resolved;

/// The initial weights, and a fresh optimizer state.
pub fn starting_state(resolved: &Resolved, run: &Run) -> Result<Vec<u8>, ConfigError> {
    let Some(weights) = resolved.weights() else { return model_state(resolved, run) };
    let mut variables = model_variables(resolved, run)?;
    let (path, io) = (resolved.fetch(&weights)?, resolved.config.limits.io);
    let loaded = weights.load(&path, &run.layout, &mut variables, io).map_err(|rejection| {
        let cause = format!("{}: {}", path.display(), rejection.why);
        resolved.source.refuse("model.weights", cause).with_lines(rejection.lines)
    })?;
    if !weights.any_classes {
        check_classes(resolved, run, &weights, (&path, &loaded))?;
    }
    let shown = trainer_base::text::printable(&path.to_string_lossy());
    let count = run.state_layout.variables.len();
    tracing::info!("{} of the model's {count} tensors are loaded from {shown}", loaded.taken.len());
    loaded.left.iter().for_each(|line| tracing::warn!("{line}"));
    Ok(state_of(run, &variables))
}

/// As [`starting_state`], without `model.weights`.
pub fn model_state(resolved: &Resolved, run: &Run) -> Result<Vec<u8>, ConfigError> {
    Ok(state_of(run, &model_variables(resolved, run)?))
}

fn model_variables(resolved: &Resolved, run: &Run) -> Result<Vec<f32>, ConfigError> {
    let key = run.schedule.key.named("weights");
    state::initial_variables(&run.layout, &resolved.bind("model"), key)
        .map_err(|fault| resolved.refuse("model", &fault))
}

fn state_of(run: &Run, variables: &[f32]) -> Vec<u8> {
    let (mut state, variables) = (vec![0; run.state_layout.bytes], bytemuck::cast_slice(variables));
    state[..variables.len()].copy_from_slice(variables);
    state
}

/// A head that is loaded must score the classes that it was trained for. They are known for weights
/// in a run folder, or were exported from one.
fn check_classes(
    resolved: &Resolved,
    run: &Run,
    weights: &Pretrained,
    (path, loaded): (&Path, &Loaded),
) -> Result<(), ConfigError> {
    let in_checkpoint = |folder: &&Path| folder.ends_with("checkpoints");
    let folder = path.ancestors().nth(2).filter(in_checkpoint).unwrap_or(path).parent();
    let described = folder.filter(|_| path.ends_with("model.safetensors")).and_then(|folder| {
        RunDescription::decode(&RunView::new(folder, &resolved.config.limits).description().ok()??)
            .ok()
    });
    let was = loaded.classes.as_deref().or_else(|| class_names(&described.as_ref()?.transformed));
    let Some((was, now)) = was.zip(class_names(&run.run_spec.network.data)) else { return Ok(()) };
    let changed = was.iter().zip(now).enumerate().find(|(_, (was, now))| was != now);

    let parameters = run.layout.slots().iter().map(|it| &it.variable);
    let mut parameters = parameters.filter(|it| it.kind == VariableKind::Parameter);
    let scores = parameters.clone().rfind(|it| it.shape.contains(&now.len()));
    let head = scores.or(parameters.next_back()).map(|it| it.name.trim_end_matches(".trained"));
    let head = head.filter(|&name| was.len() == now.len() && loaded.taken.contains(name));
    let Some((head, (class, (was, now)))) = head.zip(changed) else { return Ok(()) };
    let why = format!("its class {class} was `{was}`, and in this run it is `{now}`");
    let head = head.rsplit_once('.').map_or(head.into(), |(module, _)| format!("{module}.*"));
    let ignore = [weights.ignore.clone(), vec![head]].concat();
    Err(resolved.source.refuse("model.weights", why).with_lines([
        "To train a new head, write under [model]:".into(),
        Pretrained { ignore, ..weights.clone() }.to_toml(),
        "To keep the head, if the classes have only been renamed:".into(),
        Pretrained { any_classes: true, ..weights.clone() }.to_toml(),
    ]))
}
