//! A piece of a copy of the state, as it travels between machines.

use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use trainer_base::SharedFile;
use trainer_control::StateId;

#[derive(Serialize, Deserialize)]
pub struct Piece {
    pub id: StateId,
    pub offset: u64,
    pub bytes: Vec<u8>,
}

impl Piece {
    /// A copy's file grows with any write, so a peer's offset must be held to the copy's `size`.
    pub fn check(&self, size: usize) -> Result<(), String> {
        let (offset, length) = (self.offset, self.bytes.len() as u64);
        if offset.saturating_add(length) <= size as u64 {
            return Ok(());
        }
        Err(format!("{length} bytes at offset {offset} of a state of at most {size} bytes"))
    }

    pub fn write_into(&self, copy: &SharedFile) -> io::Result<()> {
        copy.file().write_all_at(&self.bytes, self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::Piece;

    #[test]
    fn a_piece_must_end_within_its_copy() {
        let fits = |offset: u64| Piece { id: 1, offset, bytes: vec![0; 4] }.check(12).is_ok();
        assert_eq!([0, 8, 9, 1 << 40, u64::MAX].map(fits), [true, true, false, false, false]);
    }
}
