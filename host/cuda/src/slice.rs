//! Places in device memory, by bases that are known only when a step runs.

use std::ffi::c_void;

use crate::driver::Address;

/// The memories whose addresses are not known when a plan is compiled.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bases {
    pub arena: Address,
    pub scratch: Address,
    pub grads: Address,
    /// Changes whenever one of the three may have been freed, though its address may come again.
    pub era: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Base {
    Zero,
    Arena,
    Scratch,
    GradBuffer,
}

/// Device memory that an operation uses: where it starts, and how much of it is touched.
#[derive(Clone, Copy)]
pub(crate) struct Slice {
    base: Base,
    offset: u64,
    pub bytes: usize,
}

impl Slice {
    pub fn new(base: Base, offset: usize, bytes: usize) -> Self {
        Self { base, offset: offset as u64, bytes }
    }

    pub fn at(address: Address, bytes: usize) -> Self {
        Self { base: Base::Zero, offset: address, bytes }
    }

    pub fn address(self, bases: &Bases) -> Address {
        self.offset
            + match self.base {
                Base::Zero => 0,
                Base::Arena => bases.arena,
                Base::Scratch => bases.scratch,
                Base::GradBuffer => bases.grads,
            }
    }

    pub fn pointer(self, bases: &Bases) -> *mut c_void {
        self.address(bases) as *mut c_void
    }

    /// Every base is aligned to [`ALIGNMENT`](crate::compile::ALIGNMENT).
    pub fn is_aligned_to(self, bytes: u64) -> bool {
        self.offset.is_multiple_of(bytes)
    }

    pub fn part(self, start: usize, bytes: usize) -> Self {
        Self { offset: self.offset + start as u64, bytes, ..self }
    }

    /// For a kernel that touches no more than this much of it.
    pub fn at_most(self, bytes: usize) -> Self {
        self.part(0, bytes.min(self.bytes))
    }
}
