//! A non-blocking NCCL communicator, whose every wait is ours: polled, cancellable, and under a
//! deadline. NCCL itself may say nothing of a peer that has died.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use trainer_base::limits::Time;
use trainer_base::watch::{Cancel, Poll, WAITING, Wait, blocking};
use trainer_base::{Fault, FaultKind, Limits};
use trainer_collective::TIMEOUT_SETTING;
use trainer_core::Error;

use crate::api::nccl::*;
use crate::api::{Outcome, call};
use crate::driver::{Address, Event, Stream, pause};

type Result<T> = std::result::Result<T, Fault>;

pub(crate) fn on_device(error: Error) -> Fault {
    Fault::new(FaultKind::Device, error)
}

/// Its size and this rank's place in it, and how long it waits.
#[derive(Clone)]
pub struct GroupOptions {
    pub rank: usize,
    pub ranks: usize,
    /// In a sharded run, the floats of the all-reduce's buffer, which is then no whole gradient.
    pub chunk: Option<usize>,
    /// For peers that have all passed the host's barrier, so only their GPUs and the transport are
    /// awaited.
    pub patience: Time,
    pub cancel: Cancel,
}

pub(crate) struct Communicator {
    comm: Comm,
    pub stream: Stream,
    options: GroupOptions,
    limits: Limits,
}

pub(crate) enum Transfer {
    Send { from: Address, floats: usize, peer: usize },
    Receive { to: Address, floats: usize, peer: usize },
}

impl Communicator {
    /// `broadcast` gives every rank the first one's bytes.
    pub fn join(
        broadcast: impl FnOnce(&mut [u8]) -> Result<()>,
        options: GroupOptions,
        limits: Limits,
    ) -> Result<Self> {
        let mut id = UniqueId([0; 128]);
        if options.rank == 0 {
            // SAFETY: it writes one id.
            unsafe { call!(ncclGetUniqueId(&mut id)) }.map_err(on_device)?;
        }
        broadcast(&mut id.0)?;
        let (rank, ranks, mut config) =
            (options.rank as c_int, options.ranks as c_int, Config::non_blocking());
        let mut this =
            Self { comm: null_mut(), stream: Stream::new().map_err(on_device)?, options, limits };
        // SAFETY: it reads the config and writes the handle before it returns.
        let code = unsafe { ncclCommInitRankConfig(&mut this.comm, ranks, id, rank, &mut config) };
        this.settle(code, "ncclCommInitRankConfig")?;
        Ok(this)
    }

    /// All at once, since a send ends only when its receive has begun.
    pub fn exchange(&self, transfers: &[Transfer]) -> Result<()> {
        let (comm, stream) = (self.comm, self.stream.0);
        // SAFETY: the communicator is live and settled, and the addresses are the device's.
        unsafe {
            self.check(ncclGroupStart(), "ncclGroupStart")?;
            let queued = transfers.iter().try_for_each(|transfer| match *transfer {
                Transfer::Send { from, floats, peer } => {
                    let code = ncclSend(from as _, floats, FLOAT32, peer as _, comm, stream);
                    self.check(code, "ncclSend")
                }
                Transfer::Receive { to, floats, peer } => {
                    let code = ncclRecv(to as _, floats, FLOAT32, peer as _, comm, stream);
                    self.check(code, "ncclRecv")
                }
            });
            let code = ncclGroupEnd();
            queued.and_then(|()| self.settle(code, "ncclGroupEnd"))
        }
    }

    /// Rank `r`'s `floats` lie `r * floats` into `all`, and every rank gets them all.
    pub fn all_gather(&self, all: Address, floats: usize) -> Result<()> {
        let own = all + (self.options.rank * floats * size_of::<f32>()) as u64;
        // SAFETY: the communicator is live and settled, and the addresses are the device's.
        let code =
            unsafe { ncclAllGather(own as _, all as _, floats, FLOAT32, self.comm, self.stream.0) };
        self.settle(code, "ncclAllGather")
    }

    pub fn all_reduce(&self, at: Address, floats: usize) -> Result<()> {
        // SAFETY: the communicator is live and settled, and the address is the device's.
        let code = unsafe {
            ncclAllReduce(at as _, at as _, floats, FLOAT32, SUM, self.comm, self.stream.0)
        };
        self.settle(code, "ncclAllReduce")
    }

    /// Until an operation is enqueued, neither NCCL nor its stream may be given another.
    fn settle(&self, code: Status, call: &str) -> Result<()> {
        self.check(code, call)?;
        if code == IN_PROGRESS { self.poll(call, |state| Ok(state != IN_PROGRESS)) } else { Ok(()) }
    }

    /// For an event that is recorded behind its operations.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.poll("NCCL's all-reduce", |_| event.is_done().map_err(|error| self.blame(error)))
    }

    /// A timeout is a stall, and no fault of this device: any rank may be its cause.
    fn poll(&self, what: &str, is_done: impl Fn(Status) -> Result<bool>) -> Result<()> {
        let GroupOptions { patience, cancel, .. } = &self.options;
        let look = || {
            let mut state = SUCCESS;
            // SAFETY: the communicator is live, and it writes one integer.
            self.check(unsafe { ncclCommGetAsyncError(self.comm, &mut state) }, what)?;
            self.check(state, what).and_then(|()| is_done(state))
        };
        let (since, limit) = (Instant::now(), Some((*patience, TIMEOUT_SETTING)));
        Wait { name: what, limit, cancel }.until(|_| {
            WAITING.fetch_add(1, Relaxed);
            match look() {
                Ok(false) => pause(since),
                done => return Poll::Ready(done.map(drop)),
            }
            Poll::Pending
        })?
    }

    fn check(&self, code: Status, call: &str) -> Result<()> {
        code.check(call).map_err(|error| self.blame(error))
    }

    /// A peer that dies may show as an error here first, and then the supervisor is about to say so.
    fn blame(&self, error: Error) -> Fault {
        let ours = || on_device(error).noting("With NCCL_DEBUG=WARN set, NCCL says why.");
        self.await_halt().unwrap_or_else(ours)
    }

    fn await_halt(&self) -> Option<Fault> {
        let limit = Some((self.limits.silence, "limits.silence"));
        let wait = Wait { name: "a halt from the supervisor", limit, cancel: &self.options.cancel };
        let waited = wait.until(|slice| {
            WAITING.fetch_add(1, Relaxed);
            std::thread::sleep(slice);
            Poll::<()>::Pending
        });
        waited.err().filter(|fault| fault.kind == FaultKind::Cancelled)
    }
}

/// An abort can hang. The watchdog then ends the process, which is the one sure way out.
impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.comm.is_null() {
            // SAFETY: it is ours, and no other thread is inside NCCL.
            blocking("aborting the NCCL communicator", self.limits.io, || unsafe {
                ncclCommAbort(self.comm)
            });
        }
    }
}
