//! A copy that is checked as it is read.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use trainer_base::SharedFile;
use trainer_base::watch::note_progress;
use trainer_control::StateDigest;
use xxhash_rust::xxh3::xxh3_64;

use super::{PIECE, StatePart};

/// It can be read in any order, and is never in memory whole.
pub struct Verified {
    copy: Arc<SharedFile>,
    bytes: usize,
    /// Of each piece, so that what is read later is what was checked.
    hashes: Vec<u64>,
}

impl Verified {
    /// If it is of a state, it must match that state's digest.
    pub fn new(
        copy: Arc<SharedFile>,
        state: Option<(&StatePart, StateDigest)>,
    ) -> io::Result<Self> {
        let bytes = copy.file().metadata()?.len() as usize;
        let mut this = Self { copy, bytes, hashes: Vec::new() };
        let mut check = state.map(|(whole, expected)| (whole.digester(), expected));
        for nth in 0..bytes.div_ceil(PIECE) {
            let piece = this.piece(nth)?;
            check.iter_mut().for_each(|(digester, _)| digester.update(&piece));
            this.hashes.push(xxh3_64(&piece));
            note_progress();
        }
        if check.is_none_or(|(digester, expected)| digester.matches(expected)) {
            Ok(this)
        } else {
            Err(mismatch())
        }
    }

    fn piece(&self, nth: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; PIECE.min(self.bytes - nth * PIECE)];
        self.copy.file().read_exact_at(&mut bytes, (nth * PIECE) as u64).map(|()| bytes)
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
