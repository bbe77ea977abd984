//! Whether this job may use the run folder, and the files that plugins have handed in for it.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use trainer_base::Limits;
use trainer_base::limits::{KEPT_FILES, Size};
use trainer_base::watch::{blocking, lock};
use trainer_sandbox::Keeper;
use trainer_store::{RunFolder, Status, StoreError, Summary};

use super::resolve::Resolved;
use crate::cli::Train;
use crate::config::{Refusal, differences};
use crate::protocol::KeptFile;

/// The right to a run folder. Nothing is made or changed until [`take`](Self::take).
pub struct Claim {
    path: PathBuf,
    config: toml::Table,
    limits: Limits,
    overwrite: bool,
    folder: Option<RunFolder>,
}

impl Claim {
    pub fn new(args: &Train, resolved: &Resolved) -> Result<Self, Refusal> {
        let (path, limits) = (args.out(), resolved.config.limits);
        let exists =
            blocking(format!("looking for {}", path.display()), limits.io, || path.exists());
        let config = resolved.stored_form()?;
        let mut claim = Self { path, config, limits, overwrite: args.overwrite, folder: None };
        if exists {
            let (folder, mut inputs) = (claim.open()?, resolved.granted());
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

    /// The summary of this very run, if the folder holds it finished.
    pub fn finished(&self) -> Result<Option<Summary>, Refusal> {
        let Some(folder) = self.folder.as_ref().filter(|_| !self.overwrite) else {
            return Ok(None);
        };
        let summary = folder.summary().map_err(refuse)?;
        let Some(summary) = summary.filter(|summary| summary.status == Status::Finished) else {
            return Ok(None);
        };
        if folder.weights_hash().map_err(refuse)? != summary.weights_sha256 {
            return Err(self.refusal("it holds this run, but its weights are changed or missing"));
        }
        Ok(Some(summary))
    }

    fn refusal(&self, why: &str) -> Refusal {
        let advice = "pass --overwrite to replace it, or choose another --out";
        Refusal::new(format_args!("--out {}", self.path.display()), format_args!("{why}; {advice}"))
    }

    pub fn take(mut self) -> Result<RunFolder, Refusal> {
        let folder = self.folder.take().map_or_else(|| self.open(), Ok)?;
        if self.overwrite {
            folder.clear().map_err(refuse)?;
        }
        folder.begin(&self.config.to_string()).map_err(refuse)?;
        Ok(folder)
    }

    fn open(&self) -> Result<RunFolder, Refusal> {
        let folder = RunFolder::open(&self.path, self.limits).map_err(refuse)?;
        let Some(file) = folder.occupied_by().map_err(refuse)?.filter(|_| !self.overwrite) else {
            return Ok(folder);
        };
        let Some(stored) = folder.config().map_err(refuse)?.and_then(|text| text.parse().ok())
        else {
            return Err(self.refusal(&format!("it holds a {file} that is of no run")));
        };
        match differences(&stored, &self.config) {
            none if none.is_empty() => Ok(folder),
            some => Err(self.refusal("it holds another run").with_lines(some)),
        }
    }
}

fn refuse(error: StoreError) -> Refusal {
    Refusal::new("--out", error)
}

/// Files from the supervisor's own plugins. They wait here, as some come before there is a folder.
#[derive(Default)]
pub struct KeptFiles(Mutex<Vec<KeptFile>>);

impl KeptFiles {
    pub fn keeper(self: &Arc<Self>, most: Size) -> Keeper {
        let this = self.clone();
        Arc::new(move |plugin: &str, name: &str, contents: Vec<u8>| {
            let mut waiting = lock(&this.0);
            waiting.retain(|file| file.plugin != plugin || file.name != name);
            let bytes =
                waiting.iter().map(|file| file.contents.len()).sum::<usize>() + contents.len();
            if bytes > most.bytes() || waiting.len() >= KEPT_FILES {
                return Err(format!("more than {most} or {KEPT_FILES} files (limits.kept_files)"));
            }
            waiting.push(KeptFile { plugin: plugin.into(), name: name.into(), contents });
            Ok(())
        })
    }

    pub fn take(&self) -> Vec<KeptFile> {
        std::mem::take(&mut lock(&self.0))
    }
}
