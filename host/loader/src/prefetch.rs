//! Threads that prefetch micro-batches, and deliver them in the order requested.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use trainer_base::memory::Holding;
use trainer_base::thread_status::{
    StatusTable, {self},
};
use trainer_base::watch::{Cancel, Poll, Wait, interrupted};
use trainer_base::{Fault, Limits, lock};
use trainer_core::Batch;
use trainer_sandbox::{Note, Restartable, SampleRead, retry_by_sample};

use crate::{Load, Pipeline, Source};

/// How long a file may be missing, as while it is replaced or its mount recovers, before its sample
/// is blamed.
const ABSENCE: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(200);

pub struct Request {
    /// Which of the loader's sources.
    pub set: usize,
    pub load: Load,
    /// For reports.
    pub step: Option<u64>,
    /// Drops the request, and interrupts a plugin that is working on it.
    pub cancel: Cancel,
}

struct Job {
    request: Arc<Request>,
    reply: SyncSender<Reply>,
}

type Reply = (Result<(Ready, Lease), Fault>, LoadStats);

/// A device's own copy of a micro-batch.
pub type Staged = Box<dyn Any + Send>;
/// Makes that copy, on a loader thread.
pub type Stager = Arc<dyn Fn(&Batch) -> Option<Staged> + Send + Sync>;

pub struct Ready {
    pub batch: Batch,
    pub staged: Option<Staged>,
}

impl From<Batch> for Ready {
    fn from(batch: Batch) -> Self {
        Self { batch, staged: None }
    }
}

/// What it took to load a micro-batch, or to fail to.
#[derive(Default)]
pub struct LoadStats {
    /// How long its thread worked on it.
    pub time: Duration,
    pub reads: Vec<SampleRead>,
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
    holding: Holding,
    stager: Option<Stager>,
}

/// A batch's part of the prefetch budget, given back whether the batch is taken or dropped.
struct Lease {
    shared: Arc<Shared>,
    bytes: usize,
}

pub struct Loader(Arc<Shared>);

/// A micro-batch on its way. Take or drop these in the order they were asked for.
pub struct Loaded {
    pub request: Arc<Request>,
    reply: Receiver<Reply>,
    limits: Limits,
}

impl Loader {
    /// The threads use the status table's slots from 1 on. `on_retry` is told at once of each
    /// failure that they retry.
    pub fn start(
        sources: &[Source],
        threads: usize,
        limits: Limits,
        status_table: &Arc<StatusTable>,
        stager: Option<Stager>,
        on_retry: impl Fn(Note, &Request) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let (queue, changed, cancel) = Default::default();
        let holding = Holding::new("prefetched micro-batches");
        let loader = Self(Arc::new(Shared { queue, changed, cancel, limits, holding, stager }));
        for number in 0..threads {
            let (shared, sources) = (loader.0.clone(), sources.to_vec());
            let (status_table, on_retry) = (status_table.clone(), on_retry.clone());
            thread::Builder::new().name(format!("loader {number}")).spawn(move || {
                status_table.register(1 + number);
                shared.serve(sources, on_retry);
            })?;
        }
        Ok(loader)
    }

    pub fn request(&self, request: Request) -> Loaded {
        let ((sender, reply), request) = (sync_channel(1), Arc::new(request));
        lock(&self.0.queue).jobs.push_back(Job { request: request.clone(), reply: sender });
        self.0.changed.notify_one();
        Loaded { request, reply, limits: self.0.limits }
    }
}

/// The threads are abandoned, not joined: one may be inside a read that never returns.
impl Drop for Loader {
    fn drop(&mut self) {
        self.0.cancel.cancel();
    }
}

impl Loaded {
    /// Adds to `stats`.
    pub fn take(&self, stats: &mut LoadStats) -> Result<Ready, Fault> {
        let (limit, cancel) = (Some((self.limits.stall, "limits.stall")), &self.request.cancel);
        let (loaded, LoadStats { time, reads }) =
            Wait { name: "a loader thread", limit, cancel }.receive(&self.reply)?;
        stats.time += time;
        stats.reads.extend(reads);
        loaded.map(|(ready, _lease)| ready)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Shared { queue, changed, limits, holding, .. } = &*self.shared;
        let mut queue = lock(queue);
        if queue.held >= limits.prefetch.bytes() {
            changed.notify_all();
        }
        queue.held -= self.bytes;
        holding.set(queue.held);
    }
}

impl Shared {
    fn serve(self: Arc<Self>, sources: Vec<Source>, on_retry: impl Fn(Note, &Request)) {
        let mut pipelines: Vec<_> = sources.into_iter().map(Pipeline::restartable).collect();
        while let Ok(Job { request, reply }) = self.next_job() {
            if request.cancel.is_cancelled() {
                continue;
            }
            request.cancel.bind_to_thread();
            thread_status::begin("loading");
            let (started, mut reads) = (Instant::now(), Vec::new());
            let loaded = load(&mut pipelines[request.set], &request, &on_retry, &mut reads);
            thread_status::begin("idle");
            // Nobody waits for it if its generation has ended.
            _ = reply.send((
                loaded.map(|it| self.leased(it)),
                LoadStats { time: started.elapsed(), reads },
            ));
        }
    }

    fn leased(self: &Arc<Self>, batch: Batch) -> (Ready, Lease) {
        let staged = self.stager.as_ref().and_then(|stage| stage(&batch));
        let texts = batch.texts.iter().flat_map(|(_, texts)| texts).map(String::len);
        let bytes = batch.tensors.iter().map(|(_, tensor)| tensor.bytes()).chain(texts).sum();
        let mut queue = lock(&self.queue);
        queue.held += bytes;
        self.holding.set(queue.held);
        (Ready { batch, staged }, Lease { shared: self.clone(), bytes })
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

fn load(
    pipeline: &mut Restartable<Pipeline>,
    request: &Request,
    on_retry: impl Fn(Note, &Request),
    reads: &mut Vec<SampleRead>,
) -> Result<Batch, Fault> {
    let on_retry = |note| on_retry(note, request);
    let (mut is_retry, mut patience) = (false, ABSENCE);
    retry_by_sample(&request.load.indices(), on_retry, |place| {
        let alone = place.map(|place| request.load.alone(place));
        let load = alone.as_ref().unwrap_or(&request.load);
        thread_status::hold(request.set, &load.indices());
        let way = if is_retry { Pipeline::load_carefully } else { Pipeline::load };
        is_retry = true;
        loop {
            if place.is_none() {
                reads.clear();
            }
            let loaded = pipeline.call(|pipeline| {
                let loaded = way(pipeline, load);
                reads.extend(pipeline.take_reads());
                loaded
            });
            match loaded {
                Err(fault) if fault.missing_file && !patience.is_zero() && !interrupted() => {
                    thread_status::within("waiting for a file that is missing or changed", || {
                        thread::sleep(LOOK_AGAIN)
                    });
                    patience = patience.saturating_sub(LOOK_AGAIN);
                }
                loaded => return loaded,
            }
        }
    })
}
