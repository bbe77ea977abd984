//! Places in device memory, by bases that are known only when a step runs.

use std::ffi::c_void;

use trainer_graph::ElementType;

use crate::driver::Address;

/// The elements that a thread takes at a time, where sizes and addresses allow it: 128 bits of bfloat16.
pub const LANES: usize = 8;
/// What the libraries want of any address, and what the best of their kernels need.
pub(crate) const ALIGNMENT: usize = 256;

/// The memories whose addresses are not known when a plan is compiled.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bases {
    pub arena: Address,
    pub scratch: Address,
    pub grads: Address,
    /// Changes whenever one of the three may have been freed, though its address may come again.
    pub era: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Base {
    Zero,
    Arena,
    Scratch,
    GradBuffer,
}

/// Device memory that an operation uses: where it starts, and how much of it is touched.
#[derive(Clone, Copy, PartialEq)]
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

    /// In bytes, and no more than an arena promises. So no algorithm is chosen by where a value lies,
    /// which recomputing changes.
    pub fn alignment(self) -> usize {
        1 << (self.offset | 64).trailing_zeros()
    }

    /// Whether it can be moved 128 bits at a time.
    pub fn has_lanes(self) -> bool {
        self.alignment() >= 16
    }

    pub fn part(self, start: usize, bytes: usize) -> Self {
        Self { offset: self.offset + start as u64, bytes, ..self }
    }

    /// For a kernel that touches no more than this much of it.
    pub fn at_most(self, bytes: usize) -> Self {
        self.part(0, bytes.min(self.bytes))
    }
}

/// Device memory, with the type of its elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Typed {
    pub at: Slice,
    pub element: ElementType,
}

impl Typed {
    pub fn count(self) -> usize {
        self.at.bytes / self.element.bytes()
    }

    pub fn is_bf16(self) -> bool {
        self.element == ElementType::BFloat16
    }

    /// Counted in elements.
    pub fn part(self, start: usize, count: usize) -> Self {
        Self {
            at: self.at.part(start * self.element.bytes(), count * self.element.bytes()),
            ..self
        }
    }
}
