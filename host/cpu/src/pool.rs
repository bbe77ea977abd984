//! A small thread pool that allocates nothing once it is started.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use trainer_core::Result;

// A thread that waits spins for about as long as a task takes, since on a busy machine a yield
// costs it a whole time slice. A helper then yields for a while before it parks.
const SPINS: u32 = 1024;
const YIELDS: u32 = 64;

// The gate's fields: how many helpers are inside the job, whether more may enter, and its number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 31;
const NUMBER_SHIFT: u32 = 32;

/// Takes the number of a task, and that of the thread it runs on.
pub(crate) type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// How many tasks of one thread's share are taken. It has a cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Taken(AtomicUsize);

struct Job<'a> {
    tasks: usize,
    shares: &'a [Taken],
    work: Work<'a>,
    progress: &'a AtomicU64,
    panicked: AtomicBool,
}

impl Job<'_> {
    /// Its own share first, so that from kernel to kernel a thread meets the data in its own cache.
    fn take_part(&self, thread: usize) {
        let count = self.shares.len();
        let finished = catch_unwind(AssertUnwindSafe(|| {
            for share in (thread..count).chain(0..thread) {
                let [start, end] = [share, share + 1].map(|it| (it * self.tasks).div_ceil(count));
                let claim = || Some(start + self.shares[share].0.fetch_add(1, Relaxed));
                while let Some(task) = claim().filter(|&task| task < end) {
                    (self.work)(task, thread);
                    self.progress.fetch_add(1, Relaxed);
                }
            }
        }));
        self.panicked.fetch_or(finished.is_err(), Relaxed);
    }
}

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    /// Valid from when the gate opens until it is closed and empty.
    job: AtomicPtr<Job<'static>>,
    stopped: AtomicBool,
}

impl Shared {
    fn help(&self, thread: usize) {
        let (mut last_job, mut waits) = (0, 0);
        while !self.stopped.load(Acquire) {
            let gate = self.gate.load(Relaxed);
            if gate & OPEN == 0 || gate >> NUMBER_SHIFT == last_job {
                if waits < SPINS + YIELDS { wait(&mut waits) } else { thread::park() }
            } else if self.gate.compare_exchange(gate, gate + 1, Acquire, Relaxed).is_ok() {
                // SAFETY: this thread is counted as inside, and `Pool::run` keeps the job alive
                // until nobody is.
                unsafe { &*self.job.load(Relaxed) }.take_part(thread);
                self.gate.fetch_sub(1, Release);
                (last_job, waits) = (gate >> NUMBER_SHIFT, 0);
            }
        }
    }
}

fn wait(waits: &mut u32) {
    if *waits < SPINS {
        std::hint::spin_loop()
    } else {
        thread::yield_now()
    }
    *waits = waits.saturating_add(1);
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    /// Held while the helpers have a job.
    shares: Mutex<Vec<Taken>>,
    progress: &'static AtomicU64,
}

impl Pool {
    /// The caller of [`run`](Self::run) counts as one of the threads.
    pub fn new(threads: usize, progress: &'static AtomicU64) -> Result<Self> {
        let shares = Mutex::new((0..threads).map(|_| Taken::default()).collect());
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new(), shares, progress };
        let (starting, all_started) = mpsc::channel::<()>();
        for thread in 1..threads {
            let (shared, starting) = (Arc::clone(&pool.shared), starting.clone());
            let builder = thread::Builder::new().name(format!("kernel-{thread}"));
            pool.helpers.push(builder.spawn(move || {
                drop(starting);
                shared.help(thread);
            })?);
        }
        // A thread allocates as it starts, which must not fall into a step.
        drop(starting);
        let _ = all_started.recv();
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    /// Runs each task once, on whichever thread is free. A helper that is slow to wake is not
    /// waited for. Tasks must not use the pool themselves.
    pub fn run(&self, tasks: usize, work: Work) {
        let mut all = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        all.fill_with(Taken::default);
        let shares = if tasks > 1 { &all[..] } else { &all[..1] };
        let job = Job { tasks, shares, work, progress: self.progress, panicked: false.into() };
        if shares.len() == 1 {
            job.take_part(0)
        } else {
            self.share(&job)
        }
        assert!(!job.panicked.into_inner(), "a kernel panicked");
    }

    fn share(&self, job: &Job) {
        let gate = &self.shared.gate;
        self.shared.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        gate.fetch_add((1 << NUMBER_SHIFT) + OPEN, Release);
        self.helpers.iter().take(job.tasks - 1).for_each(|helper| helper.thread().unpark());

        job.take_part(0);
        gate.fetch_and(!OPEN, AcqRel);
        let mut waits = 0;
        while gate.load(Acquire) & INSIDE != 0 {
            wait(&mut waits);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            // A helper catches its tasks' panics, so it has none to report.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static PROGRESS: AtomicU64 = AtomicU64::new(0);

    #[test]
    fn every_task_runs_once() {
        let pool = Pool::new(3, &PROGRESS).unwrap();
        for tasks in (0..2000).map(|round| round % 17) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.into_iter().all(|count| count.into_inner() == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(2, &PROGRESS).unwrap();
        let run =
            |bad| catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert!(task != bad))));
        assert!(run(5).is_err() && run(8).is_ok());
    }
}
