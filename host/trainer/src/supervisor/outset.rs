//! Where a run starts from: its newest whole checkpoint, or else its first weights.

use std::path::Path;
use std::sync::Arc;

use trainer_base::Fault;
use trainer_control::{Advisers, BadSample, Cursor, Mark, SavePolicy, TRAINING_SET};
use trainer_core::graph::VariableKind;
use trainer_loader::Pipeline;
use trainer_store::{
    Checkpoint, Checkpoints, Entry, Loaded, Pretrained, RunView, Series, Unusable,
};

use super::advisers::Plugins;
use super::folder::{self, Claim};
use crate::description::{RunDescription, class_names};
use crate::refusal::Refusal;
use crate::setup::Resolved;
use crate::setup::preflight::Run;

pub struct Outset {
    pub mark: Mark,
    /// The bytes of the device's image.
    pub image: Vec<u8>,
    pub saves: SavePolicy,
    pub resumed_from: Option<Entry>,
}

/// `removed` are samples that faults have named, and that are gone since.
pub fn find(
    resolved: &Resolved,
    run: &Run,
    claim: &Claim,
    removed: &[(usize, u64)],
) -> Result<Outset, Refusal> {
    let settings = &resolved.config.checkpoint;
    let mut saves = SavePolicy {
        every_steps: settings.every_steps,
        every: settings.interval(),
        best: settings.best.iter().map(|metric| (metric.clone(), None)).collect(),
        saved: None,
    };
    // Whatever fails here is refused, so a second try has nothing to tell.
    let mut plugins = Plugins::new(resolved, run, drop);
    let refuse =
        |fault: Fault| resolved.refuse(fault.plugin_kind.as_deref().unwrap_or("sampler"), &fault);
    let length = resolved.config.train.length();

    let checkpoints = claim.earlier().filter(|_| claim.saved_step > 0).map(RunView::checkpoints);
    let newest =
        checkpoints.as_ref().map(|it| newest_whole(it, run, claim, |_| true)).transpose()?;
    let Some((checkpoints, (entry, checkpoint, image))) = checkpoints.zip(newest.flatten()) else {
        if claim.finished()?.is_some_and(|summary| summary.steps > 0) {
            return Err(
                claim.refusal("it holds this run finished, with no checkpoint to go on from")
            );
        }
        let (train_length, states) =
            (run.blueprint.network.data.length, plugins.states().map_err(refuse)?);
        let cursor = Cursor { length, train_length, plugins: states, ..Cursor::default() };
        let (mark, image) = (Mark { cursor, ..Mark::default() }, first_image(resolved, run)?);
        return Ok(Outset { mark, image, saves, resumed_from: None });
    };

    let (was, now) = (&checkpoint.device, run.blueprint.hardware.kind());
    if *was != now {
        let message = format!("the run was on {was}, and goes on on {now}, whose bits differ");
        tracing::warn!("{}", trainer_base::text::printable(&message));
    }
    for (name, now) in run.blueprint.hardware.versions() {
        if let Some(was) = checkpoint.libraries.get(&name).filter(|&was| *was != now) {
            let message =
                format!("the run had {name} {was}, and goes on with {now}, whose bits may differ");
            tracing::warn!("{}", trainer_base::text::printable(&message));
        }
    }
    let (mut mark, differences) = (checkpoint.mark, &claim.differences);
    let is_rescheduled = !differences.in_rates.is_empty()
        || checkpoint.schedule.is_some_and(|was| was != resolved.schedule_hash());
    if !differences.in_evaluation.is_empty() && run.schedule.evaluates_before(&mark.cursor)
        || !differences.in_freezes.is_empty()
            && !run.schedule.froze_as(&claim.former_freezes, &mark)
    {
        return Err(claim.with_other_settings());
    }
    if mark.cursor.length != length || is_rescheduled {
        let refusal = |why: &str| claim.refusal(why).with_lines(differences.in_length.clone());
        if !mark.cursor.lies_within(length) {
            return Err(refusal(&format!("its run is at step {}, past the new end", entry.step)));
        }
        let moved = mark.cursor.in_run_of(length, &mark.history, &mut plugins).map_err(refuse)?;
        let why = "the length of its run cannot change, since the rates so far would have differed";
        mark.cursor = moved.ok_or_else(|| {
            if is_rescheduled { claim.with_other_settings() } else { refusal(why) }
        })?;
    }
    excuse(&mut mark, run, removed);
    plugins.try_states(&mark.cursor.plugins).map_err(refuse)?;

    saves.saved = (entry.series == Series::latest()).then_some(entry.step);
    for (metric, value) in &mut saves.best {
        let best = newest_whole(&checkpoints, run, claim, |it| it.series == Series::best(metric))?;
        *value = best.and_then(|(_, checkpoint, _)| checkpoint.best);
    }
    if !claim.differences.in_build.is_empty() {
        tracing::warn!(
            "the run was begun by another build of trainer, whose bits may differ from this one's"
        );
    }
    Ok(Outset { mark, image, saves, resumed_from: Some(entry) })
}

fn newest_whole(
    checkpoints: &Checkpoints,
    run: &Run,
    claim: &Claim,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Result<Option<(Entry, Checkpoint, Vec<u8>)>, Refusal> {
    for entry in checkpoints.list().map_err(folder::refuse)?.into_iter().filter(is_wanted) {
        let path = checkpoints.path(&entry);
        let shown = trainer_base::text::printable(&path.to_string_lossy());
        match checkpoints.read(&entry, &run.image) {
            Ok((checkpoint, image)) => return Ok(Some((entry, checkpoint, image))),
            Err(Unusable::Damaged(why)) => {
                tracing::warn!("checkpoint {shown} is damaged, and is passed over: {why}");
            }
            Err(Unusable::Unfit(why)) => {
                return Err(claim
                    .refusal(&format!("checkpoint {shown} cannot be used"))
                    .with_lines([why]));
            }
            Err(Unusable::Unread(error)) => return Err(folder::refuse(error)),
        }
    }
    Ok(None)
}

/// A sample that the user has removed is skipped when it comes, whatever `limits.bad_samples` is.
fn excuse(Mark { cursor, set_aside, .. }: &mut Mark, run: &Run, removed: &[(usize, u64)]) {
    for (set, source) in run.sources.iter().enumerate() {
        let mut indices = removed.iter().filter(|it| it.0 == set).map(|it| it.1).peekable();
        let Some(Ok(mut dataset)) = indices.peek().map(|_| Pipeline::of_dataset(source)) else {
            continue;
        };
        let revision = cursor.revision.as_ref().filter(|_| set == TRAINING_SET);
        let named = indices.filter_map(|it| Some((it, dataset.name(it, revision).ok()?)));
        named.for_each(|(index, name)| {
            _ = Arc::make_mut(set_aside).list(&BadSample { set, index, name })
        });
    }
}

/// A head that is loaded must score the classes that it was trained for. They are known for weights
/// that lie in a run folder, or were exported from one.
fn check_classes(
    resolved: &Resolved,
    run: &Run,
    weights: &Pretrained,
    (path, loaded): (&Path, &Loaded),
) -> Result<(), Refusal> {
    let in_checkpoint = |folder: &&Path| folder.ends_with("checkpoints");
    let folder = path.ancestors().nth(2).filter(in_checkpoint).unwrap_or(path).parent();
    let described = folder.filter(|_| path.ends_with("model.safetensors")).and_then(|folder| {
        RunDescription::decode(&RunView::new(folder, &resolved.config.limits).description().ok()??)
            .ok()
    });
    let was = loaded.classes.as_deref().or_else(|| class_names(&described.as_ref()?.transformed));
    let Some((was, now)) = was.zip(class_names(&run.blueprint.network.data)) else { return Ok(()) };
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

/// The weights before the first step, and an optimizer that has seen nothing.
pub fn first_image(resolved: &Resolved, run: &Run) -> Result<Vec<u8>, Refusal> {
    let Some(weights) = resolved.weights() else { return Ok(drawn_image(run)) };
    let mut variables = drawn_variables(run);
    let (path, io) = (resolved.fetch(&weights)?, resolved.config.limits.io);
    let loaded = weights.load(&path, &run.layout, &mut variables, io).map_err(|rejection| {
        let cause = format!("{}: {}", path.display(), rejection.why);
        resolved.source.refuse("model.weights", cause).with_lines(rejection.lines)
    })?;
    if !weights.any_classes {
        check_classes(resolved, run, &weights, (&path, &loaded))?;
    }
    let shown = trainer_base::text::printable(&path.to_string_lossy());
    let count = run.image.variables.len();
    tracing::info!("{} of the model's {count} tensors start from {shown}", loaded.taken.len());
    loaded.left.iter().for_each(|line| tracing::warn!("{line}"));
    Ok(image_of(run, &variables))
}

/// As [`first_image`], without `model.weights`.
pub fn drawn_image(run: &Run) -> Vec<u8> {
    image_of(run, &drawn_variables(run))
}

fn drawn_variables(run: &Run) -> Vec<f32> {
    run.layout.initial_state(run.schedule.key.named("weights"))
}

fn image_of(run: &Run, variables: &[f32]) -> Vec<u8> {
    let (mut image, variables) = (vec![0; run.image.bytes], bytemuck::cast_slice(variables));
    image[..variables.len()].copy_from_slice(variables);
    image
}
