//! Threads that load micro-batches ahead of need, and hand them over in the order asked.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{io, thread};

use trainer_base::watch::{Cancel, Poll, Wait, lock};
use trainer_base::{Fault, FaultKind, Limits};
use trainer_core::Batch;

use crate::{Load, Pipeline, Source};

struct Job {
    source: usize,
    load: Load,
    reply: SyncSender<Result<Batch, Fault>>,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// Bytes loaded and not yet taken.
    held: usize,
}

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    cancel: Cancel,
    limits: Limits,
}

pub struct Loader(Arc<Shared>);

/// A micro-batch on its way. Take these in the order they were asked for.
pub struct Loaded {
    shared: Arc<Shared>,
    reply: Receiver<Result<Batch, Fault>>,
}

impl Loader {
    pub fn start(sources: &[Source], threads: usize, limits: Limits) -> io::Result<Self> {
        let (queue, changed, cancel) = Default::default();
        let loader = Self(Arc::new(Shared { queue, changed, cancel, limits }));
        for number in 0..threads {
            let (shared, sources) = (loader.0.clone(), sources.to_vec());
            let thread = thread::Builder::new().name(format!("loader {number}"));
            thread.spawn(move || shared.serve(&sources))?;
        }
        Ok(loader)
    }

    /// Asks for a micro-batch of `sources[source]`.
    pub fn request(&self, source: usize, load: Load) -> Loaded {
        let (sender, reply) = sync_channel(1);
        lock(&self.0.queue).jobs.push_back(Job { source, load, reply: sender });
        self.0.changed.notify_one();
        Loaded { shared: self.0.clone(), reply }
    }
}

/// The threads are abandoned, not joined: one may be inside a read that never returns.
impl Drop for Loader {
    fn drop(&mut self) {
        self.0.cancel.cancel();
    }
}

impl Loaded {
    pub fn take(self) -> Result<Batch, Fault> {
        let Shared { queue, changed, cancel, limits } = &*self.shared;
        let limit = Some((limits.stall, "limits.stall"));
        let batch = Wait { name: "a loader thread", limit, cancel }.receive(&self.reply)??;
        let mut queue = lock(queue);
        let was_full = queue.held >= limits.prefetch.bytes();
        queue.held -= bytes(&batch);
        if was_full {
            changed.notify_all();
        }
        Ok(batch)
    }
}

impl Shared {
    fn serve(&self, sources: &[Source]) {
        let mut pipelines: Vec<Option<Pipeline>> = sources.iter().map(|_| None).collect();
        while let Ok(Job { source, load, reply }) = self.next_job() {
            // A pipeline goes back in its place only after a success, so a fault leaves none behind.
            let attempt = AssertUnwindSafe(|| {
                let opened = pipelines[source].take();
                let mut pipeline = opened.map_or_else(|| Pipeline::open(&sources[source]), Ok)?;
                let batch = pipeline.load(&load)?;
                pipelines[source] = Some(pipeline);
                lock(&self.queue).held += bytes(&batch);
                Ok(batch)
            });
            let died = |_| Err(Fault::new(FaultKind::RankExit, "a loader thread panicked"));
            if reply.send(catch_unwind(attempt).unwrap_or_else(died)).is_err() {
                return;
            }
        }
    }

    /// Jobs start in order, so the one that is needed next is never kept out by later ones.
    fn next_job(&self) -> Result<Job, Fault> {
        let can_start =
            |queue: &Queue| !queue.jobs.is_empty() && queue.held < self.limits.prefetch.bytes();
        Wait { name: "samples to load", limit: None, cancel: &self.cancel }.until(|slice| {
            let woken =
                self.changed.wait_timeout_while(lock(&self.queue), slice, |q| !can_start(q));
            let (mut queue, _) = woken.unwrap_or_else(PoisonError::into_inner);
            let job = if can_start(&queue) { queue.jobs.pop_front() } else { None };
            job.map_or(Poll::Pending, Poll::Ready)
        })
    }
}

fn bytes(batch: &Batch) -> usize {
    let texts = batch.texts.iter().flat_map(|(_, texts)| texts).map(String::len);
    batch.tensors.iter().map(|(_, tensor)| tensor.bytes()).chain(texts).sum()
}
