//! The contents of `status.json`.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub time: f64,
    pub host: String,
    pub step: u64,
    pub planned_steps: Option<u64>,
    pub supervisor: Process,
    pub ranks: Vec<Process>,
}

#[derive(Serialize, Deserialize)]
pub struct Process {
    pub rank: Option<usize>,
    pub pid: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub silent_seconds: f64,
    pub threads: Vec<Activity>,
}

#[derive(Serialize, Deserialize)]
pub struct Activity {
    pub thread: String,
    pub doing: String,
    pub seconds: f64,
    pub index: Option<u64>,
    pub sample: Option<String>,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, for {:.1}s", self.doing, self.seconds)?;
        self.index.iter().try_for_each(|index| write!(f, ", on sample {index}"))?;
        self.sample.iter().try_for_each(|name| write!(f, ": {name}"))
    }
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}
