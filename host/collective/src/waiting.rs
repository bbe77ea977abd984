//! How ranks wait for each other, on either transport.

use std::time::Duration;

/// Ranks in step arrive this close together, and sleeping would cost more than the wait.
pub(crate) const SPIN: Duration = Duration::from_micros(200);

/// How a message names the time that a rank waits for its peers.
pub const TIMEOUT_SETTING: &str = "twice limits.stall, plus limits.silence";
