//! The bytes and FLOPs of GPU operations.

/// Measured on an H100: a copy, counting reads and writes, and a bf16 matmul.
const BYTES_A_MILLISECOND: f64 = 3.0e9;
const FLOPS_A_MILLISECOND: f64 = 798e9;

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
    /// The task of the optimizer's launches.
    pub const UPDATE: &str = "the optimizer";

    /// The longer of moving its bytes and doing its matmul work, with no credit for the cache.
    pub fn floor_ms(&self) -> f64 {
        let bytes = (self.read + self.written) as f64;
        (bytes / BYTES_A_MILLISECOND).max(self.flops as f64 / FLOPS_A_MILLISECOND)
    }

    pub(crate) fn new(kind: &str, read: usize, written: usize) -> Self {
        Self { kind: kind.into(), read, written, ..Self::default() }
    }
}
