//! What every thread of the job is doing now, for `trainer status` and for the report of a lost rank.

use std::collections::BTreeMap;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use trainer_base::desk::{Glance, Office};
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::memory::Usage;
use trainer_base::watch::{lock, wall_clock};
use trainer_base::{shutdown, watch};
use trainer_checkpoint::RunFolder;
use trainer_telemetry::status::{Activity, Process, Snapshot, host_name};

use crate::sample_names::{Namer, SampleId};

/// A sample is worth naming once it has been held this long.
const HELD_LONG: Duration = Duration::from_millis(200);

const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// The supervisor's desks.
pub const CONTROL_DESK: usize = 0;
pub const SAVER_DESK: usize = 1;

/// What a rank's threads are doing.
pub enum Desks {
    Here(Arc<Office>),
    /// As the agent of its machine last told.
    Told(Vec<Glance>),
}

impl Desks {
    fn look(&self) -> Vec<Glance> {
        match self {
            Self::Here(office) => office.look(),
            Self::Told(glances) => glances.clone(),
        }
    }
}

struct Post {
    pid: Option<u32>,
    desks: Desks,
    heard: Instant,
    memory: Option<Usage>,
}

pub struct Board {
    pub step: u64,
    pub planned_steps: Option<u64>,
    own: Arc<Office>,
    posts: BTreeMap<usize, Post>,
    namer: Arc<Namer>,
}

impl Board {
    pub fn new(own: Arc<Office>, namer: Arc<Namer>, step: u64) -> Self {
        Self { step, planned_steps: None, own, posts: BTreeMap::new(), namer }
    }

    pub fn add(&mut self, rank: usize, pid: Option<u32>, desks: Desks) {
        self.posts.insert(rank, Post { pid, desks, heard: Instant::now(), memory: None });
    }

    pub fn tell(&mut self, rank: usize, glances: Vec<Glance>) {
        self.posts.entry(rank).and_modify(|post| post.desks = Desks::Told(glances));
    }

    pub fn remove(&mut self, rank: usize) {
        self.posts.remove(&rank);
    }

    pub fn hear(&mut self, rank: usize, memory: &Usage) {
        if let Some(post) = self.posts.get_mut(&rank) {
            (post.heard, post.memory) = (Instant::now(), Some(memory.clone()));
        }
    }

    pub fn memory_of(&self, rank: usize) -> Option<u64> {
        Some(self.posts.get(&rank)?.memory.as_ref()?.resident)
    }

    pub fn samples_held_by(&self, rank: usize) -> Vec<SampleId> {
        let glances = self.posts.get(&rank).into_iter().flat_map(|post| post.desks.look());
        glances.filter_map(|glance| glance.sample).collect()
    }

    /// What its step thread is doing. A heartbeat's phase may be a tenth of a second old.
    pub fn phase_of(&self, rank: usize) -> Option<String> {
        let step_thread = self.posts.get(&rank)?.desks.look().into_iter().next()?;
        step_thread.doing.split(" > ").next().map(str::to_owned)
    }

    /// The last that is known of a rank, a line at a time.
    pub fn last_seen(&self, rank: usize) -> Vec<String> {
        let Some(post) = self.posts.get(&rank) else { return Vec::new() };
        let memory = post.memory.iter().filter_map(|usage| {
            let (owner, most) = usage.owners.iter().max_by_key(|(_, bytes)| **bytes)?;
            let [all, most] = [usage.resident, *most].map(|bytes| bytes >> 20);
            Some(format!("memory: {all} MiB, of which {most} MiB in {owner}"))
        });
        let threads = self.threads(post).into_iter().map(|it| format!("{}: {it}", it.thread));
        memory.chain(threads).collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        let own = ["control", "checkpoints"].iter().zip(self.own.look());
        let supervisor = Process {
            rank: None,
            pid: Some(std::process::id()),
            memory_bytes: None,
            silent_seconds: 0.0,
            threads: own.map(|(name, glance)| self.activity(name.to_string(), glance)).collect(),
        };
        let ranks = self.posts.iter().map(|(&rank, post)| Process {
            rank: Some(rank),
            pid: post.pid,
            memory_bytes: post.memory.as_ref().map(|usage| usage.resident),
            silent_seconds: post.heard.elapsed().as_secs_f64(),
            threads: self.threads(post),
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

    fn threads(&self, post: &Post) -> Vec<Activity> {
        let names = ["step".to_owned()].into_iter().chain((0..).map(|nth| format!("loader {nth}")));
        names.zip(post.desks.look()).map(|(name, glance)| self.activity(name, glance)).collect()
    }

    fn activity(&self, thread: String, Glance { doing, time, sample }: Glance) -> Activity {
        let name = sample.and_then(|id| {
            if time >= HELD_LONG { self.namer.ask(id) } else { self.namer.known(id) }
        });
        let index = sample.map(|(_, index)| index);
        Activity { thread, doing, seconds: time.as_secs_f64(), index, sample: name }
    }
}

/// Keeps `status.json` fresh until it is closed. The run goes on if that fails or stalls.
pub struct Bulletin {
    running: mpsc::Sender<()>,
    removed: mpsc::Receiver<()>,
}

impl Bulletin {
    pub fn start(board: Arc<Mutex<Board>>, folder: Arc<RunFolder>) -> io::Result<Self> {
        let ((running, closed), (done, removed)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("status".into()).spawn(move || {
            watch::make_thread_expendable();
            loop {
                let snapshot = lock(&board).snapshot();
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
