use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sha2::{Digest, Sha256};
use trainer_base::limits::KEPT_FILES;
use trainer_base::watch::{blocking, lock};
use trainer_base::{Fault, FaultKind, Limits};

use crate::{Record, Summary};

const CONFIG: &str = "config.toml";
const EVENTS: &str = "events.jsonl";
const SUMMARY: &str = "summary.json";
const WEIGHTS: &str = "model.safetensors";
const KEPT: &str = "kept";
const OURS: [&str; 5] = [SUMMARY, WEIGHTS, EVENTS, KEPT, CONFIG];

/// A large file goes in pieces, so that `limits.io` measures a stall and not a slow disk.
const PIECE: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {verb} {}: {cause}", path.display())]
    Io { verb: &'static str, path: PathBuf, cause: io::Error },
    #[error("another trainer is running in {}", .0.display())]
    Busy(PathBuf),
    #[error("plugins keep more than {0} in the run folder (limits.kept_files)")]
    KeptTooMuch(String),
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::new(FaultKind::Io, error)
    }
}

type Result<T> = std::result::Result<T, StoreError>;

/// A run folder, held against other jobs for as long as this lives.
pub struct RunFolder {
    path: PathBuf,
    limits: Limits,
    /// The folder itself, which carries the lock.
    _lock: File,
    events: Mutex<Option<File>>,
    kept_sizes: Mutex<HashMap<PathBuf, usize>>,
}

impl RunFolder {
    pub fn open(path: &Path, limits: Limits) -> Result<Self> {
        let folder = attempt("create", path, &limits, || {
            fs::create_dir_all(path)?;
            File::open(path)
        })?;
        // A file system without locks is no reason to refuse a run.
        let locked = attempt("lock", path, &limits, || Ok(folder.try_lock()))?;
        if let Err(TryLockError::WouldBlock) = locked {
            return Err(StoreError::Busy(path.to_owned()));
        }
        let (events, kept_sizes) = Default::default();
        Ok(Self { path: path.to_owned(), limits, _lock: folder, events, kept_sizes })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The name of a file that a run would write, if one is there already.
    pub fn occupied_by(&self) -> Result<Option<&'static str>> {
        let exists = |name: &&str| self.path.join(name).symlink_metadata().is_ok();
        attempt("read", &self.path, &self.limits, || Ok(OURS.into_iter().find(exists)))
    }

    /// The first of `inputs` that [`clear`](Self::clear) would remove.
    pub fn endangered<'a>(&self, inputs: &'a [PathBuf]) -> Result<Option<&'a PathBuf>> {
        attempt("read", &self.path, &self.limits, || {
            let folder = self.path.canonicalize()?;
            let is_ours =
                |real: PathBuf| OURS.iter().any(|name| real.starts_with(folder.join(name)));
            Ok(inputs.iter().find(|input| input.canonicalize().is_ok_and(is_ours)))
        })
    }

    /// Removes what a run writes, and nothing else.
    pub fn clear(&self) -> Result<()> {
        OURS.into_iter().try_for_each(|name| self.remove(name))
    }

    pub fn config(&self) -> Result<Option<String>> {
        self.read(CONFIG)
    }

    /// The summary, if there is a whole one.
    pub fn summary(&self) -> Result<Option<Summary>> {
        Ok(self.read(SUMMARY)?.and_then(|text| serde_json::from_str(&text).ok()))
    }

    /// Marks the start of an attempt: an earlier summary no longer holds.
    pub fn begin(&self, config: &str) -> Result<()> {
        self.remove(SUMMARY)?;
        self.write(&self.path.join(CONFIG), config.as_bytes())
    }

    /// Appends a line in one write, so that a reader sees it at once and whole.
    pub fn log(&self, event: &Record) -> Result<()> {
        let (path, mut events) = (self.path.join(EVENTS), lock(&self.events));
        attempt("write", &path, &self.limits, || {
            let file = match &mut *events {
                Some(file) => file,
                None => events.insert(File::options().create(true).append(true).open(&path)?),
            };
            file.write_all((serde_json::to_string(event)? + "\n").as_bytes())
        })
    }

    /// Gives the file's SHA-256.
    pub fn write_weights(&self, encoded: &[u8]) -> Result<String> {
        self.write(&self.path.join(WEIGHTS), encoded)?;
        Ok(format!("{:x}", Sha256::digest(encoded)))
    }

    /// The SHA-256 of the weights, if they are there.
    pub fn weights_hash(&self) -> Result<Option<String>> {
        let path = self.path.join(WEIGHTS);
        let opened = attempt("read", &path, &self.limits, || unless_missing(File::open(&path)))?;
        let (Some(file), mut hash) = (opened, Sha256::new()) else { return Ok(None) };
        let mut piece = || io::copy(&mut (&file).take(PIECE as u64), &mut hash);
        while attempt("read", &path, &self.limits, &mut piece)? > 0 {}
        Ok(Some(format!("{:x}", hash.finalize())))
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        let path = self.path.join(SUMMARY);
        let text =
            attempt("write", &path, &self.limits, || Ok(serde_json::to_string_pretty(summary)?))?;
        self.write(&path, (text + "\n").as_bytes())
    }

    /// Stores a plugin's file. Both names must be plain ones, with no path in them.
    pub fn keep(&self, plugin: &str, name: &str, contents: &[u8]) -> Result<()> {
        let folder = self.path.join(KEPT).join(plugin);
        let (path, mut sizes) = (folder.join(name), lock(&self.kept_sizes));
        sizes.remove(&path);
        if sizes.len() >= KEPT_FILES {
            return Err(StoreError::KeptTooMuch(format!("{KEPT_FILES} files")));
        }
        if sizes.values().sum::<usize>() + contents.len() > self.limits.kept_files.bytes() {
            return Err(StoreError::KeptTooMuch(self.limits.kept_files.to_string()));
        }
        sizes.insert(path.clone(), contents.len());
        attempt("create", &folder, &self.limits, || fs::create_dir_all(&folder))?;
        self.write(&path, contents)
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        attempt("read", &path, &self.limits, || unless_missing(fs::read_to_string(&path)))
    }

    fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        let remove =
            || if name == KEPT { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        attempt("remove", &path, &self.limits, || unless_missing(remove()).map(drop))
    }

    /// Writes beside the file and renames, so that a crash leaves the old file or the new one.
    fn write(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let partial = path.with_file_name(format!(".{name}.partial"));
        let mut file = attempt("write", path, &self.limits, || File::create(&partial))?;
        for piece in contents.chunks(PIECE) {
            attempt("write", path, &self.limits, || {
                file.write_all(piece).and_then(|()| file.sync_data())
            })?;
        }
        attempt("write", path, &self.limits, || fs::rename(&partial, path))
    }
}

fn attempt<T>(
    verb: &'static str,
    path: &Path,
    limits: &Limits,
    call: impl FnOnce() -> io::Result<T>,
) -> Result<T> {
    blocking(format!("an attempt to {verb} {}", path.display()), limits.io, call)
        .map_err(|cause| StoreError::Io { verb, path: path.to_owned(), cause })
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
