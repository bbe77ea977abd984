//! A device's state in shared memory, and the digest by which two states are compared.

use std::io;
use std::os::unix::fs::FileExt;

use trainer_base::watch::note_progress;
use trainer_base::{Handle, SharedFile};
use trainer_control::StateDigest;
use trainer_core::{Error, Result};
use trainer_graph::{Device, Layout};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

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

/// Copies a state into shared memory, for ranks to restore.
pub fn share(layout: &Layout, step: u64, state: &[u8]) -> io::Result<(SharedFile, StateDigest)> {
    let shared = SharedFile::zeroed("state", state.len() as u64)?;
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

fn cannot_copy(error: io::Error) -> Error {
    Error::new(format!("cannot copy the state through shared memory: {error}"))
}
