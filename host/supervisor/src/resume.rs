//! Where a run starts from: its newest intact checkpoint, or else its initial weights.

use std::path::PathBuf;
use std::sync::Arc;

use trainer_base::text::printable;
use trainer_base::{ConfigError, Fault};
use trainer_checkpoint::{Checkpoint, Checkpoints, Entry, RunView, Series, Unusable, WriteState};
use trainer_config::Change;
use trainer_control::{BadSample, ControlPlugins, Cursor, SavePolicy, TRAINING_SET, TrainState};
use trainer_executor::state::HostState;
use trainer_loader::Pipeline;
use trainer_setup::preflight::Run;
use trainer_setup::{Resolved, empty_state, starting_state};

use crate::control_plugins::SupervisorPlugins;
use crate::folder_claim;
use crate::folder_claim::FolderClaim;

pub struct ResumePoint {
    pub train_state: TrainState,
    pub state: HostState,
    /// Of the run folder's file of frozen tensors, if the state has come from that.
    pub frozen_sha256: Option<String>,
    pub saves: SavePolicy,
    /// The checkpoint's folder.
    pub resumed_from: Option<PathBuf>,
}

/// `removed` are failed samples that have since been removed from the data.
pub fn find(
    resolved: &Resolved,
    run: &Run,
    claim: &FolderClaim,
    removed: &[(usize, u64)],
) -> Result<ResumePoint, ConfigError> {
    let mut saves = save_policy(resolved);
    // Whatever fails here is refused, so retries are not reported.
    let mut plugins = SupervisorPlugins::new(resolved, run, drop);
    let refuse =
        |fault: Fault| resolved.refuse(fault.plugin_kind.as_deref().unwrap_or("sampler"), &fault);
    let length = resolved.config.train.length();

    let checkpoints = claim.earlier().filter(|_| claim.saved_step > 0).map(RunView::checkpoints);
    // A checkpoint overwrites all that a damaged one has left.
    let state = empty_state(&run.state_layout, &run.run_spec.limits)?;
    let write = |buffer, bytes: &[u8]| state.write(buffer, bytes);
    let newest = checkpoints.as_ref().map(|it| newest_intact(it, (run, &write), claim, |_| true));
    let newest = newest.transpose()?;
    let Some((checkpoints, (entry, checkpoint))) = checkpoints.zip(newest.flatten()) else {
        if claim.finished()?.is_some_and(|summary| summary.steps > 0) {
            return Err(
                claim.error("it holds this run finished, with no checkpoint to resume from")
            );
        }
        let (train_length, states) =
            (run.run_spec.network.data.length, plugins.states().map_err(refuse)?);
        let cursor = Cursor { length, train_length, plugins: states, ..Cursor::default() };
        drop(state);
        let (train_state, state) =
            (TrainState { cursor, ..TrainState::default() }, starting_state(resolved, run)?);
        return Ok(ResumePoint {
            train_state,
            state,
            frozen_sha256: None,
            saves,
            resumed_from: None,
        });
    };

    warn_of_rounding(&checkpoint, run);
    let (mut train_state, differences) = (checkpoint.train_state, &claim.differences);
    let is_rescheduled = !differences.in_rates.is_empty()
        || checkpoint.schedule.is_some_and(|was| was != resolved.schedule_hash());
    if !differences.in_evaluation.is_empty() && run.schedule.evaluates_before(&train_state.cursor)
        || !differences.in_freezes.is_empty()
            && !run.schedule.froze_as(&claim.former_freezes, &train_state)
    {
        return Err(claim.with_other_settings());
    }
    if train_state.cursor.length != length || is_rescheduled {
        let refusal =
            |why: &str| claim.error(why).with_lines(Change::phrases(&differences.in_length));
        if !train_state.cursor.lies_within(length) {
            return Err(refusal(&format!("its run is at step {}, past the new end", entry.step)));
        }
        let moved = train_state
            .cursor
            .in_run_of(length, &train_state.history, &run.schedule.decays, &mut plugins)
            .map_err(refuse)?;
        let or_decays = if run.schedule.decays.is_empty() { "" } else { " or decays" };
        let why = format!(
            "the length of its run cannot change, since the learning rates{or_decays} so far would \
             have differed"
        );
        train_state.cursor = moved.ok_or_else(|| {
            if is_rescheduled { claim.with_other_settings() } else { refusal(&why) }
        })?;
    }
    skip_removed(&mut train_state, run, removed);
    plugins.try_states(&train_state.cursor.plugins).map_err(refuse)?;

    saves.saved = (entry.series == Series::latest()).then_some(entry.step);
    for (metric, value) in &mut saves.best {
        let best = newest_intact(&checkpoints, (run, &|_, _| Ok(())), claim, |it| {
            it.series == Series::best(metric)
        })?;
        *value = best.and_then(|(_, checkpoint)| checkpoint.best);
    }
    if !claim.differences.in_build.is_empty() {
        tracing::warn!(
            "the run was started by another build of trainer, which may round differently"
        );
    }
    let frozen_sha256 = checkpoint.frozen_sha256;
    Ok(ResumePoint {
        train_state,
        state,
        frozen_sha256,
        saves,
        resumed_from: Some(checkpoints.path(&entry)),
    })
}

pub fn save_policy(resolved: &Resolved) -> SavePolicy {
    let settings = &resolved.config.checkpoint;
    SavePolicy {
        every_steps: settings.every_steps,
        every: settings.interval(),
        best: settings.best.iter().map(|metric| (metric.clone(), None)).collect(),
        saved: None,
    }
}

pub fn warn_of_rounding(checkpoint: &Checkpoint, run: &Run) {
    let (was, now) = (&checkpoint.device, run.run_spec.device_kind());
    if *was != now {
        let message =
            format!("the run was on {was}, and continues on {now}, which rounds differently");
        tracing::warn!("{}", printable(&message));
    }
    for (name, now) in run.run_spec.hardware.versions() {
        if let Some(was) = checkpoint.libraries.get(&name).filter(|&was| *was != now) {
            let message = format!(
                "the run used {name} {was}, and continues with {now}, which may round differently"
            );
            tracing::warn!("{}", printable(&message));
        }
    }
}

fn newest_intact(
    checkpoints: &Checkpoints,
    (run, write): (&Run, WriteState),
    claim: &FolderClaim,
    is_wanted: impl Fn(&Entry) -> bool,
) -> Result<Option<(Entry, Checkpoint)>, ConfigError> {
    for entry in checkpoints.list().map_err(folder_claim::refuse)?.into_iter().filter(is_wanted) {
        let path = checkpoints.path(&entry);
        let shown = printable(&path.to_string_lossy());
        match checkpoints.read(&entry, &run.state_layout, write) {
            Ok(checkpoint) => return Ok(Some((entry, checkpoint))),
            Err(Unusable::Damaged(why)) => {
                tracing::warn!("checkpoint {shown} is damaged, and is ignored: {why}");
            }
            Err(Unusable::Unfit(why)) => {
                return Err(claim
                    .error(&format!("checkpoint {shown} cannot be used"))
                    .with_lines([why]));
            }
            Err(Unusable::Unread(error)) => return Err(folder_claim::refuse(error)),
        }
    }
    Ok(None)
}

/// A sample that the user has removed is skipped when it comes, whatever `limits.bad_samples` is.
pub fn skip_removed(
    TrainState { cursor, skipped_samples, .. }: &mut TrainState,
    run: &Run,
    removed: &[(usize, u64)],
) {
    for (set, source) in run.sources.iter().enumerate() {
        let mut indices = removed.iter().filter(|it| it.0 == set).map(|it| it.1).peekable();
        let Some(Ok(mut dataset)) = indices.peek().map(|_| Pipeline::of_dataset(source)) else {
            continue;
        };
        let revision = cursor.revision.as_ref().filter(|_| set == TRAINING_SET);
        let named = indices.filter_map(|it| Some((it, dataset.name(it, revision).ok()?)));
        named.for_each(|(index, name)| {
            _ = Arc::make_mut(skipped_samples).list(&BadSample { set, index, name })
        });
    }
}
