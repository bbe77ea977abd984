//! The state before the first step: as the model plugin starts it, or loaded from `model.weights`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use trainer_base::{ConfigError, Limits};
use trainer_checkpoint::{RunView, class_names};
use trainer_core::graph::VariableKind;
use trainer_executor::state::HostState;
use trainer_graph::{Layout, Slot, StateLayout};
use trainer_weights::{Loaded, Pretrained, Take};

use crate::preflight::Run;
use crate::resolve::Resolved;

pub fn empty_state(layout: &StateLayout, limits: &Limits) -> Result<HostState, ConfigError> {
    HostState::new(layout, limits)
        .map_err(|error| ConfigError::new("cannot hold the weights", error))
}

/// The initial weights, and a fresh optimizer state.
pub fn starting_state(resolved: &Resolved, run: &Run) -> Result<HostState, ConfigError> {
    make_state(resolved, run, Files::All, |_| true)
}

/// Likewise, without the frozen tensors, for a run that has begun. The files that it began from may
/// be gone by now, and it then does without them.
pub fn first_weights(resolved: &Resolved, run: &Run) -> Result<HostState, ConfigError> {
    let make = |files| make_state(resolved, run, files, |slot| !slot.is_apart());
    make(Files::All).or_else(|_| make(Files::OfModel)).or_else(|_| make(Files::None))
}

/// Those that a state is read from: `model.weights`, and the model plugin's own.
#[derive(Clone, Copy, PartialEq)]
enum Files {
    All,
    OfModel,
    None,
}

fn make_state(
    resolved: &Resolved,
    run: &Run,
    files: Files,
    wanted: fn(&Slot) -> bool,
) -> Result<HostState, ConfigError> {
    let state = empty_state(&run.state_layout, &run.run_spec.limits)?;
    let mut take = |slot: &Slot, values: &[f32]| {
        if wanted(slot) { state.set(slot.buffer, values) } else { Ok(()) }
    };
    let weights = resolved.weights().filter(|_| files == Files::All);
    let loaded = weights.map(|it| load(resolved, run, &it, &mut take)).transpose()?;
    let (key, model) = (run.schedule.key.named("weights"), resolved.bind("model"));
    let start = (&*run.layout, key, (files != Files::None).then_some(&model));
    let made = state.initialize(start, &loaded.unwrap_or_default(), wanted);
    made.map(|()| state).map_err(|fault| resolved.refuse("model", &fault))
}

/// For a model by itself: writes any `model.weights` to its state, and gives their names.
pub fn load_weights(
    resolved: &Resolved,
    layout: &Layout,
    state: &HostState,
) -> Result<HashSet<String>, ConfigError> {
    let mut take = |slot: &Slot, values: &[f32]| state.set(slot.buffer, values);
    let loaded = resolved.weights().map(|it| read(resolved, layout, &it, &mut take)).transpose()?;
    Ok(loaded.map(|(_, it)| it.taken).unwrap_or_default())
}

fn read(
    resolved: &Resolved,
    layout: &Layout,
    weights: &Pretrained,
    take: Take,
) -> Result<(PathBuf, Loaded), ConfigError> {
    let (path, io) = (resolved.fetch(weights)?, resolved.config.limits.io);
    let loaded = weights.load(&path, layout, take, io).map_err(|rejection| {
        let cause = format!("{}: {}", path.display(), rejection.why);
        resolved.source.refuse("model.weights", cause).with_lines(rejection.lines)
    })?;
    Ok((path, loaded))
}

/// Gives the names of the variables that the file has.
fn load(
    resolved: &Resolved,
    run: &Run,
    weights: &Pretrained,
    take: Take,
) -> Result<HashSet<String>, ConfigError> {
    let (path, loaded) = read(resolved, &run.layout, weights, take)?;
    if !weights.any_classes {
        check_classes(resolved, run, weights, (&path, &loaded))?;
    }
    let shown = trainer_base::text::printable(&path.to_string_lossy());
    let count = run.state_layout.variables.len();
    tracing::info!("{} of the model's {count} tensors are loaded from {shown}", loaded.taken.len());
    let is_new =
        |slot: &&Slot| slot.attributes.is_new && !loaded.taken.contains(&slot.variable.name);
    let new = run.layout.slots().iter().filter(is_new).map(|slot| &*slot.variable.name);
    if let new @ [_, ..] = &Vec::from_iter(new.filter(|name| !name.contains(".lora_")))[..] {
        tracing::info!("these are new: {}", trainer_base::text::printable(&new.join(", ")));
    }
    loaded.left.iter().for_each(|line| tracing::warn!("{line}"));
    Ok(loaded.taken)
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
    let folder = folder.filter(|_| path.ends_with("model.safetensors"));
    let described =
        folder.and_then(|folder| RunView::new(folder, &resolved.config.limits).described());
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
