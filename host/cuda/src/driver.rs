//! The driver's objects, each released when dropped. A thread must [`enter`] a GPU's context to use them.
//!
//! A device address is a plain number here. A wrong one is an error on the device, which cannot
//! reach the host's memory except through [`Pinned`].

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use std::{slice, thread};

use trainer_base::limits::Time;
use trainer_base::watch::{Cancel, Poll, Wait, note_progress};
use trainer_core::{Error, Result};

use crate::api::driver::*;
use crate::api::{Outcome, call};

pub(crate) type Address = u64;

/// A poll spins this long, which covers a small step, and then naps between looks.
const SPIN: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

/// Makes a GPU's primary context the calling thread's.
pub(crate) fn enter(ordinal: usize, io: Time) -> Result<()> {
    use CUresult::*;
    let (mut device, mut context) = (0, null_mut());
    // SAFETY: the driver is there, and each call writes one value at the most.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        // The process that this one replaces may hold the GPU, or its memory, for a while yet.
        let wait =
            Wait { name: "the GPU", limit: Some((io, "limits.io")), cancel: &Cancel::default() };
        let mut status = cuDevicePrimaryCtxRetain(&mut context, device);
        _ = wait.until(|slice| {
            if !status.is(CUDA_ERROR_DEVICE_UNAVAILABLE) && !status.is(CUDA_ERROR_OUT_OF_MEMORY) {
                return Poll::Ready(());
            }
            thread::sleep(slice);
            status = cuDevicePrimaryCtxRetain(&mut context, device);
            Poll::Pending
        });
        status.check("cuDevicePrimaryCtxRetain")?;
        call!(cuCtxSetCurrent(context))
    }
}

/// Lets a little time pass in a poll that began at `since`.
pub(crate) fn pause(since: Instant) {
    if since.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
}

#[derive(Default)]
pub(crate) struct Memory {
    pub address: Address,
    pub bytes: usize,
}

impl Memory {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address.
        let status = unsafe { cuMemAlloc_v2(&mut address, bytes.max(1)) };
        trainer_core::ensure!(
            !status.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY),
            "out of GPU memory: cannot allocate {} MiB; a smaller train.micro_batch needs less",
            bytes.div_ceil(1 << 20)
        );
        status.check("cuMemAlloc").map(|()| Self { address, bytes })
    }

    /// If it has to grow, what it held is lost and its address changes. Says whether it has.
    pub fn at_least(&mut self, bytes: usize) -> Result<bool> {
        let grows = self.bytes < bytes;
        if grows {
            // The old memory goes first, so that the two never add up.
            *self = Self::default();
            *self = Self::new(bytes)?;
        }
        Ok(grows)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: it is ours. The driver first waits for the work that may use it.
            unsafe { cuMemFree_v2(self.address) };
        }
    }
}

/// Host memory that the device can copy to and from while the host continues.
pub(crate) struct Pinned {
    start: *mut c_void,
    pub bytes: usize,
}

// SAFETY: the driver's objects belong to a context, and not to a thread.
unsafe impl Send for Pinned {}
// SAFETY: likewise.
unsafe impl Send for Stream {}
// SAFETY: likewise.
unsafe impl Send for Event {}

impl Pinned {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: it writes one pointer, to that many bytes.
        unsafe {
            call!(cuMemHostAlloc(&mut start, bytes.max(1), 0))?;
            start.write_bytes(0, bytes);
        }
        Ok(Self { start, bytes })
    }

    /// # Safety
    /// No copy to or from it may be under way while the slice lives.
    pub unsafe fn contents(&mut self) -> &mut [u8] {
        // SAFETY: it is ours and initialised, and the caller keeps the device out.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is ours. The driver first waits for the work that may use it.
        unsafe { cuMemFreeHost(self.start) };
    }
}

pub(crate) struct Stream(pub CUstream);

impl Stream {
    pub fn new() -> Result<Self> {
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        unsafe {
            call!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        }?;
        Ok(Self(stream))
    }

    /// Later work waits for the event, as it was last recorded.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.0, event.0, 0)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(event.0, self.0)) }
    }

    pub fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches only the device's memory.
        unsafe { call!(cuMemsetD8Async(at, 0, bytes, self.0)) }
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches only the device's memory.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.0)) }
    }

    pub fn upload(&self, to: Address, from: &Pinned, bytes: usize) -> Result<()> {
        assert!(bytes <= from.bytes);
        // SAFETY: the bytes are within `from`, whose release waits for the copy.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.start, bytes, self.0)) }
    }

    pub fn download(&self, to: &Pinned, offset: usize, from: Address, bytes: usize) -> Result<()> {
        assert!(offset + bytes <= to.bytes);
        // SAFETY: the bytes are within `to`, whose release waits for the copy.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.start.add(offset), from, bytes, self.0)) }
    }

    /// Records what `enqueue` puts on this stream, and runs none of it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut instance) = (null_mut(), null_mut());
        // Only this thread's calls are restricted, so NCCL's own threads go on.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handles are live, and each call writes one at the most.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.0, mode))?;
            let enqueued = enqueue();
            let ended = call!(cuStreamEndCapture(self.0, &mut graph));
            let made = enqueued
                .and(ended)
                .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut instance, graph, 0)));
            if !graph.is_null() {
                cuGraphDestroy(graph);
            }
            made.map(|()| Graph(instance))
        }
    }

    pub fn launch(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuGraphLaunch(graph.0, self.0)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its work finish.
        unsafe { cuStreamDestroy_v2(self.0) };
    }
}

pub(crate) struct Graph(CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets a launch of it finish.
        unsafe { cuGraphExecDestroy(self.0) };
    }
}

pub(crate) struct Event(CUevent);

impl Event {
    /// One that has never been recorded counts as done.
    pub fn new() -> Result<Self> {
        let mut event = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self(event))
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        match unsafe { cuEventQuery(self.0) } {
            status if status.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            status => status.check("the GPU's work").map(|()| true),
        }
    }

    /// For work that depends on this GPU alone.
    pub fn wait(&self, stall: Time) -> Result<()> {
        let since = Instant::now();
        self.poll(stall, || pause(since))
    }

    /// As [`wait`](Self::wait), with `between` called between two looks.
    pub fn poll(&self, stall: Time, between: impl Fn()) -> Result<()> {
        let limit = Some((stall, "limits.stall"));
        let waited = Wait { name: "the GPU", limit, cancel: &Cancel::default() }.until(|_| {
            // This deadline names the GPU, so the supervisor's must not come first.
            note_progress();
            match self.is_done() {
                Ok(false) => between(),
                done => return Poll::Ready(done),
            }
            Poll::Pending
        });
        waited.map_err(|fault| Error::new(&fault.message))?.map(drop)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it for as long as a stream needs it.
        unsafe { cuEventDestroy_v2(self.0) };
    }
}
