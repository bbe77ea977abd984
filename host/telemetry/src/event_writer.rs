//! Writes events on a thread of its own, so that no step waits for a disk.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Instant;
use std::{io, mem, thread};

use trainer_base::Fault;
use trainer_base::limits::{REPLAYS, Time, WAITING_EVENT_BYTES};
use trainer_base::watch::{AwakeClock, SLICE, await_thread, lock};
use trainer_checkpoint::{Appender, Record, RunFolder, StoreError};

#[derive(Default)]
struct Tray {
    lines: Vec<u8>,
    /// By the fault's number.
    recipes: Vec<(u64, Option<Vec<u8>>)>,
    has_overflowed: bool,
    woken: Option<Instant>,
    is_closing: bool,
}

#[derive(Default)]
pub struct Scribe {
    tray: Mutex<Tray>,
    thread: OnceLock<Thread>,
    has_closed: AtomicBool,
    /// Set when events could not be written for all of `limits.save`.
    pub failure: OnceLock<Fault>,
}

impl Scribe {
    pub fn start(folder: Arc<RunFolder>, log: Appender, patience: Time) -> io::Result<Arc<Self>> {
        let scribe = Arc::new(Self::default());
        let this = scribe.clone();
        let serve = move || this.serve(&folder, log, patience);
        let handle = thread::Builder::new().name("events".into()).spawn(serve)?;
        scribe.thread.get_or_init(|| handle.thread().clone());
        Ok(scribe)
    }

    pub fn log(&self, record: &Record) {
        let mut tray = lock(&self.tray);
        if tray.lines.len() < WAITING_EVENT_BYTES {
            tray.lines.extend(record.line());
        } else if !mem::replace(&mut tray.has_overflowed, true) {
            tracing::warn!("too many events wait for the disk, so some are dropped");
        }
        // Steps may come a thousand a second, and the thread looks every slice anyway.
        if tray.woken.is_none_or(|woken| woken.elapsed() > SLICE / 2) {
            tray.woken = Some(Instant::now());
            drop(tray);
            self.thread.get().inspect(|thread| thread.unpark());
        }
    }

    /// It is written before any event that is logged after it.
    pub fn keep_recipe(&self, number: u64, recipe: Option<Vec<u8>>) {
        let recipes = &mut lock(&self.tray).recipes;
        recipes.retain(|(other, _)| other + REPLAYS > number);
        recipes.push((number, recipe));
    }

    /// Returns once all is written or given up. The thread's own waits have the deadlines.
    pub fn close(&self) {
        lock(&self.tray).is_closing = true;
        self.thread.get().inspect(|thread| thread.unpark());
        await_thread("the event log", || self.has_closed.load(Relaxed));
    }

    fn serve(&self, folder: &RunFolder, mut log: Appender, patience: Time) {
        let (mut lines, mut failing) = (Vec::new(), None);
        loop {
            let (recipes, is_last) = {
                let mut tray = lock(&self.tray);
                if lines.is_empty() {
                    mem::swap(&mut lines, &mut tray.lines);
                }
                (mem::take(&mut tray.recipes), tray.is_closing && tray.lines.is_empty())
            };
            // A recipe is not worth ending a run for.
            for (number, recipe) in recipes {
                _ = folder.write_recipe(number, recipe.as_deref());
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
                            "{error}; the events wait in memory for {patience} (limits.save)"
                        );
                        AwakeClock::start()
                    });
                    if clock.read() > patience.0 {
                        let note = format!("It was tried for {patience} (limits.save).");
                        self.failure.get_or_init(|| Fault::from(error).noting(note));
                        if lock(&self.tray).is_closing {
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
