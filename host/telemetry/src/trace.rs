//! `trace.json`, in the Trace Event format that Perfetto opens. That needs no closing bracket, so
//! the trace of a run that is still going, or was killed, opens too.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use trainer_base::limits::{RANKS, Size};
use trainer_base::profile::Span;

use crate::event::{Event, Record};

/// Above the number of any process, since Perfetto takes a thread with that for its main one.
const FIRST_THREAD: usize = RANKS + 2;
const END: &[u8] = b"\n]\n";

pub struct Trace {
    /// What has yet to be written.
    pub bytes: Vec<u8>,
    room: usize,
    most: Size,
    is_empty: bool,
    /// By process and name.
    threads: HashMap<(usize, String), usize>,
}

impl Trace {
    pub fn new(most: Size) -> Self {
        let room = most.bytes().saturating_sub(1 + END.len());
        Self { bytes: b"[".into(), room, most, is_empty: true, threads: HashMap::new() }
    }

    pub fn is_full(&self) -> bool {
        self.room == 0
    }

    /// The supervisor has no rank.
    pub fn add(&mut self, rank: Option<usize>, Span { thread, name, start, length }: Span) {
        let pid = rank.map_or(1, |rank| rank + 2);
        let (key, next) = ((pid, thread), FIRST_THREAD + self.threads.len());
        if !self.threads.contains_key(&key) {
            let process = rank.map_or("supervisor".into(), |rank| format!("rank {rank}"));
            for (what, name) in [("process_name", &process), ("thread_name", &key.1)] {
                self.write(&json!({ "ph": "M", "name": what, "pid": pid, "tid": next,
                                    "args": { "name": name } }));
            }
        }
        let tid = *self.threads.entry(key).or_insert(next);
        // Both ends are rounded alike, so that what was inside another span still is.
        let [start, end] = [start, start + length].map(|time| time.as_micros() as u64);
        self.write(&json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start,
                            "dur": end - start }));
    }

    /// Some events get a mark across all threads.
    pub fn mark(&mut self, record: &Record) {
        let name = match record.event {
            Event::Step(_) => "step",
            Event::Eval(_) => "eval",
            Event::Checkpoint { .. } => "checkpoint",
            Event::Fault(_) => "fault",
            Event::Recovered(_) => "recovered",
            Event::RolledBack { .. } => "rolled_back",
            _ => return,
        };
        let micros = Duration::from_secs_f64(record.time).as_micros() as u64;
        self.write(&json!({ "ph": "i", "s": "g", "name": name, "pid": 1, "tid": 1, "ts": micros,
                            "args": record }));
    }

    pub fn close(&mut self) {
        self.bytes.extend(END);
    }

    fn write(&mut self, event: &Value) {
        if self.is_full() {
            return;
        }
        let line = format!("{}\n{event}", if self.is_empty { "" } else { "," });
        self.room = self.room.saturating_sub(line.len());
        if self.is_full() {
            let most = self.most;
            return tracing::warn!("the trace ends here, at {most} (limits.trace_size)");
        }
        self.bytes.extend(line.as_bytes());
        self.is_empty = false;
    }
}
