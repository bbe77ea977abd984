//! The two ways to wait. [`Wait`] is for what can be polled; [`blocking`] is for a system call
//! that cannot be interrupted. Both have a name and a deadline, and neither counts time that the
//! process spent suspended.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::limits::Time;
use crate::{Fault, FaultKind, Limits, lock, thread_status};

/// Grows while this process gets work done, or does work that a narrower deadline is watching.
pub static PROGRESS: AtomicU64 = AtomicU64::new(0);

pub fn note_progress() {
    PROGRESS.fetch_add(1, Relaxed);
}

/// Grows while a thread waits for its peers, which shows that it is not stuck itself.
pub static WAITING: AtomicU64 = AtomicU64::new(0);

static STOP_SIGNAL: AtomicU8 = AtomicU8::new(0);

/// Asks the process to stop, and interrupts any plugin that it is running. Safe in a signal handler.
pub fn request_stop(signal: u8) {
    STOP_SIGNAL.store(signal, Relaxed);
}

pub fn stop_signal() -> Option<u8> {
    Some(STOP_SIGNAL.load(Relaxed)).filter(|&signal| signal != 0)
}

/// The longest that anything sleeps before it looks at its deadline again.
pub const SLICE: Duration = Duration::from_millis(20);

/// Time spent awake. Its owner reads it every [`SLICE`] or so; a far longer gap was a suspension.
#[derive(Debug)]
pub struct AwakeClock {
    last_read: Instant,
    elapsed: Duration,
}

impl AwakeClock {
    const LONGEST_GAP: Duration = Duration::from_millis(100);

    pub fn start() -> Self {
        Self { last_read: Instant::now(), elapsed: Duration::ZERO }
    }

    pub fn read(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - self.last_read).min(Self::LONGEST_GAP);
        self.last_read = now;
        self.elapsed
    }
}

/// Ends every wait that was given a clone of it.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<CancelState>);

#[derive(Debug, Default)]
struct CancelState {
    is_set: AtomicBool,
    deferred_until: Mutex<Option<Instant>>,
}

impl Cancel {
    pub fn cancel(&self) {
        self.0.is_set.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.is_set.load(Relaxed)
            && lock(&self.0.deferred_until).is_none_or(|it| it <= Instant::now())
    }

    /// Lets `work` run for up to `grace` as if it were not cancelled.
    pub fn deferring<T>(&self, grace: Duration, work: impl FnOnce() -> T) -> T {
        *lock(&self.0.deferred_until) = Some(Instant::now() + grace);
        let result = work();
        *lock(&self.0.deferred_until) = None;
        result
    }

    /// From now on it also interrupts any plugin that the calling thread runs.
    pub fn bind_to_thread(&self) {
        THREAD_CANCEL.set(Some(self.clone()));
    }
}

thread_local! {
    static THREAD_CANCEL: RefCell<Option<Cancel>> = const { RefCell::new(None) };
}

/// Whether the calling thread's work is no longer wanted.
pub fn interrupted() -> bool {
    stop_signal().is_some()
        || THREAD_CANCEL.with_borrow(|it| it.as_ref().is_some_and(Cancel::is_cancelled))
}

pub enum Poll<T> {
    Ready(T),
    /// Not yet, but the other side is making progress: the deadline starts again.
    Progress,
    Pending,
}

pub struct Wait<'a> {
    /// Completes "waiting for …".
    pub name: &'a str,
    /// How long nothing may happen, and the setting that says so. `None` is for a thread with no
    /// work: it holds nobody up, and ends when its sender does.
    pub limit: Option<(Time, &'a str)>,
    pub cancel: &'a Cancel,
}

impl Wait<'_> {
    /// Calls `poll`, which may block for the time it is given, until it is ready.
    pub fn until<T>(&self, mut poll: impl FnMut(Duration) -> Poll<T>) -> Result<T, Fault> {
        let mut clock = AwakeClock::start();
        while !self.cancel.is_cancelled() {
            match (poll(SLICE), self.limit) {
                (Poll::Ready(value), _) => return Ok(value),
                (Poll::Progress, _) => clock = AwakeClock::start(),
                (Poll::Pending, Some((limit, setting))) if clock.read() > limit.0 => {
                    let name = self.name;
                    let message =
                        format!("no progress for {limit}, waiting for {name} ({setting})");
                    return Err(Fault::new(FaultKind::RankStall, message));
                }
                (Poll::Pending, _) => {}
            }
        }
        Err(self.given_up())
    }

    /// The next value from a channel. Any [`PROGRESS`] restarts the deadline.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Result<T, Fault> {
        let mut seen = PROGRESS.load(Relaxed);
        let received = self.until(|slice| match channel.recv_timeout(slice) {
            Ok(value) => Poll::Ready(Some(value)),
            Err(RecvTimeoutError::Disconnected) => Poll::Ready(None),
            Err(RecvTimeoutError::Timeout) => moved(&PROGRESS, &mut seen),
        });
        received?.ok_or_else(|| self.given_up())
    }

    fn given_up(&self) -> Fault {
        Fault::new(FaultKind::Cancelled, format_args!("gave up waiting for {}", self.name))
    }
}

/// Waits for a thread of this process whose own waits have the deadlines.
pub fn await_thread(name: &str, has_ended: impl Fn() -> bool) {
    _ = Wait { name, limit: None, cancel: &Cancel::default() }.until(|slice| {
        if has_ended() {
            return Poll::Ready(());
        }
        thread::sleep(slice / 20);
        Poll::Pending
    });
}

/// [`Poll::Progress`] if `counter` has changed since it was `seen`.
pub fn moved<T>(counter: &AtomicU64, seen: &mut u64) -> Poll<T> {
    let before = std::mem::replace(seen, counter.load(Relaxed));
    if before == *seen { Poll::Pending } else { Poll::Progress }
}

/// The plugin for which a file is read.
pub struct Reader {
    pub plugin: String,
    /// As reports name it: `dataset plugin "csv"`.
    pub title: String,
}

/// A thread's system call in flight.
struct Call {
    name: Arc<str>,
    /// With the setting that says so.
    limit: (Time, &'static str),
    reader: Option<Arc<Reader>>,
    sample: Option<(usize, u64)>,
    /// When the watchdog first saw it.
    seen: Option<Duration>,
}

impl Call {
    fn stalled(&self) -> Fault {
        let (Self { name, limit: (limit, setting), .. }, reader) = (self, self.reader.as_ref());
        let whose = reader.map(|reader| format!(" for {}", reader.title)).unwrap_or_default();
        let message = format!("{name}{whose} made no progress for {limit} ({setting})");
        let mut fault = Fault::new(FaultKind::Io, message);
        fault.plugin = reader.map(|reader| reader.plugin.clone());
        (fault.set, fault.index) = self.sample.unzip();
        fault
    }
}

type CallSlot = Mutex<Option<Call>>;

static SLOTS: Mutex<Vec<Weak<CallSlot>>> = Mutex::new(Vec::new());

thread_local! {
    static SLOT: Arc<CallSlot> = {
        let slot = Arc::default();
        lock(&SLOTS).push(Arc::downgrade(&slot));
        slot
    };
}

/// Stops the watchdog from watching the calling thread. It is for a thread that nobody waits for
/// without a deadline, and that the process can do without if it gets stuck.
pub fn make_thread_expendable() {
    SLOT.with(|slot| lock(&SLOTS).retain(|other| other.as_ptr() != Arc::as_ptr(slot)));
}

/// Runs a file operation under the watchdog. `name` reads like "reading train.csv".
pub fn blocking<T>(name: impl Into<Arc<str>>, limit: Time, call: impl FnOnce() -> T) -> T {
    blocking_for(None, name.into(), limit, call)
}

pub fn blocking_for<T>(
    reader: Option<Arc<Reader>>,
    name: Arc<str>,
    limit: Time,
    call: impl FnOnce() -> T,
) -> T {
    watched(reader, name, (limit, "limits.io"), call)
}

/// Runs a call that may load native code. A gigabyte of it on a cold disk takes longer than any
/// read should, and shows nothing meanwhile, so it counts as progress for `limits.startup`.
pub fn loading<T>(name: impl Into<Arc<str>>, limits: &Limits, call: impl FnOnce() -> T) -> T {
    watched(None, name.into(), (limits.startup, "limits.startup"), call)
}

fn watched<T>(
    reader: Option<Arc<Reader>>,
    name: Arc<str>,
    limit: (Time, &'static str),
    call: impl FnOnce() -> T,
) -> T {
    SLOT.with(|slot| {
        let sample = thread_status::current_sample();
        let outer =
            lock(slot).replace(Call { name: name.clone(), limit, reader, sample, seen: None });
        let result = thread_status::within(&name, call);
        *lock(slot) = outer;
        result
    })
}

static WATCHDOG: OnceLock<thread::ThreadId> = OnceLock::new();
static ALERT: OnceLock<Fault> = OnceLock::new();

/// Asks the watchdog to end the process for `fault`. Returns whether there is one that can.
pub(crate) fn alert_watchdog(fault: &Fault) -> bool {
    ALERT.get_or_init(|| fault.clone());
    WATCHDOG.get().is_some_and(|&watchdog| watchdog != thread::current().id())
}

/// Starts the thread that calls `on_stuck` when a [`blocking`] call outlasts its limit, or a thread
/// panics. Neither is recoverable, so `on_stuck` must end the process.
pub fn start_watchdog(on_stuck: impl FnOnce(Fault) + Send + 'static) -> io::Result<()> {
    let watch = move || {
        let mut clock = AwakeClock::start();
        loop {
            thread::sleep(SLICE);
            if let Some(fault) = ALERT.get().cloned().or_else(|| overdue(clock.read())) {
                return on_stuck(fault);
            }
        }
    };
    let watchdog = thread::Builder::new().name("watchdog".into()).spawn(watch)?;
    WATCHDOG.get_or_init(|| watchdog.thread().id());
    Ok(())
}

fn overdue(now: Duration) -> Option<Fault> {
    let mut slots = lock(&SLOTS);
    slots.retain(|slot| slot.strong_count() > 0);
    slots.iter().filter_map(Weak::upgrade).find_map(|slot| {
        let mut slot = lock(&slot);
        let call = slot.as_mut()?;
        note_progress();
        (now - *call.seen.get_or_insert(now) > call.limit.0.0).then(|| call.stalled())
    })
}
