//! A kernel with the buffers that it reads and writes.

use std::fmt;
use std::ops::Range;

use crate::{ElementType, Kernel};

/// Where a buffer starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// So many bytes into the arena: a multiple of 64, except within a [`Bucket`](crate::Bucket).
    Arena(usize),
    /// So many floats into the state.
    State(usize),
    /// So many bytes into the frozen tensors.
    Frozen(usize),
    /// So many floats into the gradient buffer.
    GradBuffer(usize),
    /// This one of [`Plan::constants`](crate::Plan::constants).
    Constant(usize),
}

impl Place {
    /// In bytes, within the memory that it lies in.
    pub fn start(self) -> usize {
        match self {
            Self::Arena(bytes) | Self::Frozen(bytes) => bytes,
            Self::State(floats) | Self::GradBuffer(floats) => floats * size_of::<f32>(),
            Self::Constant(_) => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub place: Place,
    pub element: ElementType,
    pub count: usize,
}

impl Buffer {
    pub fn floats(place: Place, count: usize) -> Self {
        Self { place, element: ElementType::Float32, count }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.element.bytes()
    }

    /// The bytes that it takes, within the memory that it lies in.
    pub fn span(&self) -> Range<usize> {
        self.place.start()..self.place.start() + self.bytes()
    }

    /// In consecutive parts of at most so many elements.
    pub fn pieces(self, most: usize) -> impl Iterator<Item = Self> {
        (0..self.count)
            .step_by(most)
            .map(move |first| self.part(first..self.count.min(first + most)))
    }

    pub fn part(self, elements: Range<usize>) -> Self {
        let bytes = elements.start * self.element.bytes();
        let place = match self.place {
            Place::Arena(start) => Place::Arena(start + bytes),
            Place::Frozen(start) => Place::Frozen(start + bytes),
            Place::State(floats) => Place::State(floats + bytes / size_of::<f32>()),
            Place::GradBuffer(floats) => Place::GradBuffer(floats + bytes / size_of::<f32>()),
            Place::Constant(_) => unreachable!("a constant is read whole"),
        };
        Self { place, count: elements.len(), ..self }
    }
}

/// Outputs lie in the arena or the gradient buffer, or an update's in the state. They overlap no input, except that a chain may
/// store just where it loads. Only the inputs of `Place` and `Concat` may be empty.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub kernel: Kernel,
    pub inputs: Vec<Buffer>,
    pub outputs: Vec<Buffer>,
    /// Marks a chain on the result of the matmul or convolution before it. It overwrites none of
    /// that one's inputs, so a device may run the two as one.
    pub is_epilogue: bool,
}

impl Instruction {
    pub fn new(kernel: Kernel, inputs: &[Buffer], outputs: &[Buffer]) -> Self {
        Self { kernel, inputs: inputs.into(), outputs: outputs.into(), is_epilogue: false }
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.inputs.iter().chain(&self.outputs)
    }

    /// The same work on other buffers.
    #[must_use]
    pub fn moved(&self, to: impl Fn(Buffer) -> Buffer) -> Self {
        let [inputs, outputs] =
            [&self.inputs, &self.outputs].map(|all| all.iter().copied().map(&to).collect());
        Self { kernel: self.kernel.clone(), inputs, outputs, is_epilogue: self.is_epilogue }
    }

    /// Each instruction, with its epilogue if it has one.
    pub fn with_epilogues(all: &[Self]) -> impl Iterator<Item = (&Self, Option<&Self>)> {
        Self::launches(all).map(|pair| (&pair[0], pair.get(1)))
    }

    /// Likewise, as slices.
    pub fn launches(all: &[Self]) -> impl Iterator<Item = &[Self]> {
        all.chunk_by(|_, next| next.is_epilogue)
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kernel.shapes() {
            Some(shapes) => write!(f, "{} of {shapes}", self.kernel.name()),
            None => write!(f, "{} of [{}]", self.kernel.name(), self.outputs[0].count),
        }
    }
}
