//! The host's services for a plugin. In a native build these reach the real file system and state
//! kept for each thread, so that unit tests need no host.

pub mod attributes;
pub mod files;
pub mod images;
pub mod index;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) mod native;

pub use files::File;

#[cfg(not(target_arch = "wasm32"))]
use self::native as services;
#[cfg(target_arch = "wasm32")]
use crate::abi::services;
use crate::{Error, Result};

/// Bytes moved in one call to the host: few calls, and little memory in each instance.
const CHUNK: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Debug,
    Info,
    Warn,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    Variable,
    Field,
}

/// Logs a detail for the plugin's author.
pub fn debug(message: impl AsRef<str>) {
    services::log(Level::Debug, message.as_ref());
}

/// Logs something that the user should know.
pub fn info(message: impl AsRef<str>) {
    services::log(Level::Info, message.as_ref());
}

/// Logs something that the user should look into.
pub fn warn(message: impl AsRef<str>) {
    services::log(Level::Warn, message.as_ref());
}

/// Restarts the `limits.plugin_call` clock: long work is under way, not stuck.
pub fn progress() {
    services::progress();
}

/// Asks the host to keep a file in the run folder, under `kept/<plugin>/<name>`.
pub fn keep(name: &str, contents: &[u8]) -> Result<()> {
    services::keep(name, contents).map_err(Error::new)
}

/// For a sampler: the sizes of the pieces in which the loss gets a full step's samples, in order.
/// A group that must meet in the loss has to lie within one. A shorter last step is cut otherwise.
pub fn micro_batches() -> Vec<usize> {
    services::micro_batches()
}
