//! Positioned reads under `limits.io`. A mapped file would stall in a page fault, unwatched.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use trainer_base::limits::Time;
use trainer_base::watch::blocking;

use super::Rejection;

/// A large read goes in pieces, so that `limits.io` measures a stall and not a slow disk.
pub(super) const PIECE: usize = 1 << 20;

pub(super) struct Reader {
    pub path: PathBuf,
    pub length: u64,
    file: File,
    activity: Arc<str>,
    limit: Time,
}

impl Reader {
    pub fn open(path: &Path, limit: Time) -> Result<Self, Rejection> {
        let activity: Arc<str> = format!("reading {}", path.display()).into();
        let (file, length) = blocking(activity.clone(), limit, || {
            // Asked first, since opening a pipe waits for a writer.
            let kind = fs::metadata(path).map_err(failed)?.file_type();
            if kind.is_dir() {
                let advice = "Give the path of the file of weights in it.".to_owned();
                return Err(Rejection::new("it is a folder").with_lines([advice]));
            }
            if !kind.is_file() {
                let advice = "Save its contents to a file first.".to_owned();
                return Err(Rejection::new("it is a pipe or device").with_lines([advice]));
            }
            let file = File::open(path).map_err(failed)?;
            let length = file.metadata().map_err(failed)?.len();
            Ok((file, length))
        })?;
        Ok(Self { path: path.into(), length, file, activity, limit })
    }

    /// The bytes asked for must lie within `length`.
    pub fn fill(&self, bytes: &mut [u8], mut offset: u64) -> Result<(), Rejection> {
        for piece in bytes.chunks_mut(PIECE) {
            let read = || self.file.read_exact_at(piece, offset);
            blocking(self.activity.clone(), self.limit, read).map_err(failed)?;
            offset += piece.len() as u64;
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, length: u64) -> Result<Vec<u8>, Rejection> {
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes, offset).map(|()| bytes)
    }

    pub fn check_reaches(&self, end: u64) -> Result<(), Rejection> {
        let length = self.length;
        if end > length {
            return Err(Rejection::cut_short(format_args!(
                "it has {length} bytes, and needs {end}"
            )));
        }
        Ok(())
    }

    /// Bytes too many may have come in anywhere, and moved all that follows them.
    pub fn check_length(&self, end: u64, source: &str) -> Result<(), Rejection> {
        let length = self.length;
        if end < length {
            let how = format!("it has {length} bytes, and its {source} says {end}");
            return Err(Rejection::damaged(how));
        }
        self.check_reaches(end)
    }
}

fn failed(error: io::Error) -> Rejection {
    match error.kind() {
        ErrorKind::NotFound => Rejection::new("no such file"),
        ErrorKind::UnexpectedEof => Rejection::new("it grew shorter while it was being read"),
        _ => Rejection::new(format_args!("cannot read it: {error}")),
    }
}
