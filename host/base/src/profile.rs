//! Where a process's time goes: totals that are always kept, and spans while tracing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use serde::{Deserialize, Serialize};

use crate::limits::WAITING_SPANS;
use crate::{lock, wall_clock};

/// What a rank's step thread spends its time on.
#[derive(Clone, Copy)]
pub enum TimeCategory {
    Loading,
    Compute,
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PluginId {
    pub kind: String,
    pub plugin: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub thread: String,
    pub name: String,
    /// Since the Unix epoch.
    pub start: Duration,
    pub length: Duration,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    /// By [`TimeCategory`].
    pub categories: [Duration; 3],
    /// Over all threads.
    pub plugins: BTreeMap<Arc<PluginId>, Duration>,
    pub spans: Vec<Span>,
}

#[derive(Default)]
struct Profiler {
    profile: Profile,
    open: Option<(TimeCategory, Instant)>,
}

impl Profiler {
    /// The clock is read before the lock is taken: a heartbeat takes it too, and must not be held up.
    fn switch_to(&mut self, category: Option<TimeCategory>, now: Instant) {
        if let Some((closed, since)) = mem::replace(&mut self.open, category.map(|it| (it, now))) {
            self.profile.categories[closed as usize] += now - since;
        }
    }
}

static PROFILER: LazyLock<Mutex<Profiler>> = LazyLock::new(Mutex::default);
static IS_TRACING: AtomicBool = AtomicBool::new(false);
/// Read once, so that spans nest even if the clock is set.
static ORIGIN: LazyLock<(Instant, Duration)> = LazyLock::new(|| (Instant::now(), wall_clock()));

thread_local! {
    static ACTIVITY: RefCell<Option<(String, Instant)>> = const { RefCell::new(None) };
}

/// Takes everything recorded since the last call.
pub fn take() -> Profile {
    let (now, mut profiler) = (Instant::now(), lock(&PROFILER));
    let open = profiler.open.map(|(category, _)| category);
    profiler.switch_to(open, now);
    mem::take(&mut profiler.profile)
}

pub fn switch_to(category: Option<TimeCategory>) {
    let now = Instant::now();
    lock(&PROFILER).switch_to(category, now);
}

pub fn time_plugin<T>(plugin_id: &Arc<PluginId>, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    let spent = start.elapsed();
    *lock(&PROFILER).profile.plugins.entry(plugin_id.clone()).or_default() += spent;
    result
}

pub fn start_tracing() {
    LazyLock::force(&ORIGIN);
    IS_TRACING.store(true, Relaxed);
}

/// Records `work` as a span.
pub fn span<T>(name: impl Display, work: impl FnOnce() -> T) -> T {
    let (start, result) = (IS_TRACING.load(Relaxed).then(Instant::now), work());
    start.inspect(|&start| note_span(name.to_string(), start));
    result
}

/// Starts a new span for the calling thread, and records the previous one unless it was idle.
pub(crate) fn begin(activity: &str) {
    if IS_TRACING.load(Relaxed) {
        ACTIVITY.take().into_iter().for_each(|(name, start)| note_span(name, start));
        ACTIVITY.set((activity != "idle").then(|| (activity.into(), Instant::now())));
    }
}

fn note_span(name: String, start: Instant) {
    let (length, thread) = (start.elapsed(), thread::current().name().unwrap_or("other").into());
    let spans = &mut lock(&PROFILER).profile.spans;
    if spans.len() < WAITING_SPANS {
        spans.push(Span { thread, name, start: ORIGIN.1 + (start - ORIGIN.0), length });
    }
}
