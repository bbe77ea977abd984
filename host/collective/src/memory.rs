//! How the memory that a machine's ranks share is laid out.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{io, slice};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use trainer_base::SharedFile;

use crate::tree::deepest_stack;

const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
const LINE_FLOATS: usize = LINE / size_of::<f32>();

/// The size of the shared memory, which all its ranks must agree on.
#[derive(Clone, Copy, Debug)]
pub struct ShmLayout {
    /// On this machine.
    pub ranks: usize,
    /// Floats in one gradient buffer.
    pub length: usize,
    /// The most micro-batches in a step.
    pub leaves: usize,
}

/// The memory holds a line for the pulse, a line per rank for its barrier count, and each rank's slots.
impl ShmLayout {
    pub fn allocate(&self) -> io::Result<SharedFile> {
        SharedFile::zeroed("gradients", self.bytes() as u64)
    }

    pub(crate) fn first_slot(&self, rank: usize) -> usize {
        rank * deepest_stack(self.leaves)
    }

    fn slots(&self) -> usize {
        self.first_slot(self.ranks)
    }

    fn offset(&self, slot: usize) -> usize {
        (1 + self.ranks + slot * self.length.div_ceil(LINE_FLOATS)) * LINE
    }

    pub(crate) fn bytes(&self) -> usize {
        self.offset(self.slots())
    }

    /// That rank's share of so many.
    pub(crate) fn columns(&self, rank: usize, floats: usize) -> Range<usize> {
        let lines = floats.div_ceil(LINE_FLOATS);
        let edge = |rank: usize| (lines * rank / self.ranks * LINE_FLOATS).min(floats);
        edge(rank)..edge(rank + 1)
    }
}

pub(crate) struct Memory {
    map: MmapRaw,
    /// In place of the shared slots, for a large gradient of a machine's only rank. Such memory can
    /// have huge pages, which are far quicker to get and to cross.
    own: Option<MmapRaw>,
    pub shm_layout: ShmLayout,
}

impl Memory {
    pub(crate) fn new(map: MmapRaw, shm_layout: ShmLayout) -> Self {
        let is_own = shm_layout.ranks == 1 && shm_layout.length >= HUGE_PAGE;
        let own = is_own.then(|| MmapOptions::new().len(map.len()).no_reserve_swap().map_anon());
        let own = own.and_then(Result::ok).inspect(|own| _ = own.advise(Advice::HugePage));
        Self { map, own: own.map(MmapRaw::from), shm_layout }
    }

    pub(crate) fn pulse(&self) -> &AtomicU64 {
        // SAFETY: the first line is mapped and aligned, and is only ever used as this atomic.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) }
    }

    /// How many barriers a rank has reached.
    pub(crate) fn barrier_count(&self, rank: usize) -> &AtomicU32 {
        assert!(rank < self.shm_layout.ranks);
        // SAFETY: as for the pulse; each rank has a line of its own.
        unsafe { AtomicU32::from_ptr(self.map.as_mut_ptr().add((1 + rank) * LINE).cast()) }
    }

    fn start(&self, slot: usize, columns: &Range<usize>) -> *mut f32 {
        assert!(slot < self.shm_layout.slots() && columns.end <= self.shm_layout.length);
        let bytes = self.shm_layout.offset(slot) + columns.start * size_of::<f32>();
        self.own.as_ref().unwrap_or(&self.map).as_mut_ptr().wrapping_add(bytes).cast()
    }

    /// Gives back the memory of all of a rank's slots but its first.
    ///
    /// # Safety
    /// No process may be using them.
    pub(crate) unsafe fn free_deeper_slots(&self, rank: usize) {
        let (layout, page) = (self.shm_layout, rustix::param::page_size());
        let start = layout.offset(layout.first_slot(rank) + 1).next_multiple_of(page);
        let end = layout.offset(layout.first_slot(rank + 1)) / page * page;
        if start < end {
            // SAFETY: these whole pages lie within those slots. If it fails, they are merely kept.
            _ = unsafe {
                self.map.unchecked_advise_range(UncheckedAdvice::Remove, start, end - start)
            };
        }
    }

    /// # Safety
    /// No process may write these columns of the slot while the slice lives.
    pub(crate) unsafe fn read(&self, slot: usize, columns: &Range<usize>) -> &[f32] {
        // SAFETY: `start` checks the bounds, any bits are floats, and the caller keeps writers out.
        unsafe { slice::from_raw_parts(self.start(slot, columns), columns.len()) }
    }

    /// # Safety
    /// Nothing else, in any process, may use these columns of the slot while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the protocol, not the borrow, makes it exclusive")]
    pub(crate) unsafe fn write(&self, slot: usize, columns: &Range<usize>) -> &mut [f32] {
        // SAFETY: `start` checks the bounds, any bits are floats, and the caller keeps others out.
        unsafe { slice::from_raw_parts_mut(self.start(slot, columns), columns.len()) }
    }
}
