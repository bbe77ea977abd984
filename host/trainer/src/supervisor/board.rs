//! What every thread of the job is doing now, for `trainer status` and for the report of a lost rank.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use trainer_base::desk::{Glance, Office};
use trainer_base::memory::Usage;

use crate::status::{self, Activity, Process, Snapshot};

/// A sample is worth naming once it has been held this long.
const HELD_LONG: Duration = Duration::from_millis(200);

/// The supervisor's desks.
pub const CONTROL_DESK: usize = 0;
pub const SAVER_DESK: usize = 1;

/// A dataset's number, and an index.
pub type SampleId = (usize, u64);

struct Post {
    pid: Option<u32>,
    office: Arc<Office>,
    heard: Instant,
    memory: Option<Usage>,
}

pub struct Board {
    pub step: u64,
    pub planned_steps: Option<u64>,
    own: Arc<Office>,
    posts: BTreeMap<usize, Post>,
    pub names: HashMap<SampleId, Option<String>>,
}

impl Board {
    pub fn new(own: Arc<Office>, step: u64) -> Self {
        Self { step, planned_steps: None, own, posts: BTreeMap::new(), names: HashMap::new() }
    }

    pub fn add(&mut self, rank: usize, pid: Option<u32>, office: Arc<Office>) {
        self.posts.insert(rank, Post { pid, office, heard: Instant::now(), memory: None });
    }

    pub fn remove(&mut self, rank: usize) {
        self.posts.remove(&rank);
    }

    pub fn hear(&mut self, rank: usize, memory: &Usage) {
        if let Some(post) = self.posts.get_mut(&rank) {
            (post.heard, post.memory) = (Instant::now(), Some(memory.clone()));
        }
    }

    /// The samples that any rank has held for long, and all that `lost` holds.
    pub fn worth_naming(&self, lost: Option<usize>) -> Vec<SampleId> {
        let held = self.posts.iter().flat_map(|(&rank, post)| {
            let glances = post.office.look().into_iter();
            glances
                .filter(move |it| lost == Some(rank) || it.time >= HELD_LONG)
                .filter_map(|it| it.sample)
        });
        held.collect()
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
            time: status::now(),
            host: status::host(),
            step,
            planned_steps,
            supervisor,
            ranks: ranks.collect(),
        }
    }

    fn threads(&self, post: &Post) -> Vec<Activity> {
        let names = ["step".to_owned()].into_iter().chain((0..).map(|nth| format!("loader {nth}")));
        names.zip(post.office.look()).map(|(name, glance)| self.activity(name, glance)).collect()
    }

    fn activity(&self, thread: String, Glance { doing, time, sample }: Glance) -> Activity {
        let (index, name) =
            (sample.map(|(_, index)| index), sample.and_then(|it| self.names.get(&it)?.clone()));
        Activity { thread, doing, seconds: time.as_secs_f64(), index, sample: name }
    }
}
