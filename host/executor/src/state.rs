//! A device's state outside the device, and the digest by which two states are compared.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use trainer_base::limits::STATE_ON_DISK;
use trainer_base::watch::{blocking, note_progress};
use trainer_base::{Fault, Handle, Limits, SharedFile};
use trainer_control::StateDigest;
use trainer_core::{Error, Key, Result};
use trainer_graph::{Device, Layout};
use trainer_sandbox::{Binding, InitialValues};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64, xxh3_128};

/// Small enough to be hashed and copied in one trip through the cache.
const PIECE: usize = 256 << 10;

/// `part` is the state from byte `offset` on. Buffers and frozen values are left out: a mask may
/// hold infinities.
fn is_finite(layout: &Layout, offset: u64, part: &[u8]) -> bool {
    let (first, values) = (offset as usize / size_of::<f32>(), part.as_chunks().0);
    layout.parameters().iter().all(|parameter| {
        let range = layout.slots()[parameter.slot].range();
        let [start, end] =
            [range.start, range.end].map(|at| at.saturating_sub(first).min(values.len()));
        // No early exit, so that the loop is vectorized.
        values[start..end].iter().fold(true, |all, &it| all & f32::from_le_bytes(it).is_finite())
    })
}

pub fn digest(state: &[u8]) -> u128 {
    xxh3_128(state)
}

/// The variables as the model plugin starts them.
pub fn initial_variables(layout: &Layout, model: &Binding, key: Key) -> Result<Vec<f32>, Fault> {
    let (mut variables, mut files) = (layout.initial_variables(key), InitialValues::new(model));
    for slot in layout.slots() {
        let read = |place| files.read(&slot.variable.name, place, &mut variables[slot.range()]);
        slot.attributes.file.as_ref().map(read).transpose()?;
    }
    layout.settle_copies(&mut variables, &HashSet::new());
    Ok(variables)
}

/// An empty file for a state of that many bytes.
pub fn new_copy(bytes: usize, limits: &Limits) -> io::Result<SharedFile> {
    if bytes < STATE_ON_DISK {
        return SharedFile::new("state");
    }
    let folder = PathBuf::from(std::env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into()));
    let on_disk = || SharedFile::on_disk(&folder, bytes as u64);
    // Where the disk has no room, memory may.
    blocking(format!("making a file in {}", folder.display()), limits.io, on_disk)
        .or_else(|_| SharedFile::new("state"))
}

/// Copies a state into a file, for ranks to restore.
pub fn share(
    layout: &Layout,
    step: u64,
    state: &[u8],
    limits: &Limits,
) -> io::Result<(SharedFile, StateDigest)> {
    let shared = new_copy(state.len(), limits)?;
    shared.file().set_len(state.len() as u64)?;
    // Zeros take no memory unless they are written, and a fresh optimizer is all zeros.
    let pieces = state.chunks(PIECE).zip((0..).step_by(PIECE));
    for (piece, offset) in pieces.filter(|(piece, _)| piece.iter().any(|&byte| byte != 0)) {
        shared.file().write_all_at(piece, offset)?;
    }
    Ok((shared, StateDigest { step, digest: digest(state), finite: is_finite(layout, 0, state) }))
}

/// Hashes a device's state, and copies it to `into` if that is given.
pub fn digest_state(
    device: &mut impl Device,
    layout: &Layout,
    step: u64,
    into: Option<Handle>,
) -> Result<StateDigest> {
    let copy = into.map(SharedFile::open).transpose().map_err(cannot_copy)?;
    let (mut hash, mut offset, mut finite) = (Xxh3Default::new(), 0, true);
    device.read_state(&mut |part| {
        finite &= is_finite(layout, offset, part);
        for piece in part.chunks(PIECE) {
            hash.update(piece);
            if let Some(copy) = &copy {
                copy.file().write_all_at(piece, offset).map_err(cannot_copy)?;
            }
            offset += piece.len() as u64;
            note_progress();
        }
        Ok(())
    })?;
    Ok(StateDigest { step, digest: hash.digest128(), finite })
}

/// Loads a copy into a device, and gives the digest of what arrived.
pub fn restore(device: &mut impl Device, from: Handle) -> Result<u128> {
    let copy = SharedFile::open(from).map_err(cannot_copy)?;
    let (mut hash, mut offset) = (Xxh3Default::new(), 0);
    device.write_state(&mut |part| {
        for piece in part.chunks_mut(PIECE) {
            copy.file().read_exact_at(piece, offset).map_err(cannot_copy)?;
            hash.update(piece);
            offset += piece.len() as u64;
            note_progress();
        }
        Ok(())
    })?;
    Ok(hash.digest128())
}

/// Some bytes of a copy.
pub fn read(copy: &SharedFile, range: Range<usize>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    copy.file().read_exact_at(&mut bytes, range.start as u64).map(|()| bytes)
}

/// A copy that has matched its digest. It can be read in any order, and is never in memory whole.
pub struct Verified<'a> {
    copy: &'a SharedFile,
    bytes: usize,
    /// Of each piece, so that what is read later is what was checked.
    hashes: Vec<u64>,
}

impl<'a> Verified<'a> {
    pub fn new(copy: &'a SharedFile, digest: u128) -> io::Result<Self> {
        let mut this =
            Self { copy, bytes: copy.file().metadata()?.len() as usize, hashes: Vec::new() };
        let mut whole = Xxh3Default::new();
        for nth in 0..this.bytes.div_ceil(PIECE) {
            let piece = this.piece(nth)?;
            whole.update(&piece);
            this.hashes.push(xxh3_64(&piece));
            note_progress();
        }
        if whole.digest128() == digest { Ok(this) } else { Err(mismatch()) }
    }

    fn piece(&self, nth: usize) -> io::Result<Vec<u8>> {
        read(self.copy, nth * PIECE..self.bytes.min((nth + 1) * PIECE))
    }

    pub fn read(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(range.len());
        for nth in range.start / PIECE..range.end.div_ceil(PIECE) {
            let (piece, start) = (self.piece(nth)?, nth * PIECE);
            if xxh3_64(&piece) != self.hashes[nth] {
                return Err(mismatch());
            }
            bytes.extend(
                &piece[range.start.saturating_sub(start)..piece.len().min(range.end - start)],
            );
        }
        Ok(bytes)
    }
}

fn mismatch() -> io::Error {
    io::Error::other("the copy of the state does not match its digest")
}

fn cannot_copy(error: io::Error) -> Error {
    Error::new(format!("cannot copy the state: {error}"))
}
