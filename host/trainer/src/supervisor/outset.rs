//! Where a run starts from: its newest whole checkpoint, or else its first weights.

use std::path::Path;

use trainer_base::Fault;
use trainer_control::{Advisers, Cursor, Mark, SavePolicy, TRAINING_SET};
use trainer_core::graph::VariableKind;
use trainer_store::{
    Checkpoint, Checkpoints, DataPrints, Entry, Pretrained, RunView, Series, Unusable,
};

use super::advisers::Plugins;
use super::folder::{self, Claim};
use crate::blueprint::DATA_KEYS;
use crate::description::RunDescription;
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

pub fn find(resolved: &Resolved, run: &Run, claim: &Claim) -> Result<Outset, Refusal> {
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

    let checkpoints = claim.earlier().map(|folder| folder.checkpoints());
    let newest =
        checkpoints.as_ref().map(|it| newest_whole(it, run, claim, |_| true)).transpose()?;
    let Some((checkpoints, (entry, checkpoint, image))) = checkpoints.zip(newest.flatten()) else {
        if claim.finished()?.is_some() {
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

    let mut prints = checkpoint.data;
    // A rescanned set goes on from the checkpoint's own index.
    if checkpoint.mark.cursor.revision.as_ref().is_some_and(|it| it.index.is_some()) {
        prints.remove(DATA_KEYS[TRAINING_SET]);
    }
    let changes = data_changes(&prints, &run.data);
    if !changes.is_empty() {
        return Err(claim.another_run("it holds a run on other data", &changes));
    }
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
    let mut mark = checkpoint.mark;
    if mark.cursor.length != length {
        let refusal =
            |why: &str| claim.refusal(why).with_lines(claim.differences.in_length.clone());
        if !mark.cursor.lies_within(length) {
            return Err(refusal(&format!("its run is at step {}, past the new end", entry.step)));
        }
        let moved = mark.cursor.in_run_of(length, &mark.history, &mut plugins).map_err(refuse)?;
        let why = "the length of its run cannot change, since the rates so far would have differed";
        mark.cursor = moved.ok_or_else(|| refusal(why))?;
    }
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

fn data_changes(stored: &DataPrints, found: &DataPrints) -> Vec<String> {
    let pairs = stored.iter().filter_map(|(key, was)| Some((key, was, found.get(key)?)));
    let changes = pairs.filter_map(|(key, was, now)| {
        if was.samples != now.samples {
            return Some(format!("{key} had {} samples, and now has {}", was.samples, now.samples));
        }
        let differs = was.plugin_sha256 == now.plugin_sha256 && was.index_xxh3 != now.index_xxh3;
        differs.then(|| format!("{key} has as many samples as it had, but they have changed"))
    });
    changes.collect()
}

/// A head that is loaded whole must score the classes that it was trained for. They are known for
/// weights that lie in a run folder.
fn check_classes(
    resolved: &Resolved,
    run: &Run,
    weights: &Pretrained,
    path: &Path,
) -> Result<(), Refusal> {
    let in_checkpoint = |folder: &&Path| folder.ends_with("checkpoints");
    let folder = path.ancestors().nth(2).filter(in_checkpoint).unwrap_or(path).parent();
    let described = folder.filter(|_| path.ends_with("model.safetensors")).and_then(|folder| {
        RunDescription::decode(&RunView::new(folder, &resolved.config.limits).description().ok()??)
            .ok()
    });
    let changed = described.iter().flat_map(|it| &it.transformed.fields).find_map(|was| {
        let now = run.blueprint.network.data.field(&was.name).ok()?;
        let pairs = was.classes.iter().zip(&now.classes).enumerate();
        pairs.filter(|_| was.classes.len() == now.classes.len()).find(|(_, (was, now))| was != now)
    });
    let Some((class, (was, now))) = changed else { return Ok(()) };
    let why = format!("its class {class} was `{was}`, and in this run it is `{now}`");
    let head = run.layout.slots().iter().rfind(|it| it.variable.kind == VariableKind::Parameter);
    let head = head.and_then(|it| it.variable.name.trim_end_matches(".trained").rsplit_once('.'));
    let ignore = vec![format!("{}.*", head.map_or("head", |(module, _)| module))];
    Err(resolved.source.refuse("model.weights", why).with_lines([
        "To train a new head, write under [model]:".into(),
        Pretrained { ignore, ..weights.clone() }.to_toml(),
        "To keep the head, if the classes have only been renamed:".into(),
        Pretrained { any_classes: true, ..weights.clone() }.to_toml(),
    ]))
}

/// The weights before the first step, and an optimizer that has seen nothing.
pub fn first_image(resolved: &Resolved, run: &Run) -> Result<Vec<u8>, Refusal> {
    let mut variables = run.layout.initial_state(run.schedule.key.named("weights"));
    if let Some(weights) = resolved.weights() {
        let (path, io) = (resolved.fetch(&weights)?, resolved.config.limits.io);
        let loaded = weights.load(&path, &run.layout, &mut variables, io).map_err(|rejection| {
            let cause = format!("{}: {}", path.display(), rejection.why);
            resolved.source.refuse("model.weights", cause).with_lines(rejection.lines)
        })?;
        if !weights.any_classes && weights.ignore.is_empty() && loaded.left.is_empty() {
            check_classes(resolved, run, &weights, &path)?;
        }
        let shown = trainer_base::text::printable(&path.to_string_lossy());
        tracing::info!(
            "{} of the model's {} tensors start from {shown}",
            loaded.taken,
            run.image.variables.len()
        );
        loaded.left.iter().for_each(|line| tracing::warn!("{line}"));
    }
    let mut image = vec![0; run.image.bytes];
    let variables: &[u8] = bytemuck::cast_slice(&variables);
    image[..variables.len()].copy_from_slice(variables);
    Ok(image)
}
