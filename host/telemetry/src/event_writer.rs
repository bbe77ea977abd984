//! Writes events on a thread of its own, so that no step waits for a disk.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Instant;
use std::{io, mem, thread};

use trainer_base::limits::{REPLAYS, Time, WAITING_EVENT_BYTES};
use trainer_base::watch::{AwakeClock, SLICE, await_thread};
use trainer_base::{Fault, lock};
use trainer_checkpoint::{Appender, RunFolder, StoreError};

use crate::event::{Event, Record};

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    /// By the fault's number.
    replay_records: Vec<(u64, Option<Vec<u8>>)>,
    has_overflowed: bool,
    woken: Option<Instant>,
    is_closing: bool,
}

#[derive(Default)]
pub struct EventWriter {
    queue: Mutex<Queue>,
    thread: OnceLock<Thread>,
    has_closed: AtomicBool,
    /// Set when events could not be written for all of `limits.save`.
    pub failure: OnceLock<Fault>,
}

impl EventWriter {
    pub fn start(folder: Arc<RunFolder>, log: Appender, timeout: Time) -> io::Result<Arc<Self>> {
        let event_writer = Arc::new(Self::default());
        let this = event_writer.clone();
        let serve = move || this.serve(&folder, log, timeout);
        let handle = thread::Builder::new().name("events".into()).spawn(serve)?;
        event_writer.thread.get_or_init(|| handle.thread().clone());
        Ok(event_writer)
    }

    pub fn log(&self, event: Event) {
        let line = Record::now(event).line();
        let mut queue = lock(&self.queue);
        if queue.lines.len() < WAITING_EVENT_BYTES {
            queue.lines.extend(line);
        } else if !mem::replace(&mut queue.has_overflowed, true) {
            tracing::warn!("too many events are waiting for the disk, so some are dropped");
        }
        // Steps may come a thousand a second, and the thread looks every slice anyway.
        if queue.woken.is_none_or(|woken| woken.elapsed() > SLICE / 2) {
            queue.woken = Some(Instant::now());
            drop(queue);
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }

    /// It is written before any event that is logged after it.
    pub fn keep_replay_record(&self, number: u64, replay_record: Option<Vec<u8>>) {
        let replay_records = &mut lock(&self.queue).replay_records;
        replay_records.retain(|(other, _)| other + REPLAYS > number);
        replay_records.push((number, replay_record));
    }

    /// Returns once all is written or given up. The thread's own waits have the deadlines.
    pub fn close(&self) {
        lock(&self.queue).is_closing = true;
        self.thread.get().inspect(|thread| thread.unpark());
        await_thread("the event log", || self.has_closed.load(Relaxed));
    }

    fn serve(&self, folder: &RunFolder, mut log: Appender, timeout: Time) {
        let (mut lines, mut failing) = (Vec::new(), None);
        loop {
            let (replay_records, is_last) = {
                let mut queue = lock(&self.queue);
                if lines.is_empty() {
                    mem::swap(&mut lines, &mut queue.lines);
                }
                (mem::take(&mut queue.replay_records), queue.is_closing && queue.lines.is_empty())
            };
            // A replay record is not worth ending a run for.
            for (number, replay_record) in replay_records {
                _ = folder.write_replay_record(number, replay_record.as_deref());
            }
            match log.append(&mut lines) {
                Ok(()) if is_last => break,
                Ok(()) => failing = None,
                Err(error @ StoreError::Lost(_)) => {
                    self.failure.get_or_init(|| error.into());
                    break;
                }
                Err(error) => {
                    let clock = failing.get_or_insert_with(|| {
                        tracing::warn!(
                            "{error}; the events wait in memory for {timeout} (limits.save)"
                        );
                        AwakeClock::start()
                    });
                    if clock.read() > timeout.0 {
                        let note = format!("It was tried for {timeout} (limits.save).");
                        self.failure.get_or_init(|| Fault::from(error).noting(note));
                        if lock(&self.queue).is_closing {
                            break;
                        }
                    }
                }
            }
            thread::park_timeout(SLICE);
        }
        self.has_closed.store(true, Relaxed);
    }
}
