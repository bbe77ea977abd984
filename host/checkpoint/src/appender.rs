//! Append-only files in the run folder.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::disk::{Disk, Result};

/// A file that only grows.
pub struct Appender {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    disk: Disk,
}

impl Appender {
    pub(crate) fn open(path: PathBuf, disk: Disk) -> Result<Self> {
        let open = |path: &Path| File::options().create(true).append(true).open(path);
        Ok(Self { file: disk.change("open", &path, open)?, path, disk })
    }

    /// Takes from `bytes` what it writes, so that after an error the rest can follow.
    pub fn append(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        while !bytes.is_empty() {
            let write = |_: &Path| match self.file.write(bytes) {
                Ok(0) => Err(ErrorKind::WriteZero.into()),
                other => other,
            };
            let written = self.disk.change("write", &self.path, write)?;
            bytes.drain(..written);
        }
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.disk.attempt("write", &self.path, || self.file.sync_data())
    }
}
