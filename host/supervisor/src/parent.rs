//! `--from`: a run that goes on from another's checkpoint, with changes.

use std::path::{Path, absolute};
use std::sync::Arc;

use trainer_base::text::printable;
use trainer_base::{ConfigError, Fault, Limits};
use trainer_checkpoint::{CONFIG, Checkpoint, Entry, Lineage, RunView, Unusable};
use trainer_config::{Change, Config, Differences, Source, anchored};
use trainer_control::{ControlPlugins, EVALUATION_SET};
use trainer_executor::state::HostState;
use trainer_setup::identity::{Identity, data_changes};
use trainer_setup::preflight::Run;
use trainer_setup::{Resolved, empty_state};

use crate::args::TrainArgs;
use crate::control_plugins::SupervisorPlugins;
use crate::resume::{ResumePoint, save_policy, skip_removed, warn_of_rounding};

const BY_WEIGHTS: &str = "To start from its weights alone, leave out --from, and set \
                          model.weights to a checkpoint's folder.";

/// With `--from` and no `--config`, it is that run's, as are the folders of plugins.
pub fn load_config(args: &mut TrainArgs) -> Result<(Source, Config), ConfigError> {
    let Some(from) = &args.from else { return Source::load(args.config(), &args.set) };
    let from = absolute(from).map_err(|error| ConfigError::new("--from", error))?;
    // A checkpoint's own folder names both. A run may be in a folder called `checkpoints` too.
    let is_run = |folder: &Path| folder.join(CONFIG).exists();
    let owner = from.parent().filter(|it| it.ends_with("checkpoints")).and_then(Path::parent);
    let (run, named) = match owner.filter(|&run| is_run(run) && !is_run(&from)) {
        Some(run) => (run, from.file_name().map(|it| it.to_string_lossy().into_owned())),
        None => (&*from, None),
    };
    if let (Some(named), Some(which)) = (&named, &args.checkpoint)
        && named != which
    {
        let why = format!(
            "--from names the checkpoint {named} already; leave out --checkpoint, or pass --from {}",
            run.display()
        );
        return Err(ConfigError::new(format_args!("--checkpoint {which}"), why));
    }
    let is_stored = args.config.is_none();
    let loaded = Source::load(args.config.get_or_insert_with(|| run.join(CONFIG)), &args.set);
    // Such a key is the cause, if it makes others wrong.
    let obstacles = args.set.iter().filter_map(|set| {
        let why = obstacle(set.split_once('=')?.0.trim())?;
        Some(format!("{set}: {why}"))
    });
    let (mut source, mut config) = loaded.map_err(|error| error.with_lines(obstacles))?;
    if let Some(described) = RunView::new(run, &Limits::default()).described().filter(|_| is_stored)
    {
        source.base = described.origin.base;
        if let (Some(spelt), Some(toml::Value::String(path))) =
            (described.train_path, config.data.train.options.get_mut("path"))
            && anchored(&source.base, &spelt) == Path::new(path)
        {
            *path = spelt;
        }
        match args.plugins.is_empty() {
            true => {
                args.plugins =
                    described.origin.plugins.into_iter().filter(|it| it.exists()).collect()
            }
            // The plugins that are named here may be fixed ones.
            false => config.visit_plugins(|_, _, table| {
                table.sha256 = None;
                Ok(())
            })?,
        }
    }
    let checkpoint = named.or(args.checkpoint.clone()).unwrap_or_else(|| "last".into());
    config.from = Some(trainer_config::Parent { run: run.to_string_lossy().into(), checkpoint });
    Ok((source, config))
}

/// Whether `key` is `table`, or one of its keys.
fn is_within(key: &str, table: &str) -> bool {
    key.strip_prefix(table).is_some_and(|it| it.is_empty() || it.starts_with('.'))
}

/// Why a change to `key` can never carry over. What the checkpoint's tensors cannot serve is found
/// when they are loaded.
fn obstacle(key: &str) -> Option<&'static str> {
    let is_under = |table: &str| is_within(key, table);
    Some(match key {
        _ if ["model.plugin", "model.weights", "model.lora"].into_iter().any(is_under) => {
            "the checkpoint has the model"
        }
        _ if is_under("optimizer") && key.ends_with(".kind") => {
            "the optimizer's state is that of its algorithm"
        }
        "sampler.plugin" => "the position is in the sampler's order",
        "data.eval.holdout" => "samples would change sides",
        "data.train.sha256" | "data.train.read" => return None,
        _ if is_under("data.train") && !is_under("data.train.transforms") => {
            "the position is in the training set"
        }
        _ => return None,
    })
}

/// A key that the order of an epoch's samples depends on.
fn is_of_order(key: &str) -> bool {
    ["seed", "train.batch", "sampler"].iter().any(|table| is_within(key, table))
}

pub struct Parent {
    folder: RunView,
    which: String,
    /// Those that `which` names, the newest first.
    entries: Vec<Entry>,
    changes: Vec<Change>,
    micro_batch: Option<usize>,
    differences: Differences,
}

impl Parent {
    /// `config` is the new run's, as it will be stored.
    pub fn open(
        resolved: &mut Resolved,
        config: &toml::Table,
        out: &Path,
    ) -> Result<Option<Self>, ConfigError> {
        let Some(Ok(trainer_config::Parent { run, checkpoint: which })) =
            config.get("from").cloned().map(toml::Value::try_into)
        else {
            return Ok(None);
        };
        let folder = RunView::new(run.as_ref(), &resolved.config.limits);
        if out.canonicalize().is_ok_and(|it| it == folder.path()) {
            return Err(ConfigError::new(
                "--out",
                "it is the folder of --from; the new run needs its own",
            ));
        }
        let stored = folder
            .config()
            .map_err(|error| ConfigError::new("--from", error))?
            .and_then(|it| it.parse().ok());
        let mut stored: toml::Table = stored.ok_or_else(|| {
            ConfigError::new(format_args!("--from {run}"), "it is not a run folder")
        })?;
        stored.insert("from".into(), config["from"].clone());
        let best: Option<Vec<String>> =
            stored.get("checkpoint").and_then(|it| it.get("best")?.clone().try_into().ok());
        let entries = folder.checkpoints().named(&which, &best.unwrap_or_default())?;
        let differences = Differences::between(&stored, config);
        let micro_batch: Option<usize> =
            stored.get("train").and_then(|it| it.get("micro_batch")?.clone().try_into().ok());
        let changes = differences.in_settings();
        let mut this = Self { folder, which, entries, changes, micro_batch, differences };

        let has_holdout = resolved.config.data.holdout().is_some();
        let obstacles = Vec::from_iter(this.changes.iter().filter_map(|Change { key, phrase }| {
            let moves_holdout = (has_holdout && key == "seed").then_some("it decides the holdout");
            Some(format!("{phrase}: {}", obstacle(key).or(moves_holdout)?))
        }));
        if this.entries.is_empty() {
            return Err(this.folder.checkpoints().lacking(&this.which));
        } else if !obstacles.is_empty() {
            return Err(this.refuse(
                "these changes cannot carry over",
                obstacles.into_iter().chain([BY_WEIGHTS.into()]),
            ));
        }
        this.folder.described().inspect(|it| resolved.keep_classes(&it.dataset));
        resolved.go_on_in(&this.folder);
        this.add_changed_files(resolved)?;
        if let Some(preparation) = resolved
            .preparation
            .get_mut()
            .filter(|_| this.changes.iter().any(|it| it.key.starts_with("data.")))
        {
            preparation.holdout_transforms.clear();
        }
        Ok(Some(this))
    }

    /// Files count by their contents, so a new path alone is no change. The model's and the
    /// training set's may not change at all, which [`identity`](Self::identity) checks.
    fn add_changed_files(&mut self, resolved: &Resolved) -> Result<(), ConfigError> {
        let is_fixed = |table: &str| table == "model" || table == "data.train";
        let mut identity = Identity::read(&self.folder, u64::MAX)
            .map_err(|error| ConfigError::new("--from", error))?;
        identity.forget(is_fixed);
        let is_recorded = identity.is_recorded;
        let changed = identity.changed_tables(&resolved.places(), resolved.config.limits.io);
        let paths = self.differences.in_paths.iter().filter(|change| {
            let table = change.key.rsplit_once('.').map_or("", |(table, _)| table);
            let is_unknown = !is_recorded && !is_fixed(table) && obstacle(&change.key).is_none();
            is_unknown || changed.contains_key(table)
        });
        self.changes.extend(paths.cloned());
        self.changes.extend(changed.into_iter().map(|(key, phrase)| Change { key, phrase }));
        Ok(())
    }

    /// A phrase for each change that may give an epoch's samples another order.
    fn reordering(&self, resolved: &Resolved) -> Vec<String> {
        let mut phrases = Change::phrases(self.changes.iter().filter(|it| is_of_order(&it.key)));
        // No standard sampler reads the sizes of micro-batches. The size may have been fitted to
        // the GPU since the configs were compared.
        let now = resolved.config.train.batching().micro_batch;
        if let Some(was) = self.micro_batch
            && was != now
            && !resolved.config.sampler.built_in
        {
            phrases.push(format!(
                "train.micro_batch was {was}, and is now {now}, which the sampler can read"
            ));
        }
        phrases
    }

    fn refuse(&self, why: &str, lines: impl IntoIterator<Item = String>) -> ConfigError {
        ConfigError::new(format_args!("--from {}", self.folder.path().display()), why)
            .with_lines(lines)
    }

    /// What that run had read of the training set and the model, once that is found to be
    /// unchanged.
    pub fn identity(&self, resolved: &Resolved) -> Result<Identity, ConfigError> {
        let unread = |error| ConfigError::new("--from", error);
        let mut identity = Identity::read(&self.folder, self.entries[0].step).map_err(unread)?;
        let is_rescanned = resolved.config.data.train.rescan;
        if is_rescanned {
            identity.hold_index(&self.folder).map_err(unread)?;
        }
        identity.forget(|table| table != "model" && (table != "data.train" || is_rescanned));
        let changes = identity.verify(&resolved.places(), resolved.config.limits.io);
        self.unless_changed(changes).map(|()| identity)
    }

    fn unless_changed(&self, changes: Vec<String>) -> Result<(), ConfigError> {
        if changes.is_empty() {
            return Ok(());
        }
        let lines = [changes, Change::phrases(&self.differences.in_paths), vec![BY_WEIGHTS.into()]];
        Err(self.refuse("that run was on other data", lines.concat()))
    }

    /// `removed` are failed samples that have since been removed from the data.
    pub fn resume_point(
        &self,
        resolved: &Resolved,
        run: &Run,
        removed: &[(usize, u64)],
        lineage: &mut Option<Lineage>,
    ) -> Result<ResumePoint, ConfigError> {
        let state = empty_state(&run.state_layout, &run.run_spec.limits)?;
        let (entry, mut checkpoint) = self.read(run, &state)?;
        // Only its length shows added files. Its index will not do, since that holds paths as spelt.
        let mut changes = self.changes.clone();
        if let [Some(was), Some(now)] =
            [&checkpoint.data, &run.data].map(|data| Some(data.get("data.eval")?.samples))
            && was != now
        {
            let phrase = format!("data.eval had {was} samples, and now has {now}");
            changes.push(Change { key: "data.eval".into(), phrase });
        }
        let phrases = Change::phrases(&changes);
        checkpoint.data.retain(|key, _| key == "data.train" && !resolved.config.data.train.rescan);
        self.unless_changed(data_changes(&checkpoint.data, &run.data))?;
        warn_of_rounding(&checkpoint, run);

        let (mut train_state, step) = (checkpoint.train_state, entry.step);
        let cursor = &mut train_state.cursor;
        cursor.length = resolved.config.train.length();
        let reordering = self.reordering(resolved);
        if !cursor.is_at_epoch_end() && !reordering.is_empty() {
            let why = format!("step {step} is within an epoch, whose order these would change");
            return Err(self.refuse(&why, reordering));
        } else if !cursor.lies_within(cursor.length) || cursor.is_at_end() && !changes.is_empty() {
            let why = format!(
                "no step is left after step {step}; raise train.epochs or train.max_steps, or choose an earlier --checkpoint"
            );
            return Err(self.refuse(&why, phrases));
        }

        // Whatever fails here is refused, so retries are not reported.
        let mut plugins = SupervisorPlugins::new(resolved, run, drop);
        let refuse = |fault: Fault| {
            resolved.refuse(fault.plugin_kind.as_deref().unwrap_or("sampler"), &fault)
        };
        if !self.differences.in_rates.is_empty() {
            cursor.plugins.scheduler = plugins.states().map_err(refuse)?.scheduler;
        }
        plugins.try_states(&cursor.plugins).map_err(refuse)?;
        // Early stopping gives other settings a chance of their own.
        if !changes.is_empty() {
            train_state.history.evaluations.clear();
        }
        if changes.iter().any(|it| is_within(&it.key, "data.eval")) {
            Arc::make_mut(&mut train_state.skipped_samples).forget(EVALUATION_SET);
        }
        skip_removed(&mut train_state, run, removed);

        let path = self.folder.checkpoints().path(entry);
        phrases.iter().for_each(|phrase| tracing::info!("{}", printable(phrase)));
        *lineage =
            Some(Lineage { checkpoint: path.to_string_lossy().into(), step, changes: phrases });
        Ok(ResumePoint {
            train_state,
            state,
            frozen_sha256: None,
            saves: save_policy(resolved),
            resumed_from: Some(path),
        })
    }

    fn read(&self, run: &Run, state: &HostState) -> Result<(&Entry, Checkpoint), ConfigError> {
        let checkpoints = self.folder.checkpoints();
        for entry in &self.entries {
            match checkpoints
                .read(entry, &run.state_layout, &|buffer, bytes| state.write(buffer, bytes))
            {
                Ok(checkpoint) => return Ok((entry, checkpoint)),
                Err(Unusable::Damaged(why)) => tracing::warn!(
                    "checkpoint {} is damaged, and is ignored: {why}",
                    printable(&entry.name())
                ),
                Err(Unusable::Unfit(why)) => {
                    let lines = [why]
                        .into_iter()
                        .chain(Change::phrases(&self.differences.in_result))
                        .chain([BY_WEIGHTS.into()]);
                    return Err(self.refuse("its checkpoint does not fit these settings", lines));
                }
                Err(Unusable::Unread(error)) => return Err(ConfigError::new("--from", error)),
            }
        }
        Err(checkpoints.lacking(&self.which))
    }
}
