//! Short waits at exit, which give up rather than hang.

use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::thread;

use crate::limits::Time;
use crate::watch::{Cancel, Poll, Wait};

/// Runs `work` on a thread that is abandoned if it keeps an exiting process waiting.
pub fn briefly(name: &str, limit: Time, work: impl FnOnce() + Send + 'static) {
    let (done, finished) = sync_channel(1);
    let worker = thread::Builder::new().spawn(move || {
        work();
        _ = done.send(());
    });
    if worker.is_ok() {
        wait_briefly(name, limit, &finished);
    }
}

pub fn wait_briefly(name: &str, limit: Time, done: &Receiver<()>) {
    let wait = Wait { name, limit: Some((limit, "shutdown")), cancel: &Cancel::default() };
    _ = wait.until(|slice| match done.recv_timeout(slice) {
        Err(RecvTimeoutError::Timeout) => Poll::Pending,
        _ => Poll::Ready(()),
    });
}
