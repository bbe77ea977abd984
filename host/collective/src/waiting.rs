//! How ranks wait for each other, on either transport.

use std::time::Duration;

/// Ranks in step arrive this close together, and sleeping would cost more than the wait.
pub(crate) const SPIN: Duration = Duration::from_micros(200);

pub(crate) const PATIENCE_SETTING: &str = "twice limits.stall, plus limits.silence";
