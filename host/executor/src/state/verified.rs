//! A copy that is checked as it is read.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use trainer_base::SharedFile;
use trainer_base::watch::note_progress;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::PIECE;

/// It can be read in any order, and is never in memory whole.
pub struct Verified {
    copy: Arc<SharedFile>,
    bytes: usize,
    /// Of each piece, so that what is read later is what was checked.
    hashes: Vec<u64>,
}

impl Verified {
    /// It must match the digest, if it has one already.
    pub fn new(copy: Arc<SharedFile>, digest: Option<u128>) -> io::Result<Self> {
        let bytes = copy.file().metadata()?.len() as usize;
        let (mut this, mut whole) = (Self { copy, bytes, hashes: Vec::new() }, Xxh3Default::new());
        for nth in 0..bytes.div_ceil(PIECE) {
            let piece = this.piece(nth)?;
            whole.update(&piece);
            this.hashes.push(xxh3_64(&piece));
            note_progress();
        }
        if digest.is_none_or(|it| it == whole.digest128()) { Ok(this) } else { Err(mismatch()) }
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
