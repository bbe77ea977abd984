//! The checkpoints folder: their names, and writing and removing them atomically.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use trainer_base::ConfigError;
use trainer_base::limits::Time;
use trainer_graph::StateLayout;

use crate::checkpoint::{Checkpoint, FROZEN, INDEX, Reach, SUMS, Saved, WEIGHTS, sum_line};
use crate::disk::{Disk, Result, Unusable, hidden, pieces_of};
use crate::tensor_files::{WeightFiles, WriteState};
use crate::tensors::Contents;

/// Checkpoints that replace one another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series(String);

impl Series {
    pub fn latest() -> Self {
        Self(String::new())
    }

    pub fn best(metric: &str) -> Self {
        let is_plain = |c: char| c.is_alphanumeric() || "_.-@".contains(c);
        let spelt =
            |c: char| if is_plain(c) { c.to_string() } else { format!("%{:x}", u32::from(c)) };
        Self(format!("best-{}-", metric.chars().map(spelt).collect::<String>()))
    }

    pub fn fault() -> Self {
        Self("fault-".into())
    }

    fn is_best(&self) -> bool {
        self.0.starts_with("best-")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub series: Series,
    pub step: u64,
}

impl Entry {
    pub fn name(&self) -> String {
        format!("{}step-{:08}", self.series.0, self.step)
    }

    fn parse(name: &str) -> Option<Self> {
        let (series, step) = name.rsplit_once("step-")?;
        let entry = Self { series: Series(series.into()), step: step.parse().ok()? };
        let is_ours = matches!(series, "" | "fault-") || series.starts_with("best-");
        (is_ours && entry.name() == name).then_some(entry)
    }
}

/// If `weights` are a checkpoint's that lack its frozen tensors, the file that has those.
pub fn frozen_beside(
    weights: &Path,
    limit: Time,
) -> std::result::Result<Option<PathBuf>, Unusable> {
    let disk = Disk { limit, owner: None };
    let real = disk.attempt("read", weights, || Ok(weights.canonicalize().ok()))?;
    let folder = real.as_deref().filter(|it| it.ends_with(WEIGHTS)).and_then(Path::parent);
    let frozen = folder.map(|it| Saved { disk, folder: it.into() }.frozen()).transpose()?.flatten();
    let Some(file) = frozen else { return Ok(None) };
    let path = file.path.clone();
    let why = format!(
        "its frozen tensors are in its run's {FROZEN}, and {} is not that file",
        path.display()
    );
    WeightFiles(vec![file]).if_intact()?.map(|_| Some(path)).ok_or(Unusable::Damaged(why))
}

pub struct Checkpoints {
    folder: PathBuf,
    disk: Disk,
}

impl Checkpoints {
    pub(crate) fn new(folder: PathBuf, disk: Disk) -> Self {
        Self { folder, disk }
    }

    pub fn path(&self, entry: &Entry) -> PathBuf {
        self.folder.join(entry.name())
    }

    /// The newest first.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let names = self.disk.list(&self.folder)?;
        let mut entries: Vec<_> = names.iter().filter_map(|name| Entry::parse(name)).collect();
        entries.sort_by_key(|entry| (Reverse(entry.step), entry.series.clone()));
        Ok(entries)
    }

    /// Those that `which` names, the newest first: `last`, `best`, `best-METRIC`, a step, a name or
    /// a path. `best` is the run's `checkpoint.best`.
    pub fn named(
        &self,
        which: &str,
        best: &[String],
    ) -> std::result::Result<Vec<Entry>, ConfigError> {
        let refuse = |why: &dyn std::fmt::Display| ConfigError::new(self.run().display(), why);
        let series = match which {
            "best" => Some(Series::best(best.first().ok_or_else(|| {
                let advice = r#"train with checkpoint.best = ["loss"], or another metric"#;
                refuse(&format_args!("it kept no best checkpoint; {advice}"))
            })?)),
            other => other.strip_prefix("best-").map(Series::best),
        };
        let real = |path: &Path| which.contains('/').then(|| path.canonicalize().ok())?;
        let is_wanted = |entry: &Entry| {
            // The latest state of a killed run may be in a checkpoint of any series.
            which == "last"
                || series.as_ref() == Some(&entry.series)
                || which.parse() == Ok(entry.step)
                || which == entry.name()
                || real(which.as_ref()).is_some_and(|it| real(&self.path(entry)) == Some(it))
        };
        Ok(self.list().map_err(|error| refuse(&error))?.into_iter().filter(is_wanted).collect())
    }

    /// The error for a `which` that names no intact checkpoint.
    pub fn lacking(&self, which: &str) -> ConfigError {
        let known = self
            .list()
            .unwrap_or_default()
            .into_iter()
            .map(|entry| format!("there is {}", entry.name()));
        let why = format_args!("it has no intact checkpoint `{which}`");
        ConfigError::new(self.run().display(), why).with_lines(known.take(20))
    }

    fn run(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    fn saved(&self, entry: &Entry) -> Saved {
        Saved { disk: self.disk.clone(), folder: self.path(entry) }
    }

    /// The state goes to `write`. After an error, some of it may have.
    pub fn read(
        &self,
        entry: &Entry,
        state_layout: &StateLayout,
        write: WriteState,
    ) -> std::result::Result<Checkpoint, Unusable> {
        self.saved(entry).decode(entry.step, state_layout, write)
    }

    /// From the newest checkpoint that is readable. A run that has a best checkpoint has evaluated.
    pub fn newest_reach(&self) -> Result<Option<Reach>> {
        let entries = self.list()?;
        let reach = |entry| self.saved(entry).reach();
        let newest = entries.iter().find_map(|entry| reach(entry).transpose()).transpose()?;
        let has_best = entries.iter().any(|entry| entry.series.is_best());
        Ok(newest.map(|it| Reach { has_evaluated: it.has_evaluated || has_best, ..it }))
    }

    /// The newest intact index that one of them holds.
    pub fn newest_index(&self) -> Result<Option<Vec<u8>>> {
        self.list()?
            .iter()
            .find_map(|entry| self.saved(entry).whole_file(INDEX).transpose())
            .transpose()
    }

    /// Its weights, unless they are damaged.
    pub fn weights(&self, entry: &Entry) -> Result<Option<WeightFiles>> {
        self.saved(entry).weights()
    }

    /// Older ones of the series are removed only once this one is on disk, leaving `keep`.
    pub fn write(&self, entry: &Entry, files: &[(&str, Contents)], keep: usize) -> Result<()> {
        let (path, disk) = (self.path(entry), &self.disk);
        let partial = hidden(&path, "partial");
        let write = || {
            disk.create_folder(&self.folder)?;
            self.sweep()?;
            disk.create_folder(&partial)?;
            let mut sums = String::new();
            for (name, contents) in files {
                let hash = disk.write(&partial.join(name), &path.join(name), contents.pieces())?;
                sums += &(sum_line(name, &hash) + "\n");
            }
            disk.write(&partial.join(SUMS), &path.join(SUMS), pieces_of(sums.as_bytes()))?;
            disk.sync_folder(&partial)?;
            if self.list()?.contains(entry) {
                disk.rename(&path, &hidden(&path, "old"))?;
            }
            disk.rename(&partial, &path)?;
            self.folder.parent().map_or(Ok(()), |run| disk.sync_folder(run))
        };
        write().inspect_err(|_| _ = disk.remove(&partial))?;

        let is_older = |other: &Entry| other.series == entry.series && other.step <= entry.step;
        let mut series: Vec<_> = self.list()?.into_iter().filter(is_older).collect();
        // The first non-finite step is the most informative, so it is kept.
        series.pop_if(|_| entry.series == Series::fault());
        for old in series.iter().skip(keep).map(|old| self.path(old)) {
            disk.rename(&old, &hidden(&old, "old"))?;
        }
        self.sweep()
    }

    /// Removes what is half written or half removed.
    fn sweep(&self) -> Result<()> {
        let is_litter = |name: &String| {
            let parts = name.strip_prefix('.').and_then(|name| name.rsplit_once('.'));
            parts.is_some_and(|(name, state)| {
                matches!(state, "partial" | "old") && Entry::parse(name).is_some()
            })
        };
        let mut litter = self.disk.list(&self.folder)?.into_iter().filter(is_litter);
        litter.try_for_each(|name| self.disk.remove(&self.folder.join(name)))
    }
}
