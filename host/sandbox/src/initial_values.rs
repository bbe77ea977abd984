//! Reads the initial values that a model plugin has left in a file.

use std::ops::Range;

use trainer_base::watch::{Reader, note_progress};
use trainer_base::{Fault, FaultKind};
use trainer_core::attributes::{FilePlace, FloatType};

use crate::files::Files;
use crate::{Binding, Kind};

/// It has the plugin's grants, and what it reads is part of the run's identity.
pub struct InitialValues(Files);

impl InitialValues {
    pub fn new(model: &Binding) -> Self {
        let name = &model.plugin.name;
        let reader = Reader { plugin: name.into(), title: Kind::Model.title(name) };
        Self(Files::new(model.grants.clone(), model.digests.clone(), model.limits().io, reader))
    }

    /// The bytes of these elements of a variable.
    pub fn read(
        &mut self,
        name: &str,
        place: &FilePlace,
        elements: Range<usize>,
    ) -> Result<Vec<u8>, Fault> {
        let FilePlace { path, offset, dtype } = place;
        let width = if *dtype == FloatType::Float32 { 4 } else { 2 };
        let fault = |kind, why: &str| Fault::new(kind, format!("{path}: `{name}`: {why}"));
        let (at, length) =
            (offset.saturating_add((elements.start * width) as u64), elements.len() * width);
        let bytes = self.0.read(path, at, length);
        let bytes = bytes.map_err(|error| fault(FaultKind::Io, &error.to_string()))?;
        if self.0.changed.is_some() {
            return Err(fault(FaultKind::Mismatch, "it has changed since the run first read it"));
        }
        if bytes.len() < length {
            return Err(fault(FaultKind::Io, "the file ends before its values do"));
        }
        note_progress();
        Ok(bytes)
    }
}
