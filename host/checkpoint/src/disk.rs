//! File operations under `limits.io`, with errors that name the file.

use std::borrow::Cow;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use sha2::{Digest, Sha256};
use trainer_base::limits::Time;
use trainer_base::watch::blocking;
use trainer_base::{Fault, FaultKind};

use crate::owner::Owner;

/// A large file goes in pieces, so that `limits.io` measures a stall and not a slow disk.
const PIECE: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {verb} {}: {cause}", path.display())]
    Io { verb: &'static str, path: PathBuf, cause: io::Error },
    #[error("another trainer is running in {}", .0.display())]
    Busy(PathBuf),
    #[error("{} has been deleted, or taken over by another job; nothing more is written there", .0.display())]
    Lost(PathBuf),
    #[error("plugins keep more than {0} in the run folder (limits.kept_files)")]
    KeptTooMuch(String),
    #[error("cannot encode a checkpoint: {0}")]
    Encoding(String),
}

/// Why a checkpoint cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    /// Another checkpoint may serve.
    #[error("{0}")]
    Damaged(String),
    /// It is intact, so ignoring it would lose its work.
    #[error("{0}")]
    Unfit(String),
    #[error(transparent)]
    Unread(#[from] StoreError),
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::new(FaultKind::Io, error)
    }
}

pub(crate) type Result<T> = std::result::Result<T, StoreError>;

/// A file's contents, in order.
pub(crate) trait Pieces<'a>: Iterator<Item = io::Result<Cow<'a, [u8]>>> {}

impl<'a, T: Iterator<Item = io::Result<Cow<'a, [u8]>>>> Pieces<'a> for T {}

pub(crate) fn pieces_of(contents: &[u8]) -> impl Pieces<'_> {
    contents.chunks(PIECE).map(|piece| Ok(piece.into()))
}

#[derive(Clone)]
pub(crate) struct Disk {
    pub limit: Time,
    /// Set for the job that writes to a run folder.
    pub owner: Option<Arc<Owner>>,
}

impl Disk {
    fn locate(&self, path: &Path) -> PathBuf {
        self.owner.as_ref().map_or_else(|| path.to_owned(), |owner| owner.locate(path))
    }

    /// As [`attempt`](Self::attempt), for a change that only the folder's owner may make. `call`
    /// gets the path to use.
    pub fn change<T>(
        &self,
        verb: &'static str,
        path: &Path,
        call: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        if let Some(owner) = &self.owner
            && self.attempt(verb, path, || owner.is_lost())?
        {
            return Err(StoreError::Lost(owner.path().to_owned()));
        }
        self.attempt(verb, path, || call(&self.locate(path)))
    }

    pub fn attempt<T>(
        &self,
        verb: &'static str,
        path: &Path,
        call: impl FnOnce() -> io::Result<T>,
    ) -> Result<T> {
        blocking(format!("an attempt to {verb} {}", path.display()), self.limit, call)
            .map_err(|cause| StoreError::Io { verb, path: path.to_owned(), cause })
    }

    pub fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        self.read_into(path, Vec::new())
    }

    pub fn open(&self, path: &Path) -> Result<Option<File>> {
        self.attempt("read", path, || unless_missing(File::open(self.locate(path))))
    }

    pub fn sha256(&self, path: &Path) -> Result<Option<String>> {
        Ok(self.read_into(path, Sha256::new())?.map(|hash| format!("{:x}", hash.finalize())))
    }

    fn read_into<W: Write>(&self, path: &Path, mut sink: W) -> Result<Option<W>> {
        let Some(file) = self.open(path)? else { return Ok(None) };
        let mut piece = || io::copy(&mut (&file).take(PIECE as u64), &mut sink);
        while self.attempt("read", path, &mut piece)? > 0 {}
        Ok(Some(sink))
    }

    pub fn list(&self, folder: &Path) -> Result<Vec<String>> {
        self.attempt("read", folder, || {
            let entries = unless_missing(fs::read_dir(self.locate(folder)))?.into_iter().flatten();
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        })
    }

    pub fn create_folder(&self, path: &Path) -> Result<()> {
        self.change("create", path, |path| fs::create_dir_all(path))
    }

    /// A file or a folder, if it is there.
    pub fn remove(&self, path: &Path) -> Result<()> {
        self.change("remove", path, |path| match unless_missing(path.symlink_metadata())? {
            Some(found) if found.is_dir() => fs::remove_dir_all(path),
            Some(_) => fs::remove_file(path),
            None => Ok(()),
        })
    }

    /// Writes `path` through to the disk, and gives its SHA-256. Errors name `shown`, the name that
    /// it will have.
    pub fn write<'a>(
        &self,
        path: &Path,
        shown: &Path,
        mut pieces: impl Pieces<'a>,
    ) -> Result<String> {
        let mut file = self.change("write", shown, |_| File::create(self.locate(path)))?;
        let (mut hash, mut unsynced) = (Sha256::new(), 0);
        while let Some(piece) = self.attempt("write", shown, || pieces.next().transpose())? {
            hash.update(&piece);
            self.attempt("write", shown, || file.write_all(&piece))?;
            unsynced += piece.len();
            if unsynced >= PIECE {
                self.attempt("write", shown, || file.sync_data())?;
                unsynced = 0;
            }
        }
        self.attempt("write", shown, || file.sync_data())?;
        Ok(format!("{:x}", hash.finalize()))
    }

    pub fn sync_folder(&self, path: &Path) -> Result<()> {
        self.change("write", path, |path| match File::open(path)?.sync_all() {
            // Some network file systems cannot sync a folder.
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
            {
                Ok(())
            }
            other => other,
        })
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.change("write", to, |to| fs::rename(self.locate(from), to))?;
        to.parent().map_or(Ok(()), |folder| self.sync_folder(folder))
    }

    /// Writes beside the file and renames, so that a crash leaves the old file or the new one.
    pub fn replace(&self, path: &Path, contents: &[u8]) -> Result<()> {
        self.replace_with(path, pieces_of(contents)).map(drop)
    }

    /// Likewise, and gives the file's SHA-256.
    pub fn replace_with<'a>(&self, path: &Path, pieces: impl Pieces<'a>) -> Result<String> {
        let partial = hidden(path, "partial");
        let written = self
            .write(&partial, path, pieces)
            .and_then(|hash| self.rename(&partial, path).map(|()| hash));
        written.inspect_err(|_| _ = self.remove(&partial))
    }

    /// Likewise, for a file that need not outlast a power cut.
    pub fn replace_unsynced(&self, path: &Path, contents: &[u8]) -> Result<()> {
        self.change("write", path, |path| {
            let partial = hidden(path, "partial");
            fs::write(&partial, contents).and_then(|()| fs::rename(&partial, path))
        })
    }
}

/// `.name.state`, beside `name`.
pub(crate) fn hidden(path: &Path, state: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{state}", path.file_name().unwrap_or_default().display()))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
