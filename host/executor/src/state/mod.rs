//! A device's state outside the device, and the digest by which two states are compared.

mod host;
mod part;
mod verified;

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use trainer_base::limits::LARGE_STATE;
use trainer_base::watch::blocking;
use trainer_base::{Handle, Limits, SharedFile};
use trainer_control::StateDigest;
use trainer_core::{Error, Result, ensure};
use trainer_graph::{Device, StateReader};

pub use self::host::{HostState, read_floats};
use self::part::Digester;
pub use self::part::StatePart;
pub use self::verified::Verified;

/// Small enough to be hashed and copied in one trip through the cache.
const PIECE: usize = 256 << 10;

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

/// Hashes a device's state, and writes its share of the copy `into`, if that is given.
pub fn digest(
    state: StateReader,
    part: &StatePart,
    step: u64,
    into: Option<Handle>,
) -> Result<StateDigest> {
    let copy = into.map(SharedFile::open).transpose().map_err(cannot_copy)?;
    let (mut digester, mut finite) = (part.digester(), true);
    state(&mut |mut bytes| {
        while let Range { start, end } = digester.next_piece(bytes.len())
            && start < end
        {
            let piece = bytes.split_off(..end - start).expect("it is no longer than they are");
            finite &= part.is_finite(start, piece);
            digester.update(piece);
            let Some(copy) = &copy else { continue };
            for span in part.written.iter().filter(|it| it.start < end && start < it.end) {
                let [first, last] = [span.start.max(start), span.end.min(end)];
                copy.file()
                    .write_all_at(&piece[first - start..last - start], first as u64)
                    .map_err(cannot_copy)?;
            }
        }
        Ok(())
    })?;
    Ok(digester.finish(step, finite))
}

/// Loads a device's part of a copy, and checks what arrived against the digest of the whole.
pub fn restore(
    device: &mut impl Device,
    part: &StatePart,
    from: Handle,
    expected: StateDigest,
) -> Result<()> {
    let (copy, mut digester) = (SharedFile::open(from).map_err(cannot_copy)?, part.digester());
    device.write_state(&mut |into| read_next(&copy, &mut digester, into))?;
    let mut of_others = vec![0; PIECE];
    while !digester.next_piece(1).is_empty() {
        read_next(&copy, &mut digester, &mut of_others)?;
    }
    ensure!(digester.matches(expected), "the state that it received does not match its digest");
    Ok(())
}

/// Fills `into` with what the digester takes next, as far as there is any.
fn read_next(copy: &SharedFile, digester: &mut Digester, mut into: &mut [u8]) -> Result<()> {
    while let Range { start, end } = digester.next_piece(into.len())
        && start < end
    {
        let piece = into.split_off_mut(..end - start).expect("it is no longer than they are");
        copy.file().read_exact_at(piece, start as u64).map_err(cannot_copy)?;
        digester.update(piece);
    }
    Ok(())
}

/// Gives a device the machine's frozen tensors, which nothing can change from then on.
pub fn attach_frozen(device: &mut impl Device, frozen: Handle) -> Result<()> {
    let mapped = SharedFile::open(frozen).and_then(|file| file.freeze());
    device.set_frozen(Arc::new(mapped.map_err(cannot_copy)?))
}

fn cannot_copy(error: io::Error) -> Error {
    Error::new(format!("cannot copy the state: {error}"))
}
