//! Requests come on standard input and replies go to standard output, in the form that workers use.

use std::io::{self, ErrorKind};

use serde::de::DeserializeOwned;
use trainer_base::ConfigError;
use trainer_core::Batch;
use trainer_loader::python::message;

/// `None` once the package has no more.
pub fn next_request<H: DeserializeOwned>() -> Result<Option<(H, Batch)>, ConfigError> {
    match message::read(&mut io::stdin().lock(), usize::MAX) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => read.map(Some).map_err(|error| ConfigError::new("standard input", error)),
    }
}

pub fn reply(head: &serde_json::Value, batch: &Batch) -> Result<(), ConfigError> {
    message::write(&mut io::stdout().lock(), head, batch)
        .map_err(|error| ConfigError::new("standard output", error))
}
