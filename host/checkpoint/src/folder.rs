//! The run folder's files: read by anyone, written by the job that owns it.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use trainer_base::limits::{KEPT_FILES, REPLAYS};
use trainer_base::{Limits, lock, wall_clock};

use crate::appender::Appender;
use crate::checkpoint::{FROZEN, WEIGHTS};
use crate::checkpoints::Checkpoints;
use crate::description::RunDescription;
use crate::disk::{Disk, Result, StoreError};
use crate::event_log::{EventLog, FaultNumber, TailReader};
use crate::owner::Owner;
use crate::summary::Summary;
use crate::tensor_files::{TensorFile, WeightFiles};
use crate::tensors::{Contents, Floats, ReadState};
use trainer_graph::{StateLayout, StoredTypes};

pub const CONFIG: &str = "config.toml";
const EVENTS: &str = "events.jsonl";
const SUMMARY: &str = "summary.json";
const STATUS: &str = "status.json";
const CHECKPOINTS: &str = "checkpoints";
const FAULTS: &str = "faults";
const KEPT: &str = "kept";
const PLUGINS: &str = "plugin-copies";
const DESCRIPTION: &str = "description.json";
const DIGESTS: &str = "digests.bin";
const REPORT: &str = "report.html";
const BOARDS: &str = "tensorboard";
const TRACE: &str = "trace.json";
/// In the order of removal. The config goes last: it says whose the others are.
const OURS: [&str; 15] = [
    SUMMARY,
    STATUS,
    REPORT,
    BOARDS,
    TRACE,
    WEIGHTS,
    CHECKPOINTS,
    FROZEN,
    FAULTS,
    EVENTS,
    KEPT,
    PLUGINS,
    DIGESTS,
    DESCRIPTION,
    CONFIG,
];

/// A run folder, as anyone may read it while a job runs there.
pub struct RunView {
    path: PathBuf,
    disk: Disk,
}

impl RunView {
    pub fn new(path: &Path, limits: &Limits) -> Self {
        Self { path: path.to_owned(), disk: Disk { limit: limits.io, owner: None } }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn config(&self) -> Result<Option<String>> {
        let bytes = self.disk.read(&self.path.join(CONFIG))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// The summary, if there is an intact one.
    pub fn summary(&self) -> Result<Option<Summary>> {
        let bytes = self.disk.read(&self.path.join(SUMMARY))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub fn description(&self) -> Result<Option<Vec<u8>>> {
        self.disk.read(&self.path.join(DESCRIPTION))
    }

    /// The description, if there is an intact one.
    pub fn described(&self) -> Option<RunDescription> {
        RunDescription::decode(&self.description().ok()??).ok()
    }

    /// Where a plugin's files are kept.
    pub fn kept_by(&self, plugin: &str) -> PathBuf {
        self.path.join(KEPT).join(plugin)
    }

    pub fn plugin_copies(&self) -> PathBuf {
        self.path.join(PLUGINS)
    }

    fn plugin_path(&self, name: &str) -> PathBuf {
        self.plugin_copies().join(format!("{name}.wasm"))
    }

    /// The copy of one of the user's plugins, and its SHA-256, if it can be read.
    pub fn plugin_copy(&self, name: &str) -> Option<(PathBuf, String)> {
        let path = Some(self.plugin_path(name)).filter(|_| !name.contains('/'))?;
        self.disk.sha256(&path).ok()?.map(|hash| (path, hash))
    }

    pub fn digests(&self) -> Result<Option<Vec<u8>>> {
        self.disk.read(&self.path.join(DIGESTS))
    }

    /// Reads `events.jsonl` from its start, and on as it grows.
    pub fn follow_events(&self) -> Result<TailReader> {
        TailReader::open(self.path.join(EVENTS), self.disk.clone())
    }

    fn tensor_file(&self, name: &str, sha256: &str) -> TensorFile {
        TensorFile { disk: self.disk.clone(), path: self.path.join(name), sha256: sha256.into() }
    }

    /// The final weights, if they have this hash.
    pub fn weights(&self, sha256: &str) -> Result<Option<WeightFiles>> {
        WeightFiles(vec![self.tensor_file(WEIGHTS, sha256)]).if_intact()
    }

    /// What is wrong with a file that cannot say is found when it is loaded.
    pub fn frozen_types(&self) -> StoredTypes {
        self.tensor_file(FROZEN, "").stored_types().unwrap_or_default()
    }

    pub fn status(&self) -> Result<Option<Vec<u8>>> {
        self.disk.read(&self.path.join(STATUS))
    }

    /// Whether a job on this machine holds the folder. Trying its lock could turn a starting job
    /// away.
    pub fn is_held(&self) -> bool {
        let found = self.disk.attempt("read", &self.path, || self.path.metadata());
        let Ok(inode) = found.map(|found| format!(":{} ", found.ino())) else { return false };
        let locks = std::fs::read_to_string("/proc/locks").unwrap_or_default();
        locks.lines().any(|line| line.contains("FLOCK") && line.contains(&inode))
    }

    /// What it takes to replay a fault.
    pub fn replay_record(&self, number: u64) -> Result<Option<Vec<u8>>> {
        self.disk.read(&self.replay_record_path(number))
    }

    fn replay_record_path(&self, number: u64) -> PathBuf {
        self.path.join(FAULTS).join(format!("{number}.call"))
    }

    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints::new(self.path.join(CHECKPOINTS), self.disk.clone())
    }

    /// The SHA-256 of the weights, if they are there.
    pub fn weights_hash(&self) -> Result<Option<String>> {
        self.disk.sha256(&self.path.join(WEIGHTS))
    }
}

/// A run folder, held against other jobs for as long as this lives.
pub struct RunFolder {
    view: RunView,
    limits: Limits,
    owner: Arc<Owner>,
    kept_sizes: Mutex<HashMap<PathBuf, usize>>,
}

impl std::ops::Deref for RunFolder {
    type Target = RunView;

    fn deref(&self) -> &RunView {
        &self.view
    }
}

impl RunFolder {
    pub fn open(path: &Path, limits: Limits) -> Result<Self> {
        let mut view = RunView::new(path, &limits);
        view.disk.create_folder(path)?;
        let owner = view.disk.attempt("open", path, || Owner::open(path))?;
        let owner = Arc::new(owner.ok_or_else(|| StoreError::Busy(path.to_owned()))?);
        view.disk.owner = Some(owner.clone());
        Ok(Self { view, limits, owner, kept_sizes: Mutex::default() })
    }

    /// The name of a file that a run would write, if one is there already.
    pub fn occupied_by(&self) -> Result<Option<&'static str>> {
        let exists = |name: &&str| self.path.join(name).symlink_metadata().is_ok();
        self.disk.attempt("read", &self.path, || Ok(OURS.into_iter().find(exists)))
    }

    /// The first of `inputs` that [`clear`](Self::clear) would remove.
    pub fn endangered<'a>(&self, inputs: &'a [PathBuf]) -> Result<Option<&'a PathBuf>> {
        self.disk.attempt("read", &self.path, || {
            let folder = self.path.canonicalize()?;
            let is_ours =
                |real: PathBuf| OURS.iter().any(|name| real.starts_with(folder.join(name)));
            Ok(inputs.iter().find(|input| input.canonicalize().is_ok_and(is_ours)))
        })
    }

    fn take(&self) -> Result<()> {
        let is_taken = self.disk.attempt("write", &self.path, || self.owner.take())?;
        if is_taken { Ok(()) } else { Err(StoreError::Busy(self.path.clone())) }
    }

    /// Removes what a run writes, and nothing else.
    pub fn clear(&self) -> Result<()> {
        self.take()?;
        OURS.into_iter().try_for_each(|name| self.disk.remove(&self.path.join(name)))
    }

    /// For a run that starts again from its initial weights.
    pub fn clear_checkpoints(&self) -> Result<()> {
        self.take()?;
        let checkpoints = self.checkpoints();
        checkpoints.list()?.iter().try_for_each(|it| self.disk.remove(&checkpoints.path(it)))?;
        [FROZEN, DIGESTS].into_iter().try_for_each(|name| self.disk.remove(&self.path.join(name)))
    }

    /// Replaces `digests.bin`, unless there is nothing to keep of it, and opens it to add more.
    pub fn open_digests(&self, kept: Option<&[u8]>) -> Result<Appender> {
        let path = self.path.join(DIGESTS);
        kept.map_or_else(|| self.disk.remove(&path), |bytes| self.disk.replace(&path, bytes))?;
        Appender::open(path, self.disk.clone())
    }

    /// Marks the start of an attempt: an earlier summary no longer holds.
    pub fn begin(
        &self,
        config: &str,
        description: &[u8],
        fault_number: FaultNumber,
    ) -> Result<EventLog> {
        self.take()?;
        self.disk.remove(&self.path.join(SUMMARY))?;
        self.disk.replace(&self.path.join(CONFIG), config.as_bytes())?;
        self.disk.replace(&self.path.join(DESCRIPTION), description)?;
        EventLog::open(self.path.join(EVENTS), self.disk.clone(), fault_number)
    }

    /// So that the run can still be used once the plugin has been rebuilt.
    pub fn write_plugin_copy(&self, name: &str, wasm: &[u8]) -> Result<()> {
        self.disk.create_folder(&self.plugin_copies())?;
        self.disk.replace(&self.plugin_path(name), wasm)
    }

    /// Gives the file's SHA-256.
    pub fn write_weights(&self, layout: &StateLayout, state: ReadState) -> Result<String> {
        let contents = Contents::Tensors(layout.variables.iter().collect(), Floats::Float32, state);
        self.disk.replace_with(&self.path.join(WEIGHTS), contents.pieces())
    }

    /// Likewise, for the frozen tensors that checkpoints leave out.
    pub fn write_frozen(&self, layout: &StateLayout, state: ReadState) -> Result<String> {
        let frozen = layout.variables.iter().filter(|it| it.is_apart());
        let contents = Contents::Tensors(frozen.collect(), Floats::AsHeld, state);
        self.disk.replace_with(&self.path.join(FROZEN), contents.pieces())
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        let path = self.path.join(SUMMARY);
        let text =
            self.disk.attempt("write", &path, || Ok(serde_json::to_string_pretty(summary)?))?;
        self.disk.replace(&path, (text + "\n").as_bytes())
    }

    pub fn write_report(&self, html: &str) -> Result<()> {
        self.disk.replace_unsynced(&self.path.join(REPORT), html.as_bytes())
    }

    /// A file for this attempt. TensorBoard reads them in the order of their names.
    pub fn new_tensorboard_file(&self) -> Result<Appender> {
        let folder = self.path.join(BOARDS);
        self.disk.create_folder(&folder)?;
        let time = wall_clock();
        let name = format!("events.out.tfevents.{}.{:09}", time.as_secs(), time.subsec_nanos());
        Appender::open(folder.join(name), self.disk.clone())
    }

    /// In place of an earlier attempt's.
    pub fn new_trace(&self) -> Result<Appender> {
        self.disk.remove(&self.path.join(TRACE))?;
        Appender::open(self.path.join(TRACE), self.disk.clone())
    }

    /// `None` says that the job has ended.
    pub fn write_status(&self, status: Option<&[u8]>) -> Result<()> {
        let path = self.path.join(STATUS);
        status.map_or_else(|| self.disk.remove(&path), |it| self.disk.replace_unsynced(&path, it))
    }

    /// Also drops the replay record that has become too old.
    pub fn write_replay_record(&self, number: u64, replay_record: Option<&[u8]>) -> Result<()> {
        self.disk.remove(&self.replay_record_path(number.saturating_sub(REPLAYS)))?;
        let Some(replay_record) = replay_record else {
            return self.disk.remove(&self.replay_record_path(number));
        };
        self.disk.create_folder(&self.path.join(FAULTS))?;
        self.disk.replace_unsynced(&self.replay_record_path(number), replay_record)
    }

    /// Stores a plugin's file. Both names must be plain ones, with no path in them.
    pub fn keep(&self, plugin: &str, name: &str, contents: &[u8]) -> Result<()> {
        let folder = self.kept_by(plugin);
        let (path, mut sizes) = (folder.join(name), lock(&self.kept_sizes));
        sizes.remove(&path);
        if sizes.len() >= KEPT_FILES {
            return Err(StoreError::KeptTooMuch(format!("{KEPT_FILES} files")));
        }
        if sizes.values().sum::<usize>() + contents.len() > self.limits.kept_files.bytes() {
            return Err(StoreError::KeptTooMuch(self.limits.kept_files.to_string()));
        }
        sizes.insert(path.clone(), contents.len());
        self.disk.create_folder(&folder)?;
        self.disk.replace(&path, contents)
    }
}
