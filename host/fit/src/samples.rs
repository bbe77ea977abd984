//! The samples that a capture is made and checked with. They are loaded as in training, so one that hangs
//! or crashes is named.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value as Json, json};
use trainer_base::{ConfigError, Limits};
use trainer_core::Batch;
use trainer_loader::Load;
use trainer_loader::python::Python;
use trainer_sandbox::{Kind, retry_by_sample};
use trainer_setup::python::command_in;

use crate::pipes::{next_request, reply};

#[derive(Deserialize)]
struct Request {
    /// For the worker, in place of a plugin's table.
    config: Json,
    indices: Vec<u64>,
}

pub fn serve(folder: &Path, limits: Limits) -> Result<(), ConfigError> {
    let command =
        command_in(folder, limits.io).map_err(|error| ConfigError::new("the dataset", error))?;
    while let Some((Request { config, indices }, _)) = next_request()? {
        let mut python = Python::new(command.clone(), config, Kind::Dataset, limits);
        let position = indices.first().copied().unwrap_or_default();
        let load = Load {
            places: indices.iter().copied().map(Some).collect(),
            position,
            ..Load::default()
        };
        let loaded = retry_by_sample(&indices, drop, |place| {
            python.load(&place.map_or_else(|| load.clone(), |place| load.alone(place)))
        });
        match loaded {
            Ok(batch) => reply(&json!({}), &batch)?,
            Err(fault) => {
                let head =
                    json!({ "fault": fault.to_string(), "sample_is_bad": fault.sample_is_bad });
                reply(&head, &Batch::default())?;
            }
        }
    }
    Ok(())
}
