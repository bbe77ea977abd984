//! The signals that stop a run. The handler is our own, since the runtime sees no signal while its
//! thread is inside a plugin.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use trainer_base::watch::request_stop;

/// The last four are a closed terminal, and the warnings that cluster schedulers send before a kill.
const STOPPING: [libc::c_int; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU];

/// A wrapper such as `timeout` signals its child and then the group, which is one request.
const ECHO: Duration = Duration::from_millis(20);

/// When the first signal came, in microseconds.
static FIRST: AtomicU64 = AtomicU64::new(0);

static HAS_WORK_TO_SAVE: AtomicBool = AtomicBool::new(false);

extern "C" fn on_signal(signal: libc::c_int) {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let first = FIRST.compare_exchange(0, now.as_micros() as u64, Relaxed, Relaxed).err();
    // Only a person is impatient; a scheduler that repeats SIGTERM still wants the checkpoint.
    let is_impatient = |first| signal == libc::SIGINT && now > Duration::from_micros(first) + ECHO;
    if !HAS_WORK_TO_SAVE.load(Relaxed) || first.is_some_and(is_impatient) {
        // SAFETY: `_exit` is async-signal-safe. The kernel then kills the ranks.
        unsafe { libc::_exit(128 + signal) }
    } else if first.is_none() {
        request_stop(signal as u8);
    }
}

/// From now on a signal asks for a checkpoint. Until now it ended a process that had changed nothing.
pub fn stop_gently() {
    HAS_WORK_TO_SAVE.store(true, Relaxed);
}

pub fn catch() {
    // SAFETY: ignoring a signal runs no code.
    let is_under_nohup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
    for signal in STOPPING.into_iter().filter(|&it| it != libc::SIGHUP || !is_under_nohup) {
        // SAFETY: the handler only reads the clock, uses atomics and exits.
        unsafe { libc::signal(signal, on_signal as *const () as libc::sighandler_t) };
    }
    // SAFETY: ignoring a signal runs no code. A write past `ulimit -f` then fails as on a full disk.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Terminals and schedulers signal the whole job. Stopping is the supervisor's to decide.
/// This is safe between fork and exec.
pub fn ignore_in_rank() {
    for signal in STOPPING {
        // SAFETY: ignoring a signal runs no code, and `signal` is async-signal-safe.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
