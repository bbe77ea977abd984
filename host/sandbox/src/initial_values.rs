//! Reads the initial values that a model plugin has left in a file.

use trainer_base::watch::{Reader, note_progress};
use trainer_base::{Fault, FaultKind};
use trainer_core::attributes::FilePlace;

use crate::files::Files;
use crate::{Binding, Kind};

/// Elements read at once.
const PIECE: usize = 1 << 18;

/// It has the plugin's grants, and what it reads is part of the run's identity.
pub struct InitialValues(Files);

impl InitialValues {
    pub fn new(model: &Binding) -> Self {
        let name = &model.plugin.name;
        let reader = Reader { plugin: name.into(), title: Kind::Model.title(name) };
        Self(Files::new(model.grants.clone(), model.digests.clone(), model.limits().io, reader))
    }

    pub fn read(&mut self, name: &str, place: &FilePlace, into: &mut [f32]) -> Result<(), Fault> {
        let FilePlace { path, offset } = place;
        let fault = |kind, why: &str| Fault::new(kind, format!("{path}: `{name}`: {why}"));
        let mut at = *offset;
        for values in into.chunks_mut(PIECE) {
            let bytes = self.0.read(path, at, size_of_val(values));
            let bytes = bytes.map_err(|error| fault(FaultKind::Io, &error.to_string()))?;
            if self.0.changed.is_some() {
                return Err(fault(
                    FaultKind::Mismatch,
                    "it has changed since the run first read it",
                ));
            }
            if bytes.len() < size_of_val(values) {
                return Err(fault(FaultKind::Io, "the file ends before its values do"));
            }
            let read = bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it));
            values.iter_mut().zip(read).for_each(|(value, read)| *value = read);
            if !values.iter().all(|value| value.is_finite()) {
                return Err(fault(FaultKind::Io, "its initial values are not all finite"));
            }
            at += bytes.len() as u64;
            note_progress();
        }
        Ok(())
    }
}
