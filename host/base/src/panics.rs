//! A panic on any thread is reported and ends its process. Otherwise others would wait for it
//! forever.

use std::cell::Cell;
use std::io::{Write, stderr};
use std::panic::{
    AssertUnwindSafe, catch_unwind, {self},
};
use std::thread;
use std::time::Duration;

use crate::{Fault, FaultKind, watch};

/// Time for the watchdog to end the process in its own way, as with a last checkpoint. It may never
/// do so, since the thread that has panicked still holds its locks.
const GRACE: Duration = Duration::from_secs(45);

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

pub fn end_process_on_panic(status: u8) {
    panic::set_hook(Box::new(move |panic| {
        if IS_CONTAINED.get() {
            return;
        }
        let message = format!(
            "thread {:?} panicked at {}: {}",
            thread::current().name().unwrap_or_default(),
            panic.location().map(ToString::to_string).unwrap_or_default(),
            panic.payload_as_str().unwrap_or_default()
        );
        let fault = Fault::new(FaultKind::Panic, message).noting("This is a bug in trainer.");
        if watch::alert_watchdog(&fault) {
            thread::sleep(GRACE);
        }
        _ = writeln!(stderr(), "error: {fault}");
        // SAFETY: it runs no exit handler, which might wait for a lock or a GPU.
        unsafe { libc::_exit(status.into()) }
    }));
}

/// Calls a library that may panic on bad input and keeps no state. `None` if it did panic.
pub fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    let outer = IS_CONTAINED.replace(true);
    let result = catch_unwind(AssertUnwindSafe(call));
    IS_CONTAINED.set(outer);
    result.ok()
}
