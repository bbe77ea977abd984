//! Downloads one file, resuming after a dropped connection or a killed process.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};
use trainer_base::Limits;
use trainer_base::watch::blocking;
use trainer_core::{Error, Result, bail, ensure};

use super::request::{Want, request};

const UNFINISHED: &str = ".trainer-download-";
const PIECE: usize = 1 << 20;

pub struct Download<'a> {
    url: &'a str,
    blob: &'a Path,
    etag: &'a str,
    limits: &'a Limits,
    /// The unfinished file, locked, and its path.
    file: (File, PathBuf),
    /// Of its bytes so far.
    hash: Sha256,
    pub length: u64,
}

impl<'a> Download<'a> {
    pub fn open(url: &'a str, blob: &'a Path, etag: &'a str, limits: &'a Limits) -> Result<Self> {
        let folder = blob.parent().unwrap_or(blob);
        let file = blocking(format!("downloading {url}"), limits.io, || unfinished(folder, etag));
        let file = file.map_err(|error| Error::from(error).at(folder.display()))?;
        let mut this = Self { url, blob, etag, limits, file, hash: Sha256::new(), length: 0 };
        while let count @ 1.. =
            this.on_disk(|it| io::copy(&mut (&it.file.0).take(PIECE as u64), &mut it.hash))?
        {
            this.length += count;
        }
        Ok(this)
    }

    /// Asks for the rest, and gives the file its name once it is complete.
    pub fn resume(&mut self, size: Option<u64>) -> Result<()> {
        let mut response = request(self.url, Want::From(self.length), self.limits)?;
        if response.status() == 416 {
            response = request(self.url, Want::From(0), self.limits)?;
        }
        if response.status() != 206 {
            self.start_again()?;
        }
        let (mut body, mut piece) = (response.into_body().into_reader(), vec![0; PIECE]);
        loop {
            let read = blocking(self.activity(), self.limits.io, || body.read(&mut piece));
            let count @ 1.. = read.map_err(|error| Error::from(error).at(self.url))? else { break };
            if let Some(size) = size.filter(|&size| self.length + count as u64 > size) {
                self.start_again()?;
                bail!("{}: the download is longer than its stated {size} bytes", self.url);
            }
            self.on_disk(|it| it.file.0.write_all(&piece[..count])).or_else(|error| {
                self.start_again()?;
                Err(error)
            })?;
            self.hash.update(&piece[..count]);
            self.length += count as u64;
        }
        let hash = format!("{:x}", self.hash.clone().finalize());
        let is_whole = self.etag.len() != hash.len() || self.etag == hash;
        if !is_whole {
            self.start_again()?;
        }
        ensure!(is_whole, "{}: the download does not match its SHA-256", self.url);
        self.on_disk(|Self { file: (file, path), blob, .. }| {
            file.set_permissions(PermissionsExt::from_mode(0o644))?;
            file.sync_all()?;
            fs::rename(path, blob)
        })
    }

    fn start_again(&mut self) -> Result<()> {
        (self.hash, self.length) = Default::default();
        self.on_disk(|it| it.file.0.set_len(0).and_then(|()| it.file.0.rewind()))
    }

    fn activity(&self) -> String {
        format!("downloading {}", self.url)
    }

    fn on_disk<T>(&mut self, call: impl FnOnce(&mut Self) -> io::Result<T>) -> Result<T> {
        blocking(self.activity(), self.limits.io, || call(self))
            .map_err(|error| Error::from(error).at(self.blob.display()))
    }
}

/// What an ended process has left of this file, or else a new one. A live process holds the lock on
/// its own. What is left of other files is removed.
fn unfinished(folder: &Path, etag: &str) -> io::Result<(File, PathBuf)> {
    fs::create_dir_all(folder)?;
    let (prefix, mut found) = (format!("{UNFINISHED}{etag}-"), None);
    for entry in fs::read_dir(folder)?.flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        let open = || File::options().read(true).write(true).open(&path).ok();
        let left = name.starts_with(UNFINISHED).then(open).flatten();
        // One that was finished just before it was locked has gone from here.
        match left.filter(|file| file.try_lock().is_ok() && path.exists()) {
            Some(file) if name.starts_with(&prefix) && found.is_none() => {
                found = Some((file, path))
            }
            Some(_) => _ = fs::remove_file(path),
            None => {}
        }
    }
    if let Some(found) = found {
        return Ok(found);
    }
    loop {
        let (file, path) = tempfile::NamedTempFile::with_prefix_in(&prefix, folder)?.keep()?;
        // A file system without locks is no reason to refuse a download.
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok((file, path));
        }
    }
}
