//! Digests and copies the state on a thread of its own, beside the next step's forward and backward
//! passes, which only read it.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use trainer_base::profile::span;
use trainer_base::watch::await_thread;
use trainer_base::{Fault, Handle};
use trainer_control::{Order, Outcome, Phase, Report, StateDigest, StateId};
use trainer_executor::state::StatePart;
use trainer_executor::{cannot_start, on_device, state};
use trainer_graph::StateReader;

use crate::link::Link;
use crate::protocol::Message;

/// A device's state, what part of the whole that is, and its step.
type HeldState = (StateReader, Arc<StatePart>, u64);

/// Also writes its share of the copy `into`, and says so.
pub fn digest_state(
    link: &Link,
    (reader, part, step): HeldState,
    into: Option<(StateId, Handle)>,
) -> trainer_core::Result<StateDigest> {
    let state_digest = state::digest(reader, &part, step, into.map(|(_, handle)| handle))?;
    into.inspect(|&(id, _)| link.send(&Message::Copied { id, spans: part.written.clone() }));
    Ok(state_digest)
}

#[derive(Default)]
pub struct Verification(Option<JoinHandle<()>>);

impl Verification {
    /// The thread reports the order as done. The one before must have finished.
    pub fn start(
        link: &'static Link,
        &Order { generation, number, .. }: &Order,
        state: HeldState,
        copy: Option<(StateId, Handle)>,
    ) -> Result<Self, Fault> {
        let verify = move || {
            let started = Instant::now();
            let digest = span("digesting the state", || digest_state(link, state, copy));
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
