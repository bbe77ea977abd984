//! The state that a device is to start from, which is made a tensor at a time.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use trainer_base::watch::note_progress;
use trainer_base::{Fault, FaultKind, Limits, SharedFile};
use trainer_control::StateDigest;
use trainer_core::attributes::FilePlace;
use trainer_core::graph::VariableKind;
use trainer_core::{Key, Result};
use trainer_graph::{Buffer, Device, ElementType, Layout, Masters, Place, Slot, StateLayout};
use trainer_sandbox::{Binding, InitialValues};

use super::{PIECE, StatePart, attach_frozen, cannot_copy, digest, new_copy};

/// Both are zeros until they are written, and take no room for those.
pub struct HostState {
    pub copy: Arc<SharedFile>,
    pub frozen: Arc<SharedFile>,
    masters: Option<Masters>,
}

/// The values of a buffer of the file that it lies in.
pub fn read_floats(file: &SharedFile, buffer: Buffer) -> io::Result<Vec<f32>> {
    let mut bytes = vec![0; buffer.bytes()];
    file.file().read_exact_at(&mut bytes, buffer.span().start as u64)?;
    Ok(buffer.element.decode(&bytes))
}

impl HostState {
    pub fn new(layout: &StateLayout, limits: &Limits) -> io::Result<Self> {
        let copy = new_copy(layout.bytes, limits)?;
        copy.file().set_len(layout.bytes as u64)?;
        let frozen = SharedFile::zeroed("frozen", layout.frozen_bytes as u64)?;
        Ok(Self { copy: copy.into(), frozen: frozen.into(), masters: layout.masters })
    }

    fn file(&self, buffer: Buffer) -> &SharedFile {
        if let Place::Frozen(_) = buffer.place { &self.frozen } else { &self.copy }
    }

    /// What is written to a master weight is also cast into its copy, as an update would.
    pub fn write(&self, buffer: Buffer, bytes: &[u8]) -> io::Result<()> {
        let start = buffer.span().start;
        if let (Some(Masters { weights, bf16_copies }), Place::State(_)) =
            (self.masters, buffer.place)
            && weights.span().contains(&start)
        {
            let cast = bf16_copies.element.round(&weights.element.decode(bytes));
            let at = bf16_copies.span().start + (start - weights.span().start) / 2;
            self.copy.file().write_all_at(&cast, at as u64)?;
        }
        self.file(buffer).file().write_all_at(bytes, start as u64)
    }

    pub fn set(&self, buffer: Buffer, values: &[f32]) -> io::Result<()> {
        buffer.pieces(PIECE).zip(values.chunks(PIECE)).try_for_each(|(piece, values)| {
            let rounded =
                || io::Error::other(format!("{:?} cannot hold the values", piece.element));
            self.write(piece, &piece.element.encode(values).ok_or_else(rounded)?)
        })
    }

    /// Starts each variable that is `wanted` and not `loaded` as the model says. With no `model`, those
    /// that lie in its files stay zeros.
    pub fn initialize(
        &self,
        (layout, key, model): (&Layout, Key, Option<&Binding>),
        loaded: &HashSet<String>,
        wanted: impl Fn(&Slot) -> bool,
    ) -> Result<(), Fault> {
        let ((drawn, copies), mut files) = (layout.starts(loaded), model.map(InitialValues::new));
        for slot in drawn.into_iter().filter(|it| wanted(it)) {
            match slot.attributes.file.as_ref().zip(files.as_mut()) {
                Some((place, files)) => self.read_in(slot, place, files)?,
                None => self.set(slot.buffer, &slot.draw(key)).map_err(no_room)?,
            }
        }
        let copy = |[to, from]: [&Slot; 2]| {
            self.set(to.buffer, &read_floats(self.file(from.buffer), from.buffer)?)
        };
        copies.into_iter().filter(|[slot, _]| wanted(slot)).try_for_each(copy).map_err(no_room)
    }

    fn read_in(
        &self,
        slot: &Slot,
        place: &FilePlace,
        files: &mut InitialValues,
    ) -> Result<(), Fault> {
        let name = &slot.variable.name;
        for (piece, first) in slot.buffer.pieces(PIECE).zip((0..).step_by(PIECE)) {
            let bytes = files.read(name, place, first..first + piece.count)?;
            let values = ElementType::from(place.dtype).decode(&bytes);
            let may_be_mask = slot.variable.kind == VariableKind::Frozen;
            if !values.iter().all(|value| value.is_finite() || may_be_mask && value.is_infinite()) {
                let why =
                    format!("{}: `{name}`: its initial values are not all finite", place.path);
                return Err(Fault::new(FaultKind::Io, why));
            }
            self.set(piece, &values).map_err(no_room)?;
        }
        Ok(())
    }

    pub fn digest(&self, whole: &StatePart, step: u64) -> Result<StateDigest> {
        let (copy, mut piece) = (self.copy.clone(), vec![0; 32 * PIECE]);
        let bytes = copy.file().metadata().map_err(cannot_copy)?.len() as usize;
        let reader = move |read: &mut dyn FnMut(&[u8]) -> Result<()>| {
            (0..bytes).step_by(piece.len()).try_for_each(|start| {
                piece.truncate(bytes - start);
                copy.file().read_exact_at(&mut piece, start as u64).map_err(cannot_copy)?;
                read(&piece)
            })
        };
        digest(Box::new(reader), whole, step, None)
    }

    /// The frozen tensors are sealed by this.
    pub fn load_into(&self, device: &mut impl Device) -> Result<()> {
        attach_frozen(device, self.frozen.handle())?;
        let mut offset = 0;
        device.write_state(&mut |into| {
            into.chunks_mut(PIECE).try_for_each(|piece| {
                self.copy.file().read_exact_at(piece, offset).map_err(cannot_copy)?;
                offset += piece.len() as u64;
                note_progress();
                Ok(())
            })
        })
    }
}

fn no_room(error: io::Error) -> Fault {
    Fault::new(FaultKind::Io, format_args!("cannot hold the weights: {error}"))
}
