//! Turns a plan's buffers into slices.

use std::marker::PhantomData;
use std::{array, ptr, slice};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use trainer_core::{Tensor, with_elements};
use trainer_graph::{Buffer, Place};

/// No kernel but a chain has more.
pub(crate) const MOST_OUTPUTS: usize = 3;

/// Everything that a plan's buffers can lie in.
#[derive(Default)]
pub(crate) struct Memory<'a> {
    pub arena: &'a mut [f32],
    pub grads: Access<'a>,
    pub state: Access<'a>,
    pub frozen: &'a [u8],
    pub constants: &'a [Tensor],
}

/// A backward pass writes the gradient buffer and reads the state, and an update does the reverse.
pub(crate) enum Access<'a> {
    Read(&'a [f32]),
    Write(&'a mut [f32]),
}

impl Default for Access<'_> {
    fn default() -> Self {
        Self::Read(&[])
    }
}

impl Access<'_> {
    fn region(&mut self) -> Region {
        match self {
            Self::Read(floats) => Region::read_only(cast_slice(floats)),
            Self::Write(floats) => {
                Region { bytes: cast_slice_mut::<_, u8>(floats), is_writable: true }
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Region {
    bytes: *mut [u8],
    is_writable: bool,
}

impl Region {
    fn read_only(bytes: &[u8]) -> Self {
        Self { bytes: ptr::from_ref(bytes).cast_mut(), is_writable: false }
    }
}

impl Memory<'_> {
    pub fn read<T: Pod>(&mut self, buffer: &Buffer) -> &[T] {
        typed(self.split(&[]).0.read(buffer))
    }

    pub fn write<T: Pod>(&mut self, buffer: &Buffer) -> &mut [T] {
        // SAFETY: all of the memory is borrowed for as long as the slice.
        typed_mut(unsafe { self.split(&[]).0.writable(buffer) })
    }

    /// The bytes of these outputs, and all the rest to read from.
    pub fn split<'a>(
        &'a mut self,
        outputs: &'a [Buffer],
    ) -> (Reader<'a>, [&'a mut [u8]; MOST_OUTPUTS]) {
        let arena = Access::Write(self.arena).region();
        let (grads, state) = (self.grads.region(), self.state.region());
        let Self { frozen, constants, .. } = *self;
        let reader =
            Reader { arena, grads, state, frozen, constants, outputs, borrow: PhantomData };
        let output = |nth: usize| {
            let Some(output) = outputs.get(nth) else { return Default::default() };
            assert!(
                !outputs[..nth].iter().any(|other| overlap(output, other)),
                "two outputs overlap"
            );
            // SAFETY: the memory is borrowed, and neither another output nor the reader reaches this.
            unsafe { reader.writable(output) }
        };
        (reader, array::from_fn(output))
    }
}

/// An empty buffer has no place of its own, and so no alignment.
pub(crate) fn typed<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { cast_slice(bytes) }
}

pub(crate) fn typed_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { cast_slice_mut(bytes) }
}

fn overlap(a: &Buffer, b: &Buffer) -> bool {
    let [(a_start, a_end), (b_start, b_end)] =
        [a, b].map(|it| (it.place.start(), it.place.start() + it.bytes()));
    std::mem::discriminant(&a.place) == std::mem::discriminant(&b.place)
        && a_start.max(b_start) < a_end.min(b_end)
}

/// All of the memory but some outputs.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    arena: Region,
    grads: Region,
    state: Region,
    frozen: &'a [u8],
    constants: &'a [Tensor],
    outputs: &'a [Buffer],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: its safe methods only read, and only what nothing else writes.
unsafe impl Sync for Reader<'_> {}

impl<'a> Reader<'a> {
    pub fn read(&self, buffer: &Buffer) -> &'a [u8] {
        // SAFETY: the buffer lies within memory that is borrowed, and outside the outputs.
        unsafe { slice::from_raw_parts(self.address(buffer), buffer.bytes()) }
    }

    /// Where a buffer starts. Only an instruction's output may be written through.
    pub fn address(&self, buffer: &Buffer) -> *mut u8 {
        assert!(
            !self.outputs.iter().any(|output| overlap(buffer, output)),
            "an input overlaps an output"
        );
        self.locate(buffer)
    }

    fn region(&self, place: Place) -> Region {
        match place {
            Place::Arena(_) => self.arena,
            Place::GradBuffer(_) => self.grads,
            Place::State(_) => self.state,
            Place::Frozen(_) => Region::read_only(self.frozen),
            Place::Constant(at) => Region::read_only(
                with_elements!(&self.constants[at].elements, it => cast_slice(it)),
            ),
        }
    }

    fn locate(&self, buffer: &Buffer) -> *mut u8 {
        let (all, span) = (self.region(buffer.place).bytes, buffer.span());
        assert!(span.end <= all.len(), "a buffer is out of bounds");
        all.cast::<u8>().wrapping_add(span.start)
    }

    /// # Safety
    ///
    /// Nothing else may touch the buffer while the slice lives.
    unsafe fn writable(&self, buffer: &Buffer) -> &'a mut [u8] {
        assert!(self.region(buffer.place).is_writable);
        // SAFETY: it lies within memory that is borrowed mutably, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(self.locate(buffer), buffer.bytes()) }
    }
}
