//! Loader threads copy each micro-batch into pinned memory, so that the step's thread only starts
//! its way across the bus.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::cast_slice;
use trainer_base::lock;
use trainer_core::{Batch, Named, Result, Tensor, find, with_elements};

use crate::Settings;
use crate::driver::{self, Pinned};
use crate::slice::ALIGNMENT;

/// Rounded up, since growing what has been allocated waits for the device.
pub(crate) fn room_for(bytes: usize) -> usize {
    bytes.next_power_of_two().min(bytes.next_multiple_of(8 << 20))
}

pub(crate) fn bytes_of(tensor: &Tensor) -> &[u8] {
    with_elements!(&tensor.elements, values => cast_slice(values))
}

/// Pinned memory is never freed, since that waits for the device.
#[derive(Default)]
struct Pool {
    free: Vec<Pinned>,
    bytes: usize,
}

/// Any thread may use it.
#[derive(Clone)]
pub struct Stager {
    pool: Arc<Mutex<Pool>>,
    settings: Settings,
}

/// A micro-batch's tensors, end to end.
pub struct Staged {
    /// Until it is dropped.
    pinned: Option<Pinned>,
    spans: Named<Range<usize>>,
    pool: Arc<Mutex<Pool>>,
}

impl Stager {
    pub fn new(settings: Settings) -> Self {
        Self { pool: Arc::default(), settings }
    }

    /// `None` if that would pin too much. The step's thread then makes the copy.
    pub fn stage(&self, batch: &Batch) -> Option<Staged> {
        let (mut spans, mut end) = (Vec::new(), 0);
        for (name, tensor) in &batch.tensors {
            spans.push((name.clone(), end..end + tensor.bytes()));
            end += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        let mut pinned = self.take(end)?.ok()?;
        // SAFETY: what is in the pool has landed.
        let contents = unsafe { pinned.contents() };
        for ((_, span), (_, tensor)) in spans.iter().zip(&batch.tensors) {
            contents[span.clone()].copy_from_slice(bytes_of(tensor));
        }
        Some(Staged { pinned: Some(pinned), spans, pool: self.pool.clone() })
    }

    fn take(&self, bytes: usize) -> Option<Result<Pinned>> {
        let (Settings { ordinal, limits, .. }, mut pool) = (self.settings, lock(&self.pool));
        if let Some(at) = pool.free.iter().position(|it| it.bytes >= bytes) {
            return Some(Ok(pool.free.swap_remove(at)));
        }
        // As much again as is prefetched, for those that are on their way to the device.
        let room = room_for(bytes);
        pool.bytes = Some(pool.bytes + room).filter(|all| all / 2 <= limits.prefetch.bytes())?;
        drop(pool);
        Some(driver::enter(ordinal, limits.io).and_then(|()| Pinned::new(room)))
    }
}

impl Staged {
    pub(crate) fn span_of(&self, name: &str) -> Option<Range<usize>> {
        find(&self.spans, name).ok().cloned()
    }

    pub(crate) fn pinned(&self) -> &Pinned {
        self.pinned.as_ref().expect("it has not been dropped")
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        lock(&self.pool).free.extend(self.pinned.take());
    }
}
