//! Turns a plan's buffers into slices.

use std::marker::PhantomData;
use std::{array, slice};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use trainer_core::{Tensor, with_elements};
use trainer_graph::{Buffer, Place};

/// No kernel but a chain has more.
pub(crate) const MOST_OUTPUTS: usize = 3;

/// Everything that a plan's buffers can lie in.
#[derive(Default)]
pub(crate) struct Memory<'a> {
    pub arena: &'a mut [f32],
    pub grads: &'a mut [f32],
    pub state: &'a [f32],
    pub constants: &'a [Tensor],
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
        let [arena, grads] =
            [&mut self.arena, &mut self.grads].map(|it| cast_slice_mut::<_, u8>(it) as *mut [u8]);
        let (state, constants) = (self.state, self.constants);
        let reader = Reader { arena, grads, state, constants, outputs, borrow: PhantomData };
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
    arena: *mut [u8],
    grads: *mut [u8],
    state: &'a [f32],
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

    /// Where a buffer starts. Only one in the arena or the gradient buffer may be written through.
    pub fn address(&self, buffer: &Buffer) -> *mut u8 {
        assert!(
            !self.outputs.iter().any(|output| overlap(buffer, output)),
            "an input overlaps an output"
        );
        self.locate(buffer)
    }

    fn locate(&self, buffer: &Buffer) -> *mut u8 {
        let all: *const [u8] = match buffer.place {
            Place::Arena(_) => self.arena,
            Place::GradBuffer(_) => self.grads,
            Place::State(_) => cast_slice::<_, u8>(self.state),
            Place::Constant(at) => {
                with_elements!(&self.constants[at].elements, it => cast_slice::<_, u8>(it))
            }
        };
        assert!(buffer.place.start() + buffer.bytes() <= all.len(), "a buffer is out of bounds");
        all.cast::<u8>().wrapping_add(buffer.place.start()).cast_mut()
    }

    /// # Safety
    ///
    /// Nothing else may touch the buffer while the slice lives.
    unsafe fn writable(&self, buffer: &Buffer) -> &'a mut [u8] {
        assert!(matches!(buffer.place, Place::Arena(_) | Place::GradBuffer(_)));
        // SAFETY: it lies within memory that is borrowed mutably, and the caller has it to itself.
        unsafe { slice::from_raw_parts_mut(self.locate(buffer), buffer.bytes()) }
    }
}
