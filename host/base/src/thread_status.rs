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

use crate::{SharedFile, timesheet};

const TEXT_BYTES: usize = 992;

/// A reader may catch it half written, which costs one glance its accuracy.
#[repr(C)]
struct Desk {
    since: AtomicU64,
    /// The dataset's number plus one, or 0 when no sample is held.
    set: AtomicUsize,
    index: AtomicU64,
    length: AtomicUsize,
    text: [AtomicU8; TEXT_BYTES],
}

/// The desks of one process's threads.
pub struct Office {
    map: MmapRaw,
    /// Held for other processes to open.
    _shared: SharedFile,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Glance {
    /// From the broad to the narrow: "loading > dataset plugin "csv" > reading train.csv".
    pub doing: String,
    /// Since the last change.
    pub time: Duration,
    /// The dataset's number, and the sample's index.
    pub sample: Option<(usize, u64)>,
}

struct Seat {
    office: Arc<Office>,
    number: usize,
    samples: Vec<u64>,
    first: usize,
}

thread_local! {
    static SEAT: RefCell<Option<Seat>> = const { RefCell::new(None) };
}

impl Office {
    pub fn allocate(desks: usize) -> io::Result<SharedFile> {
        SharedFile::zeroed("desks", (desks * size_of::<Desk>()) as u64)
    }

    pub fn open(shared: SharedFile) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { map: shared.map_shared()?, _shared: shared }))
    }

    fn desks(&self) -> &[Desk] {
        let count = self.map.len() / size_of::<Desk>();
        // SAFETY: the mapping is aligned to a page, and a desk is all atomics, of any bits.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), count) }
    }

    /// Gives the calling thread a desk. For a thread without one, the notes below do nothing.
    pub fn seat(self: &Arc<Self>, number: usize) {
        SEAT.set(Some(Seat { office: self.clone(), number, samples: Vec::new(), first: 0 }));
        begin("idle");
    }

    pub fn look(&self) -> Vec<Glance> {
        self.desks().iter().map(Desk::glance).collect()
    }
}

impl Desk {
    fn glance(&self) -> Glance {
        let text = self.text.iter().take(self.length.load(Relaxed)).map(|byte| byte.load(Relaxed));
        let text: Vec<u8> = text.collect();
        let since = Some(self.since.load(Relaxed)).filter(|&since| since != 0);
        Glance {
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

fn at_desk<T>(note: impl FnOnce(&Desk, &mut Vec<u64>) -> T) -> Option<T> {
    SEAT.with_borrow_mut(|seat| {
        let Seat { office, number, samples, .. } = seat.as_mut()?;
        Some(note(office.desks().get(*number)?, samples))
    })
}

/// Clears the desk for a new activity.
pub fn begin(activity: &str) {
    timesheet::begin(activity);
    at_desk(|desk, _| {
        desk.set.store(0, Relaxed);
        desk.write(0, &[activity]);
    });
}

/// Adds `detail` to the activity while `work` runs.
pub fn within<T>(detail: &str, work: impl FnOnce() -> T) -> T {
    let outer = at_desk(|desk, _| {
        let outer = desk.length.load(Relaxed);
        desk.write(outer, &[" > ", detail]);
        outer
    });
    let result = if outer.is_some() { timesheet::span(detail, work) } else { work() };
    outer.map(|outer| at_desk(|desk, _| desk.write(outer, &[])));
    result
}

/// Notes the samples that [`take_up`] will choose among.
pub fn hold(set: usize, indices: &[u64]) {
    at_desk(|desk, samples| {
        indices.clone_into(samples);
        desk.set.store(set + 1, Relaxed);
    });
    narrow(0);
}

/// Has [`take_up`] count from that one of the samples held.
pub fn narrow(first: usize) {
    SEAT.with_borrow_mut(|seat| seat.iter_mut().for_each(|seat| seat.first = first));
    take_up(0);
}

pub fn take_up(place: usize) {
    let place = place + SEAT.with_borrow(|seat| seat.as_ref().map_or(0, |seat| seat.first));
    at_desk(|desk, samples| {
        if let Some(&index) = samples.get(place) {
            desk.index.store(index, Relaxed);
            desk.since.store(micros(), Relaxed);
        }
    });
}

/// The dataset's number and the index of the sample that the calling thread is working on.
pub(crate) fn sample_in_hand() -> Option<(usize, u64)> {
    at_desk(|desk, _| desk.sample()).flatten()
}
