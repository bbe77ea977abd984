//! A sampler's or scheduler's state as bytes, for `save` and `restore`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, bail};

/// The state as JSON, in which every finite float keeps its bits.
///
/// JSON has no infinity or NaN. State that holds one is refused here, not at the resume that
/// needs it; use an `Option` for "no value yet".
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
