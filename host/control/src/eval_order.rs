//! The order in which an evaluation takes its samples.

use std::ops::Range;
use std::sync::Arc;

/// The dataset's own, or else each position's index.
#[derive(Clone, Debug, Default)]
pub struct EvalOrder(pub Option<Arc<[u64]>>);

impl EvalOrder {
    pub fn indices(&self, positions: Range<u64>) -> impl Iterator<Item = u64> {
        positions.map(|position| self.0.as_ref().map_or(position, |all| all[position as usize]))
    }
}
