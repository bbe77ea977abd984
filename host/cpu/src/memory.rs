//! Turns a plan's buffers into slices.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use trainer_core::{DType, Tensor, with_elements};
use trainer_graph::{Buffer, Place};

/// Everything that a plan's buffers can lie in.
pub(crate) struct Memory<'a> {
    pub arena: &'a mut [f32],
    pub grads: &'a mut [f32],
    pub state: &'a [f32],
    pub constants: &'a [Tensor],
}

impl Memory<'_> {
    pub fn read<T: Pod>(&self, buffer: &Buffer) -> &[T] {
        let (arena, grads) = (Around::whole(self.arena), Around::whole(self.grads));
        Readable { arena, grads, state: self.state, constants: self.constants }.read(buffer)
    }

    pub fn write<T: Pod>(&mut self, buffer: &Buffer) -> &mut [T] {
        self.split_at(buffer).1.into_slice()
    }

    pub fn operands<'a>(
        &'a mut self,
        inputs: &'a [Buffer],
        output: &Buffer,
    ) -> (Inputs<'a>, Output<'a>) {
        let (memory, output) = self.split_at(output);
        (Inputs { memory, buffers: inputs }, output)
    }

    /// Where each buffer starts, for a kernel that writes several. Only those in the arena and the
    /// gradient buffer may be written through.
    pub fn addresses(&mut self) -> impl Fn(&Buffer) -> *mut u8 {
        let (arena, grads) = (self.arena.as_mut_ptr_range(), self.grads.as_mut_ptr_range());
        let (state, constants) = (self.state, self.constants);
        move |buffer| {
            let all = match buffer.place {
                Place::Arena(_) => arena.start.cast_const().cast()..arena.end.cast_const().cast(),
                Place::GradBuffer(_) => {
                    grads.start.cast_const().cast()..grads.end.cast_const().cast()
                }
                Place::State(_) => cast_slice::<_, u8>(state).as_ptr_range(),
                Place::Constant(at) => {
                    with_elements!(&constants[at].elements, it => cast_slice(it).as_ptr_range())
                }
            };
            let bytes = byte_range(buffer);
            assert!(bytes.end <= all.end.addr() - all.start.addr(), "a buffer is out of bounds");
            all.start.wrapping_add(bytes.start).cast_mut()
        }
    }

    fn split_at(&mut self, buffer: &Buffer) -> (Readable<'_>, Output<'_>) {
        let (arena, grads, bytes) = if let Place::GradBuffer(_) = buffer.place {
            let (grads, bytes) = Around::cut(self.grads, byte_range(buffer));
            (Around::whole(self.arena), grads, bytes)
        } else {
            let (arena, bytes) = Around::cut(self.arena, byte_range(buffer));
            (arena, Around::whole(self.grads), bytes)
        };
        let memory = Readable { arena, grads, state: self.state, constants: self.constants };
        (memory, Output { bytes, dtype: buffer.dtype })
    }
}

/// Where a buffer lies within the arena, the gradient buffer, the state or its constant.
fn byte_range(buffer: &Buffer) -> Range<usize> {
    let start = match buffer.place {
        Place::Arena(bytes) => bytes,
        Place::State(floats) | Place::GradBuffer(floats) => floats * size_of::<f32>(),
        Place::Constant(_) => 0,
    };
    start..start + buffer.bytes()
}

/// The bytes on both sides of a range that is being written.
#[derive(Clone, Copy)]
struct Around<'a> {
    before: &'a [u8],
    after: &'a [u8],
    after_start: usize,
}

impl<'a> Around<'a> {
    fn whole(floats: &'a [f32]) -> Self {
        Self { before: &[], after: cast_slice(floats), after_start: 0 }
    }

    fn cut(floats: &'a mut [f32], range: Range<usize>) -> (Self, &'a mut [u8]) {
        let (before, rest) = cast_slice_mut(floats).split_at_mut(range.start);
        let (written, after) = rest.split_at_mut(range.len());
        (Self { before, after, after_start: range.end }, written)
    }

    fn get(self, range: Range<usize>) -> &'a [u8] {
        match range.start.checked_sub(self.after_start) {
            Some(start) => &self.after[start..][..range.len()],
            None => &self.before[range],
        }
    }
}

#[derive(Clone, Copy)]
struct Readable<'a> {
    arena: Around<'a>,
    grads: Around<'a>,
    state: &'a [f32],
    constants: &'a [Tensor],
}

impl<'a> Readable<'a> {
    fn read<T: Pod>(self, buffer: &Buffer) -> &'a [T] {
        // An empty buffer has no place of its own, and so no alignment.
        if buffer.count == 0 {
            return &[];
        }
        cast_slice(match buffer.place {
            Place::Arena(_) => self.arena.get(byte_range(buffer)),
            Place::GradBuffer(_) => self.grads.get(byte_range(buffer)),
            Place::State(_) => &cast_slice(self.state)[byte_range(buffer)],
            Place::Constant(at) => {
                with_elements!(&self.constants[at].elements, values => cast_slice::<_, u8>(values))
            }
        })
    }
}

/// What an instruction reads.
pub(crate) struct Inputs<'a> {
    memory: Readable<'a>,
    pub buffers: &'a [Buffer],
}

impl<'a> Inputs<'a> {
    pub fn get<T: Pod>(&self, at: usize) -> &'a [T] {
        self.memory.read(&self.buffers[at])
    }

    pub fn optional(&self, at: usize) -> Option<&'a [f32]> {
        self.buffers.get(at).map(|buffer| self.memory.read(buffer))
    }
}

/// What an instruction writes.
pub(crate) struct Output<'a> {
    bytes: &'a mut [u8],
    pub dtype: DType,
}

impl<'a> Output<'a> {
    pub fn into_slice<T: Pod>(self) -> &'a mut [T] {
        if self.bytes.is_empty() { &mut [] } else { cast_slice_mut(self.bytes) }
    }
}
