//! Whether this job may use the run folder.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use tempfile::TempDir;
use trainer_base::Limits;
use trainer_base::watch::blocking;
use trainer_store::{EventLog, RunFolder, RunView, Status, StoreError, Summary};

use crate::cli::Train;
use crate::config::Differences;
use crate::description::RunDescription;
use crate::refusal::Refusal;
use crate::setup::Resolved;

/// The right to a run folder. Nothing is made or changed until [`take`](Self::take).
pub struct Claim {
    path: PathBuf,
    pub config: toml::Table,
    limits: Limits,
    overwrite: bool,
    folder: Option<RunFolder>,
    /// From the run that the folder holds.
    pub differences: Differences,
    /// As in the description of that run.
    pub fitted_micro_batch: Option<NonZeroUsize>,
}

impl Claim {
    /// A run that the folder holds keeps its default micro-batch, whatever the device is now.
    pub fn new(args: &Train, resolved: &mut Resolved) -> Result<Self, Refusal> {
        let (path, limits) = (args.out(), resolved.config.limits);
        let exists =
            blocking(format!("looking for {}", path.display()), limits.io, || path.exists());
        let mut fitted_micro_batch = None;
        if exists
            && !args.overwrite
            && let Some(bytes) = RunView::new(&path, &limits).description().map_err(refuse)?
        {
            fitted_micro_batch =
                RunDescription::decode(&bytes).ok().and_then(|it| it.fitted_micro_batch);
            let train = &mut resolved.config.train;
            let usual = train.batching().micro_batch;
            train.default_micro_batch = Some(fitted_micro_batch.map_or(usual, usize::from));
        }
        let config = resolved.stored_form()?;
        let (overwrite, differences) = (args.overwrite, Differences::default());
        let mut claim =
            Self { path, config, limits, overwrite, folder: None, differences, fitted_micro_batch };
        if exists {
            let (folder, mut inputs) = (claim.open()?, resolved.inputs());
            inputs.push(args.config.clone());
            if let Some(input) =
                folder.endangered(&inputs).map_err(refuse)?.filter(|_| args.overwrite)
            {
                let why = format!("it would remove {}, which this run reads", input.display());
                return Err(Refusal::new("--overwrite", why));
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
    pub fn finished(&self) -> Result<Option<Summary>, Refusal> {
        let Some(folder) = self.earlier() else { return Ok(None) };
        let summary = folder.summary().map_err(refuse)?;
        let Some(summary) = summary.filter(|summary| summary.status == Status::Finished) else {
            return Ok(None);
        };
        if folder.weights_hash().map_err(refuse)? != summary.weights_sha256 {
            return Err(self.refusal("it holds this run, but its weights are changed or missing"));
        }
        Ok(Some(summary))
    }

    pub fn refusal(&self, why: &str) -> Refusal {
        let advice = "pass --overwrite to replace it, or choose another --out";
        Refusal::new(format_args!("--out {}", self.path.display()), format_args!("{why}; {advice}"))
    }

    /// Someone who has just mended a plugin or the data should not be led to throw the work away.
    pub fn another_run(&self, why: &str, differences: &[String]) -> Refusal {
        let checkpoints = RunView::new(&self.path, &self.limits).checkpoints();
        let newest = checkpoints.list().ok().and_then(|entries| entries.into_iter().next());
        let advice = newest.map(|entry| {
            let weights = checkpoints.path(&entry).join("model.safetensors");
            format!(
                "To start from its weights, in another --out, set model.weights to {}",
                weights.display()
            )
        });
        self.refusal(why).with_lines(differences.iter().cloned().chain(advice))
    }

    /// Gives the run folder up for an empty one, which goes when the result is dropped.
    pub fn move_to_scratch(&mut self) -> Result<TempDir, Refusal> {
        let scratch = blocking("making a temporary folder", self.limits.io, TempDir::new);
        let scratch = scratch.map_err(|error| Refusal::new("--dry-run", error))?;
        (self.path, self.folder) = (scratch.path().into(), None);
        Ok(scratch)
    }

    pub fn take(mut self, description: &RunDescription) -> Result<(RunFolder, EventLog), Refusal> {
        let description = description.encode().map_err(|error| Refusal::new("--out", error))?;
        let folder = self.folder.take().map_or_else(|| self.open(), Ok)?;
        if self.overwrite {
            folder.clear().map_err(refuse)?;
        }
        let events = folder.begin(&self.config.to_string(), &description).map_err(refuse)?;
        Ok((folder, events))
    }

    fn open(&mut self) -> Result<RunFolder, Refusal> {
        let folder = RunFolder::open(&self.path, self.limits).map_err(refuse)?;
        let Some(file) = folder.occupied_by().map_err(refuse)?.filter(|_| !self.overwrite) else {
            return Ok(folder);
        };
        let Some(stored) = folder.config().map_err(refuse)?.and_then(|text| text.parse().ok())
        else {
            return Err(self.refusal(&format!("it holds a {file} that is of no run")));
        };
        self.differences = Differences::between(&stored, &self.config);
        match &self.differences.in_result[..] {
            [] => Ok(folder),
            some => Err(self.another_run("it holds another run", some)),
        }
    }
}

pub fn refuse(error: StoreError) -> Refusal {
    Refusal::new("--out", error)
}
