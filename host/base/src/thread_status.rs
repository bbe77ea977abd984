//! What each thread is doing, written where another process can read it. That works when the
//! thread is stuck, when its process is frozen, and after it has died.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Duration;

use memmap2::MmapRaw;
use rustix::time::{ClockId, clock_gettime};

use crate::{SharedFile, profile};

const TEXT_BYTES: usize = 992;

/// A reader may see it half written, which only makes one snapshot inaccurate.
#[repr(C)]
struct ThreadStatus {
    since: AtomicU64,
    /// The dataset's number plus one, or 0 when no sample is held.
    set: AtomicUsize,
    index: AtomicU64,
    length: AtomicUsize,
    text: [AtomicU8; TEXT_BYTES],
}

/// The status of each thread of one process.
pub struct StatusTable {
    map: MmapRaw,
    /// Held for other processes to open.
    _shared: SharedFile,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct ThreadSnapshot {
    /// From the broad to the narrow: "loading > dataset plugin "csv" > reading train.csv".
    pub doing: String,
    /// Since the last change.
    pub time: Duration,
    /// The dataset's number, and the sample's index.
    pub sample: Option<(usize, u64)>,
}

struct Registration {
    status_table: Arc<StatusTable>,
    number: usize,
    samples: Vec<u64>,
    first: usize,
}

thread_local! {
    static REGISTRATION: RefCell<Option<Registration>> = const { RefCell::new(None) };
}

impl StatusTable {
    pub fn allocate(statuses: usize) -> io::Result<SharedFile> {
        SharedFile::zeroed("status", (statuses * size_of::<ThreadStatus>()) as u64)
    }

    pub fn open(shared: SharedFile) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { map: shared.map_shared()?, _shared: shared }))
    }

    fn statuses(&self) -> &[ThreadStatus] {
        let count = self.map.len() / size_of::<ThreadStatus>();
        // SAFETY: the mapping is aligned to a page, and a `ThreadStatus` is all atomics, of any
        // bits.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), count) }
    }

    /// Gives the calling thread a slot. For a thread without one, the functions below do nothing.
    pub fn register(self: &Arc<Self>, number: usize) {
        REGISTRATION.set(Some(Registration {
            status_table: self.clone(),
            number,
            samples: Vec::new(),
            first: 0,
        }));
        begin("idle");
    }

    pub fn snapshot(&self) -> Vec<ThreadSnapshot> {
        self.statuses().iter().map(ThreadStatus::snapshot).collect()
    }
}

impl ThreadStatus {
    fn snapshot(&self) -> ThreadSnapshot {
        let text = self.text.iter().take(self.length.load(Relaxed)).map(|byte| byte.load(Relaxed));
        let text: Vec<u8> = text.collect();
        let since = Some(self.since.load(Relaxed)).filter(|&since| since != 0);
        ThreadSnapshot {
            doing: if text.is_empty() {
                "starting".into()
            } else {
                String::from_utf8_lossy(&text).into()
            },
            time: Duration::from_micros(since.map_or(0, |since| micros().saturating_sub(since))),
            sample: self.sample(),
        }
    }

    fn sample(&self) -> Option<(usize, u64)> {
        Some((self.set.load(Relaxed).checked_sub(1)?, self.index.load(Relaxed)))
    }

    /// Keeps the first `kept` bytes, and writes `parts` after them.
    fn write(&self, kept: usize, parts: &[&str]) {
        let bytes = parts.iter().flat_map(|part| part.bytes());
        let written =
            self.text.iter().skip(kept).zip(bytes).map(|(at, byte)| at.store(byte, Relaxed));
        self.length.store(kept + written.count(), Relaxed);
        self.since.store(micros(), Relaxed);
    }
}

/// A clock that all the processes of a machine share.
fn micros() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

fn with_status<T>(note: impl FnOnce(&ThreadStatus, &mut Vec<u64>) -> T) -> Option<T> {
    REGISTRATION.with_borrow_mut(|own| {
        let Registration { status_table, number, samples, .. } = own.as_mut()?;
        Some(note(status_table.statuses().get(*number)?, samples))
    })
}

/// Resets the thread's status for a new activity.
pub fn begin(activity: &str) {
    profile::begin(activity);
    with_status(|status, _| {
        status.set.store(0, Relaxed);
        status.write(0, &[activity]);
    });
}

/// Adds `detail` to the activity while `work` runs.
pub fn within<T>(detail: &str, work: impl FnOnce() -> T) -> T {
    let outer = with_status(|status, _| {
        let outer = status.length.load(Relaxed);
        status.write(outer, &[" > ", detail]);
        outer
    });
    let result = if outer.is_some() { profile::span(detail, work) } else { work() };
    outer.map(|outer| with_status(|status, _| status.write(outer, &[])));
    result
}

/// Notes the samples that [`work_on`] will choose among.
pub fn hold(set: usize, indices: &[u64]) {
    with_status(|status, samples| {
        indices.clone_into(samples);
        status.set.store(set + 1, Relaxed);
    });
    narrow(0);
}

/// Makes [`work_on`] count from the held sample at `first`.
pub fn narrow(first: usize) {
    REGISTRATION.with_borrow_mut(|own| own.iter_mut().for_each(|own| own.first = first));
    work_on(0);
}

pub fn work_on(place: usize) {
    let place = place + REGISTRATION.with_borrow(|own| own.as_ref().map_or(0, |own| own.first));
    with_status(|status, samples| {
        if let Some(&index) = samples.get(place) {
            status.index.store(index, Relaxed);
            status.since.store(micros(), Relaxed);
        }
    });
}

/// The dataset's number and the index of the sample that the calling thread is working on.
pub(crate) fn current_sample() -> Option<(usize, u64)> {
    with_status(|status, _| status.sample()).flatten()
}
