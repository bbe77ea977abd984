//! A sampler's or scheduler's state as bytes, for `save` and `restore`.
//!
//! The host restores it on a resume, and in the fresh instance that follows a failed call. So it
//! must hold all that the plugin's answers depend on, beyond its config.
//!
//! ```
//! use trainer_sdk::prelude::*;
//!
//! #[derive(Debug, PartialEq, Serialize, Deserialize)]
//! struct History {
//!     best: Option<f64>,
//! }
//!
//! let history = History { best: Some(0.1 + 0.2) };
//! assert_eq!(state::restore::<History>(&state::save(&history)?)?, history);
//! assert!(state::save(&f64::INFINITY).is_err());
//! # Result::<()>::Ok(())
//! ```

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, bail};

/// The state as JSON, in which every finite float keeps its bits.
///
/// JSON has no infinity or NaN. State that holds one is refused here, not at the resume that
/// needs it; use an `Option` for "no value yet". Inside an `Option`, one comes back as `None`.
pub fn save<T: Serialize + DeserializeOwned>(state: &T) -> Result<Vec<u8>> {
    let bytes = serde_json::to_vec(state)?;
    if let Err(error) = serde_json::from_slice::<T>(&bytes) {
        bail!("the state could not be restored; is a number in it not finite? {error}");
    }
    Ok(bytes)
}

/// The state that [`save`] was given.
pub fn restore<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| Error::from(error).at("the saved state"))
}
