//! A kernel with the buffers that it reads and writes.

use trainer_core::DType;

use crate::Kernel;

/// Where a buffer starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// So many bytes into the arena: a multiple of 64.
    Arena(usize),
    /// So many floats into the state.
    State(usize),
    /// So many floats into the gradient buffer.
    GradBuffer(usize),
    /// This one of [`Plan::constants`].
    Constant(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub place: Place,
    pub dtype: DType,
    pub count: usize,
    /// An elementwise kernel reads element `i / run % count` for element `i` of its output, which
    /// spares most broadcasts their copy.
    pub run: usize,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.bytes()
    }
}

/// A kernel on its buffers. The output is not empty, lies in the arena or the gradient buffer, and
/// overlaps no input. Inputs may be empty.
#[derive(Clone, Debug)]
pub struct Instruction {
    pub kernel: Kernel,
    pub inputs: Vec<Buffer>,
    pub output: Buffer,
}
