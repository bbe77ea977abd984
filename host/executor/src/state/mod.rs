//! A device's state outside the device, and the digest by which two states are compared.

mod host;
mod verified;

use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use trainer_base::limits::LARGE_STATE;
use trainer_base::watch::{blocking, note_progress};
use trainer_base::{Handle, Limits, SharedFile};
use trainer_control::StateDigest;
use trainer_core::{Error, Result};
use trainer_graph::{Device, Layout, StateReader};
use xxhash_rust::xxh3::Xxh3Default;

pub use self::host::{HostState, read_floats};
pub use self::verified::Verified;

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

/// An empty file for a state of that many bytes.
pub fn new_copy(bytes: usize, limits: &Limits) -> io::Result<SharedFile> {
    if bytes < LARGE_STATE {
        return SharedFile::new("state");
    }
    let folder = PathBuf::from(std::env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into()));
    let on_disk = || SharedFile::on_disk(&folder, bytes as u64);
    // Where the disk has no room, memory may.
    blocking(format!("making a file in {}", folder.display()), limits.io, on_disk)
        .or_else(|_| SharedFile::new("state"))
}

/// Hashes a state, and copies it to `into` if that is given.
pub fn digest(
    state: StateReader,
    layout: &Layout,
    step: u64,
    into: Option<Handle>,
) -> Result<StateDigest> {
    let copy = into.map(SharedFile::open).transpose().map_err(cannot_copy)?;
    let (mut hash, mut offset, mut finite) = (Xxh3Default::new(), 0, true);
    state(&mut |part| {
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

/// Gives a device the machine's frozen tensors, which nothing can change from then on.
pub fn attach_frozen(device: &mut impl Device, frozen: Handle) -> Result<()> {
    let mapped = SharedFile::open(frozen).and_then(|file| file.freeze());
    device.set_frozen(Arc::new(mapped.map_err(cannot_copy)?))
}

fn cannot_copy(error: io::Error) -> Error {
    Error::new(format!("cannot copy the state: {error}"))
}
