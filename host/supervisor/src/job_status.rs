//! What every thread of the job is doing now, for `trainer status` and for the report of a lost rank.

use std::collections::BTreeMap;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::memory::Usage;
use trainer_base::thread_status::{StatusTable, ThreadSnapshot};
use trainer_base::{lock, shutdown, wall_clock, watch};
use trainer_checkpoint::RunFolder;
use trainer_telemetry::Event;
use trainer_telemetry::status::{Activity, Process, Snapshot, host_name};

use crate::sample_names::{SampleId, SampleNames};

/// A sample is worth naming once it has been held this long.
const HELD_LONG: Duration = Duration::from_millis(200);

const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// The supervisor's slots in its status table.
pub const CONTROL_THREAD: usize = 0;
pub const CHECKPOINT_THREAD: usize = 1;

/// What a rank's threads are doing.
pub enum ThreadStatuses {
    Here(Arc<StatusTable>),
    /// As the agent of its machine last reported.
    Told(Vec<ThreadSnapshot>),
}

impl ThreadStatuses {
    fn snapshot(&self) -> Vec<ThreadSnapshot> {
        match self {
            Self::Here(status_table) => status_table.snapshot(),
            Self::Told(snapshots) => snapshots.clone(),
        }
    }
}

struct RankStatus {
    pid: Option<u32>,
    statuses: ThreadStatuses,
    last_heard: Instant,
    memory: Option<Usage>,
}

pub struct JobStatus {
    pub step: u64,
    pub planned_steps: Option<u64>,
    own: Arc<StatusTable>,
    ranks: BTreeMap<usize, RankStatus>,
    sample_names: Arc<SampleNames>,
}

impl JobStatus {
    pub fn new(own: Arc<StatusTable>, sample_names: Arc<SampleNames>, step: u64) -> Self {
        Self { step, planned_steps: None, own, ranks: BTreeMap::new(), sample_names }
    }

    pub fn add_event(&mut self, event: &Event) {
        match event {
            Event::Step(it) => (self.step, self.planned_steps) = (it.step, Some(it.planned_steps)),
            Event::RolledBack { step } => self.step = *step,
            _ => {}
        }
    }

    pub fn add_rank(&mut self, rank: usize, pid: Option<u32>, statuses: ThreadStatuses) {
        self.ranks
            .insert(rank, RankStatus { pid, statuses, last_heard: Instant::now(), memory: None });
    }

    pub fn set_threads(&mut self, rank: usize, snapshots: Vec<ThreadSnapshot>) {
        self.ranks
            .entry(rank)
            .and_modify(|status| status.statuses = ThreadStatuses::Told(snapshots));
    }

    pub fn remove(&mut self, rank: usize) {
        self.ranks.remove(&rank);
    }

    pub fn on_heartbeat(&mut self, rank: usize, memory: &Usage) {
        if let Some(status) = self.ranks.get_mut(&rank) {
            (status.last_heard, status.memory) = (Instant::now(), Some(memory.clone()));
        }
    }

    pub fn memory_of(&self, rank: usize) -> Option<u64> {
        Some(self.ranks.get(&rank)?.memory.as_ref()?.resident)
    }

    pub fn samples_held_by(&self, rank: usize) -> Vec<SampleId> {
        let snapshots =
            self.ranks.get(&rank).into_iter().flat_map(|status| status.statuses.snapshot());
        snapshots.filter_map(|snapshot| snapshot.sample).collect()
    }

    /// What its step thread is doing. A heartbeat's phase may be a tenth of a second old.
    pub fn phase_of(&self, rank: usize) -> Option<String> {
        let step_thread = self.ranks.get(&rank)?.statuses.snapshot().into_iter().next()?;
        step_thread.doing.split(" > ").next().map(str::to_owned)
    }

    /// The last that is known of a rank, a line at a time.
    pub fn last_seen(&self, rank: usize) -> Vec<String> {
        let Some(status) = self.ranks.get(&rank) else { return Vec::new() };
        let memory = status.memory.iter().filter_map(|usage| {
            let (owner, most) = usage.owners.iter().max_by_key(|(_, bytes)| **bytes)?;
            let [all, most] = [usage.resident, *most].map(|bytes| bytes >> 20);
            Some(format!("memory: {all} MiB, of which {most} MiB in {owner}"))
        });
        let threads = self.threads(status).into_iter().map(|it| format!("{}: {it}", it.thread));
        memory.chain(threads).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let own = ["control", "checkpoints"].iter().zip(self.own.snapshot());
        let supervisor = Process {
            rank: None,
            pid: Some(std::process::id()),
            memory_bytes: None,
            silent_seconds: 0.0,
            threads: own
                .map(|(name, snapshot)| self.activity(name.to_string(), snapshot))
                .collect(),
        };
        let ranks = self.ranks.iter().map(|(&rank, status)| Process {
            rank: Some(rank),
            pid: status.pid,
            memory_bytes: status.memory.as_ref().map(|usage| usage.resident),
            silent_seconds: status.last_heard.elapsed().as_secs_f64(),
            threads: self.threads(status),
        });
        let (step, planned_steps) = (self.step, self.planned_steps);
        Snapshot {
            time: wall_clock().as_secs_f64(),
            host: host_name(),
            step,
            planned_steps,
            supervisor,
            ranks: ranks.collect(),
        }
    }

    fn threads(&self, status: &RankStatus) -> Vec<Activity> {
        let names = ["step".to_owned()].into_iter().chain((0..).map(|nth| format!("loader {nth}")));
        names
            .zip(status.statuses.snapshot())
            .map(|(name, snapshot)| self.activity(name, snapshot))
            .collect()
    }

    fn activity(
        &self,
        thread: String,
        ThreadSnapshot { doing, time, sample }: ThreadSnapshot,
    ) -> Activity {
        let name = sample.and_then(|id| {
            if time >= HELD_LONG { self.sample_names.ask(id) } else { self.sample_names.known(id) }
        });
        let index = sample.map(|(_, index)| index);
        Activity { thread, doing, seconds: time.as_secs_f64(), index, sample: name }
    }
}

/// Keeps `status.json` fresh until it is closed. The run continues if that fails or stalls.
pub struct StatusWriter {
    running: mpsc::Sender<()>,
    removed: mpsc::Receiver<()>,
}

impl StatusWriter {
    pub fn start(job_status: Arc<Mutex<JobStatus>>, folder: Arc<RunFolder>) -> io::Result<Self> {
        let ((running, closed), (done, removed)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("status".into()).spawn(move || {
            watch::make_thread_expendable();
            loop {
                let snapshot = lock(&job_status).snapshot();
                _ = folder.write_status(serde_json::to_vec(&snapshot).ok().as_deref());
                if closed.recv_timeout(STATUS_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
            _ = folder.write_status(None);
            drop(done);
        })?;
        Ok(Self { running, removed })
    }

    pub fn close(self) {
        drop(self.running);
        shutdown::wait_briefly("the status file", Time(SHUTDOWN), &self.removed);
    }
}
