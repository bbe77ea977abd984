//! The bytes and FLOPs of GPU operations.

/// What an operation asks of the GPU.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// The kernel, or the library's call.
    pub kind: String,
    /// The task that it is a part of, with its shapes.
    pub task: String,
    /// The library's, where it lets us choose one.
    pub algorithm: Option<String>,
    /// Each operand counts once, as if nothing were read again.
    pub read: usize,
    pub written: usize,
    /// Of matmuls and convolutions alone.
    pub flops: usize,
}

impl Cost {
    pub(crate) fn new(kind: &str, read: usize, written: usize) -> Self {
        Self { kind: kind.into(), read, written, ..Self::default() }
    }
}
