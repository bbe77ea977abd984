//! How a rank uses its GPU.

use serde::{Deserialize, Serialize};
use trainer_base::Limits;
use trainer_graph::Precision;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Settings {
    pub ordinal: usize,
    pub precision: Precision,
    pub uses_cudnn: bool,
    /// Whether backward is cut at each bucket, for an all-reduce to overlap.
    pub has_peers: bool,
    /// Without it, the order of the sum over ranks is NCCL's.
    pub is_exact: bool,
    pub limits: Limits,
}

/// For a lone rank on the first GPU.
impl Default for Settings {
    fn default() -> Self {
        let (precision, limits) = Default::default();
        Self { ordinal: 0, precision, uses_cudnn: true, has_peers: false, is_exact: true, limits }
    }
}
