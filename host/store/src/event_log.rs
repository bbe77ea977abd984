//! The file `events.jsonl`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use crate::disk::{Disk, Result};

pub struct EventLog {
    path: PathBuf,
    file: File,
    disk: Disk,
    /// The number of the last fault that was there when it was opened.
    pub faults: u64,
}

#[derive(serde::Deserialize)]
struct FaultLine {
    number: u64,
}

impl EventLog {
    /// A last line that a crash cut short is dropped, so that every line parses.
    pub(crate) fn open(path: PathBuf, disk: Disk) -> Result<Self> {
        let mut options = File::options();
        let file = disk
            .attempt("open", &path, || options.create(true).read(true).append(true).open(&path))?;
        let (mut reader, mut line) = (BufReader::new(&file), Vec::new());
        let (mut whole, mut faults) = (0, 0);
        let mut read_lines = || {
            for _ in 0..1000 {
                line.clear();
                reader.read_until(b'\n', &mut line)?;
                if !line.ends_with(b"\n") {
                    return Ok(false);
                }
                whole += line.len() as u64;
                if str::from_utf8(&line).is_ok_and(|line| line.contains(r#""event":"fault""#)) {
                    faults =
                        serde_json::from_slice(&line).map_or(faults, |it: FaultLine| it.number);
                }
            }
            Ok(true)
        };
        while disk.attempt("read", &path, &mut read_lines)? {}
        if !line.is_empty() {
            disk.attempt("write", &path, || file.set_len(whole))?;
        }
        Ok(Self { path, file, disk, faults })
    }

    /// Takes from `lines` what it writes, so that after an error the rest can follow.
    pub fn append(&mut self, lines: &mut Vec<u8>) -> Result<()> {
        while !lines.is_empty() {
            let write = || match self.file.write(lines) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                other => other,
            };
            let written = self.disk.attempt("write", &self.path, write)?;
            lines.drain(..written);
        }
        Ok(())
    }
}
