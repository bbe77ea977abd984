//! Whether this job may use the run folder.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use tempfile::TempDir;
use trainer_base::watch::blocking;
use trainer_base::{ConfigError, Limits};
use trainer_checkpoint::{
    DataFingerprints, EventLog, Lineage, Reach, RunDescription, RunFolder, RunView, Status,
    StoreError, Summary,
};
use trainer_config::{Change, Differences, GroupTable, is_of_evaluation};
use trainer_control::{Freeze, TRAINING_SET};
use trainer_executor::DATA_KEYS;
use trainer_setup::Resolved;
use trainer_setup::identity::{Identity, data_changes};
use trainer_telemetry::Record;

use crate::args::TrainArgs;
use crate::digest_log::DigestLog;

/// The right to a run folder. Nothing is made or changed until [`take`](Self::take).
pub struct FolderClaim {
    path: PathBuf,
    pub config: toml::Table,
    limits: Limits,
    overwrite: bool,
    folder: Option<RunFolder>,
    /// From the run that the folder holds.
    pub differences: Differences,
    pub former_freezes: Vec<Freeze>,
    /// The step of that run's newest checkpoint. At 0 there is nothing to resume from.
    pub saved_step: u64,
    reach: Option<Reach>,
    /// Whether it has finished, or an evaluation has affected it.
    pub has_evaluated: bool,
    /// As in the description of that run.
    pub fitted_micro_batch: Option<NonZeroUsize>,
    pub lineage: Option<Lineage>,
}

impl FolderClaim {
    /// A run that the folder holds keeps its default micro-batch, whatever the device is now.
    pub fn new(args: &TrainArgs, resolved: &mut Resolved) -> Result<Self, ConfigError> {
        let (path, limits) = (args.out(), resolved.config.limits);
        let exists =
            blocking(format!("looking for {}", path.display()), limits.io, || path.exists());
        let (mut fitted_micro_batch, mut lineage) = (None, None);
        if exists
            && !args.overwrite
            && let Some(bytes) = RunView::new(&path, &limits).description().map_err(refuse)?
        {
            let described = RunDescription::decode(&bytes).ok();
            described.iter().for_each(|it| resolved.keep_classes(&it.dataset));
            (fitted_micro_batch, lineage) =
                described.map(|it| (it.fitted_micro_batch, it.parent)).unwrap_or_default();
            let train = &mut resolved.config.train;
            let usual = train.batching().micro_batch;
            train.default_micro_batch = Some(fitted_micro_batch.map_or(usual, usize::from));
        }
        let config = resolved.stored_form()?;
        let mut claim = Self {
            path,
            config,
            limits,
            overwrite: args.overwrite,
            folder: None,
            differences: Differences::default(),
            former_freezes: Vec::new(),
            saved_step: 0,
            reach: None,
            has_evaluated: false,
            fitted_micro_batch,
            lineage,
        };
        if exists {
            let (folder, mut inputs) = (claim.open()?, resolved.inputs());
            inputs.push(args.config().into());
            if let Some(input) =
                folder.endangered(&inputs).map_err(refuse)?.filter(|_| args.overwrite)
            {
                let why = format!("it would remove {}, which this run reads", input.display());
                return Err(ConfigError::new("--overwrite", why));
            }
            claim.folder = Some(folder);
        }
        Ok(claim)
    }

    /// The folder, if it may hold an earlier part of this run.
    pub fn earlier(&self) -> Option<&RunView> {
        self.folder.as_deref().filter(|_| !self.overwrite)
    }

    /// The summary of this run, if the folder holds it finished, at this length or another.
    pub fn finished(&self) -> Result<Option<Summary>, ConfigError> {
        let Some(folder) = self.earlier() else { return Ok(None) };
        let summary = folder.summary().map_err(refuse)?;
        let Some(summary) = summary.filter(|summary| summary.status == Status::Finished) else {
            return Ok(None);
        };
        if folder.weights_hash().map_err(refuse)? != summary.weights_sha256 {
            return Err(self.error("it holds this run, but its weights are changed or missing"));
        }
        Ok(Some(summary))
    }

    /// What the folder's run has read, once that is found to be unchanged.
    pub fn identity(&self, resolved: &Resolved, is_over: bool) -> Result<Identity, ConfigError> {
        let Some(folder) = self.earlier().filter(|_| is_over || self.saved_step > 0) else {
            return Ok(Identity::default());
        };
        let last_step = if is_over { u64::MAX } else { self.saved_step };
        let mut identity = Identity::read(folder, last_step).map_err(refuse)?;
        let Differences { in_paths, in_rates, .. } = &self.differences;
        if !identity.is_recorded && !in_paths.is_empty() {
            return Err(self.another_run("it holds another run", &Change::phrases(in_paths)));
        }
        if resolved.config.data.train.rescan {
            identity.hold_index(folder).map_err(refuse)?;
            if is_over || self.reach.as_ref().is_some_and(|reach| reach.is_at_epoch_end) {
                identity.forget(|table| table == DATA_KEYS[TRAINING_SET]);
            }
        }
        identity.forget(|table| !self.has_evaluated && is_of_evaluation(table));
        identity.forget(|table| !in_rates.is_empty() && table == "scheduler");
        self.unless_changed(identity.verify(&resolved.places(), self.limits.io)).map(|()| identity)
    }

    /// Checks the datasets' indexes against the newest checkpoint's.
    pub fn check_data(
        &self,
        resolved: &Resolved,
        found: &DataFingerprints,
    ) -> Result<(), ConfigError> {
        let mut stored =
            self.reach.iter().flat_map(|it| it.data.clone()).collect::<DataFingerprints>();
        // A rescanned set resumes from the checkpoint's own index.
        stored.retain(|key, _| match is_of_evaluation(key) {
            true => self.has_evaluated,
            false => !resolved.config.data.train.rescan,
        });
        self.unless_changed(data_changes(&stored, found))
    }

    fn unless_changed(&self, changes: Vec<String>) -> Result<(), ConfigError> {
        if changes.is_empty() {
            return Ok(());
        }
        let lines = [changes, Change::phrases(&self.differences.in_paths)].concat();
        Err(self.another_run("it holds a run on other data", &lines))
    }

    pub fn error(&self, why: &str) -> ConfigError {
        let advice = "pass --overwrite to replace it, or choose another --out";
        ConfigError::new(
            format_args!("--out {}", self.path.display()),
            format_args!("{why}; {advice}"),
        )
    }

    /// Someone who has just fixed a plugin or the data should not be led to throw the work away.
    pub fn another_run(&self, why: &str, differences: &[String]) -> ConfigError {
        let checkpoints = RunView::new(&self.path, &self.limits).checkpoints();
        let newest = checkpoints.list().ok().and_then(|entries| entries.into_iter().next());
        let advice = newest.map(|entry| {
            let weights = checkpoints.path(&entry).join("model.safetensors");
            let (run, weights) = (self.path.display(), weights.display());
            format!(
                "To go on from it in another --out, pass --from {run}; or for its weights alone, \
                 set model.weights to {weights}"
            )
        });
        self.error(why).with_lines(differences.iter().cloned().chain(advice))
    }

    /// Switches to an empty temporary folder, which is removed when the result is dropped.
    pub fn move_to_scratch(&mut self) -> Result<TempDir, ConfigError> {
        let scratch = blocking("making a temporary folder", self.limits.io, TempDir::new);
        let scratch = scratch.map_err(|error| ConfigError::new("--dry-run", error))?;
        (self.path, self.folder) = (scratch.path().into(), None);
        Ok(scratch)
    }

    pub fn take(
        mut self,
        description: &RunDescription,
        identity: Identity,
    ) -> Result<(RunFolder, EventLog, DigestLog), ConfigError> {
        let description = description.encode().map_err(|error| ConfigError::new("--out", error))?;
        let folder = self.folder.take().map_or_else(|| self.open(), Ok)?;
        if self.overwrite {
            folder.clear().map_err(refuse)?;
        } else if self.saved_step == 0 {
            folder.clear_checkpoints().map_err(refuse)?;
        }
        let events = folder
            .begin(&self.config.to_string(), &description, Record::fault_number)
            .map_err(refuse)?;
        let digest_log = DigestLog::open(&folder, identity).map_err(refuse)?;
        Ok((folder, events, digest_log))
    }

    fn open(&mut self) -> Result<RunFolder, ConfigError> {
        let folder = RunFolder::open(&self.path, self.limits).map_err(refuse)?;
        let Some(file) = folder.occupied_by().map_err(refuse)?.filter(|_| !self.overwrite) else {
            return Ok(folder);
        };
        let Some(stored) = folder.config().map_err(refuse)?.and_then(|text| text.parse().ok())
        else {
            return Err(self.error(&format!("it holds a {file} that belongs to no run")));
        };
        self.differences = Differences::between(&stored, &self.config);
        self.former_freezes = freezes(&stored);
        let (checkpoints, summary) = (folder.checkpoints(), folder.summary().map_err(refuse)?);
        self.saved_step = checkpoints.list().map_err(refuse)?.first().map_or(0, |it| it.step);
        self.reach = checkpoints.newest_reach().map_err(refuse)?.filter(|it| it.step > 0);
        let is_finished = summary.as_ref().is_some_and(|it| it.status == Status::Finished);
        self.has_evaluated = is_finished || self.reach.as_ref().is_some_and(|it| it.has_evaluated);

        let took_no_step =
            !is_finished && summary.is_some_and(|it| it.steps + self.saved_step == 0);
        let Differences { in_result, in_evaluation, .. } = &self.differences;
        let is_other = !in_result.is_empty() || self.has_evaluated && !in_evaluation.is_empty();
        match is_other && !took_no_step {
            true => Err(self.with_other_settings()),
            false => Ok(folder),
        }
    }

    pub fn with_other_settings(&self) -> ConfigError {
        let mut lines = Change::phrases(
            self.differences.in_settings().iter().chain(&self.differences.in_paths),
        );
        let copies = RunView::new(&self.path, &self.limits).plugin_copies();
        if self.differences.has_rebuilt_plugin && copies.exists() {
            let copies = copies.display();
            lines.push(format!("To resume it with its own plugins, pass --plugins {copies}"));
        }
        self.another_run("it holds another run", &lines)
    }
}

fn freezes(config: &toml::Table) -> Vec<Freeze> {
    let groups: Option<Vec<GroupTable>> =
        config.get("optimizer").and_then(|it| it.get("groups")?.clone().try_into().ok());
    groups.iter().flatten().map(GroupTable::freeze).collect()
}

pub fn refuse(error: StoreError) -> ConfigError {
    ConfigError::new("--out", error)
}
