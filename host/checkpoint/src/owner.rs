//! Which job a run folder belongs to.

use std::fs::{File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

/// It holds its job's token. A lock on a file reaches other machines over NFS, and one on a folder
/// does not.
const LOCK: &str = ".trainer.lock";

/// A job's hold on the folder that it opened, whatever comes to be at that path later.
pub(crate) struct Owner {
    path: PathBuf,
    folder: File,
    token: String,
    lock: OnceLock<File>,
}

impl Owner {
    /// `None` if a job on this machine has it. Nothing is written yet.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let folder = File::open(path)?;
        let token = format!("{:016x}\n", RandomState::new().hash_one(path));
        Ok(is_free(&folder).then(|| Self {
            path: path.to_owned(),
            folder,
            token,
            lock: OnceLock::new(),
        }))
    }

    /// False if a job on another machine has it. Where locks do not reach that job, it finds its
    /// token gone, and stops.
    pub fn take(&self) -> io::Result<bool> {
        if self.lock.get().is_some() {
            return Ok(true);
        }
        let mut file = File::options().create(true).append(true).open(self.lock_path())?;
        if !is_free(&file) {
            return Ok(false);
        }
        file.set_len(0)?;
        file.write_all(self.token.as_bytes())?;
        file.sync_data()?;
        Ok(self.lock.set(file).is_ok())
    }

    /// Whether the folder has been deleted, or another job has taken it.
    pub fn is_lost(&self) -> io::Result<bool> {
        match self.lock.get().map(|_| fs::read(self.lock_path())) {
            None => Ok(false),
            Some(Ok(token)) => Ok(token != self.token.as_bytes()),
            Some(Err(error)) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Ok(true),
                _ => Err(error),
            },
        }
    }

    /// The way to `path` through the open folder, so that no write can land in its successor.
    pub fn locate(&self, path: &Path) -> PathBuf {
        let folder = PathBuf::from(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        path.strip_prefix(&self.path).map_or_else(|_| path.to_owned(), |inner| folder.join(inner))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn lock_path(&self) -> PathBuf {
        self.locate(&self.path.join(LOCK))
    }
}

/// Takes the lock if it is free. A file system without locks is no reason to refuse a run.
fn is_free(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}
