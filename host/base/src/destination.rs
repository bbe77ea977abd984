//! A file that is written atomically, and replaces another only when asked to.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Read, Write, stdout};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::NamedTempFile;

use crate::limits::Time;
use crate::watch::blocking;
use crate::{ConfigError, Fault, FaultKind};

/// So that `limits.io` measures a stall, and not a slow disk.
const PIECE: usize = 16 << 20;

/// A file whose reads and writes have a deadline.
pub struct Watched<F> {
    pub file: F,
    pub name: String,
    pub limit: Time,
}

impl<F: Write> Write for Watched<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        blocking(format!("writing {}", self.name), self.limit, || self.file.write(piece))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<F: Read> Read for Watched<F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        blocking(format!("reading {}", self.name), self.limit, || self.file.read(into))
    }
}

pub struct Destination {
    /// A pipe or a terminal, whose reader may take its time.
    stream: Option<Box<dyn Write>>,
    path: PathBuf,
    overwrite: bool,
    limit: Time,
}

impl Destination {
    /// With no path it is standard output.
    pub fn open(path: Option<&Path>, overwrite: bool, limit: Time) -> Result<Self, ConfigError> {
        let Some(path) = path.filter(|&path| path != "-") else {
            let (stream, path) = (Some(Box::new(stdout()) as _), "the output".into());
            return Ok(Self { stream, path, overwrite, limit });
        };
        let open = || match path.metadata() {
            Ok(found) if !found.is_file() => Ok(Some(Box::new(File::create(path)?) as _)),
            Ok(_) if !overwrite => Err(io::Error::other("it exists; --overwrite replaces it")),
            _ if path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                Err(io::Error::other("give the name of a file"))
            }
            _ => {
                fs::create_dir_all(folder_of(path))?;
                tempfile::tempfile_in(folder_of(path)).map(|_| None)
            }
        };
        let stream = blocking(format!("opening {}", path.display()), limit, open);
        let refuse = |why| ConfigError::new(format_args!("--out {}", path.display()), why);
        Ok(Self { stream: stream.map_err(refuse)?, path: path.into(), overwrite, limit })
    }

    /// Calls `fill` to write all of it. A closed pipe, as from `head`, is no fault.
    pub fn fill(self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Fault> {
        let Self { stream, path, overwrite, limit } = self;
        let name = path.display().to_string();
        let filled = match stream {
            Some(mut stream) => fill(&mut stream).and_then(|()| stream.flush()),
            None => {
                let mut builder = tempfile::Builder::new();
                builder.permissions(Permissions::from_mode(0o666)).suffix(".partial");
                let writing = format!("writing {name}");
                // A link stays, and the file that it leads to is replaced.
                let path = blocking(&*writing, limit, || path.canonicalize().unwrap_or(path));
                let partial = blocking(&*writing, limit, || builder.tempfile_in(folder_of(&path)));
                partial.and_then(|file| {
                    let mut watched = Watched { file, name: name.clone(), limit };
                    fill(&mut watched)?;
                    let keep = if overwrite {
                        NamedTempFile::persist
                    } else {
                        NamedTempFile::persist_noclobber
                    };
                    blocking(writing, limit, || {
                        keep(watched.file, path).map(drop).map_err(Into::into)
                    })
                })
            }
        };
        match filled {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Fault::new(FaultKind::Io, format_args!("cannot write {name}: {error}")))
            }
            _ => Ok(()),
        }
    }
}

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path).with_file_name("")
}
