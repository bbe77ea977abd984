//! Digests and copies the state on a thread of its own, beside the next step's forward and backward
//! passes, which only read it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use trainer_base::profile::span;
use trainer_base::watch::await_thread;
use trainer_base::{Fault, Handle};
use trainer_control::{Order, Outcome, Phase, Report};
use trainer_executor::{cannot_start, on_device, state};
use trainer_graph::{Layout, StateReader};

use crate::link::Link;

#[derive(Default)]
pub struct Verification(Option<JoinHandle<()>>);

impl Verification {
    /// The thread reports the order as done. The one before must have finished.
    pub fn start(
        link: &'static Link,
        &Order { generation, number, .. }: &Order,
        (state, layout, step): (StateReader, Arc<Layout>, u64),
        copy: Option<Handle>,
    ) -> Result<Self, Fault> {
        let verify = move || {
            let started = Instant::now();
            let digest = span("digesting the state", || state::digest(state, &layout, step, copy));
            let state_digest = Some(digest.unwrap_or_else(|error| link.fail(on_device(error))));
            let outcome = Outcome { state_digest, busy: started.elapsed(), ..Outcome::default() };
            link.report(Report::Done { generation, number, outcome });
        };
        let thread = thread::Builder::new().name("digests".into()).spawn(verify);
        Ok(Self(Some(thread.map_err(cannot_start)?)))
    }

    /// Call it before anything that may change the state, here or on a peer.
    pub fn finish(&mut self, link: &Link) {
        if let Some(thread) = self.0.take().filter(|thread| !thread.is_finished()) {
            link.enter(Phase::Copying);
            await_thread("the state's digest", || thread.is_finished());
        }
    }
}
