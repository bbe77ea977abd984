//! The error for anything that goes wrong during a run.

use std::fmt;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// A plugin returned an error of its own.
    PluginError,
    PluginTrap,
    PluginTimeout,
    PluginMemory,
    /// A plugin returned something that the contract does not allow.
    Contract,
    Io,
    /// A kernel refused its input, or memory ran out.
    Device,
    NonFinite,
    /// Ranks that should hold the same state do not.
    Divergence,
    RankExit,
    RankSilent,
    RankStall,
    Startup,
    /// A file, or a rank's data or model, is not the run's.
    Mismatch,
    /// A wait was cancelled on purpose.
    Cancelled,
    /// A machine of the job has gone, or cannot be reached.
    NodeLost,
    /// A host thread panicked.
    Panic,
}

/// Something that went wrong, and as much as is known of where. Boxed, to keep `Result`s small.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub struct Fault(Box<Facts>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub kind: FaultKind,
    pub message: String,
    pub step: Option<u64>,
    pub rank: Option<usize>,
    pub plugin: Option<String>,
    /// One file may be several kinds of plugin; this is the one that failed.
    pub plugin_kind: Option<String>,
    /// The number of the sample's dataset.
    pub set: Option<usize>,
    /// The sample's index in its dataset.
    pub index: Option<u64>,
    /// The sample's name.
    pub sample: Option<String>,
    /// The key of the plugin's config table that is at fault.
    pub key: Option<String>,
    /// A file that the plugin asked for was not found, or not with the bytes that the run has used.
    pub missing_file: bool,
    /// That file holds more than the current sample.
    pub file_is_shared: bool,
    /// It happened while opening an instance, before any sample.
    pub is_in_opening: bool,
    /// The sample failed again on its own, in a fresh instance, so it may be skipped.
    pub sample_is_bad: bool,
    pub backtrace: Vec<String>,
    /// What else is known, and what was done about it.
    pub notes: Vec<String>,
    /// The failed call, encoded so that it can be replayed.
    pub call: Option<Vec<u8>>,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Facts {
            kind,
            message: message.to_string(),
            step: None,
            rank: None,
            plugin: None,
            plugin_kind: None,
            set: None,
            index: None,
            sample: None,
            key: None,
            missing_file: false,
            file_is_shared: false,
            is_in_opening: false,
            sample_is_bad: false,
            backtrace: Vec::new(),
            notes: Vec::new(),
            call: None,
        }))
    }

    #[must_use]
    pub fn on_rank(mut self, rank: usize) -> Self {
        self.rank = Some(rank);
        self
    }

    /// Sets the step, unless it is known already.
    #[must_use]
    pub fn at_step(mut self, step: Option<u64>) -> Self {
        self.step = self.step.or(step);
        self
    }

    #[must_use]
    pub fn noting(mut self, note: impl fmt::Display) -> Self {
        self.notes.push(note.to_string());
        self
    }

    #[must_use]
    pub fn in_opening(mut self) -> Self {
        self.is_in_opening = true;
        self
    }

    /// Whether the plugin's input could be the cause. A missing file is blamed on its sample, and
    /// an unreadable one on the file system.
    pub fn may_be_the_inputs(&self) -> bool {
        !self.is_in_opening && (self.is_the_plugins() || self.missing_file && !self.file_is_shared)
    }

    pub fn is_the_plugins(&self) -> bool {
        use FaultKind::*;
        matches!(self.kind, PluginError | PluginTrap | PluginTimeout | PluginMemory | Contract)
    }

    /// The lines that follow the message in a report.
    pub fn details(&self) -> impl Iterator<Item = String> {
        let sample = self.index.map(|index| match &self.sample {
            Some(name) => format!("sample {index}: {name}"),
            None => format!("sample {index}"),
        });
        let frames = self.backtrace.iter().map(|frame| format!("at {frame}"));
        sample.into_iter().chain(frames).chain(self.notes.iter().cloned())
    }
}

impl Deref for Fault {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

impl DerefMut for Fault {
    fn deref_mut(&mut self) -> &mut Facts {
        &mut self.0
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.step, self.rank) {
            (Some(step), Some(rank)) => write!(f, "step {step}, rank {rank}: ")?,
            (Some(step), None) => write!(f, "step {step}: ")?,
            (None, Some(rank)) => write!(f, "rank {rank}: ")?,
            (None, None) => {}
        }
        f.write_str(&printable(&self.message))?;
        self.details().try_for_each(|line| write!(f, "\n  {}", printable(&line)))
    }
}
