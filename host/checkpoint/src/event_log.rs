//! The file `events.jsonl`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use crate::appender::Appender;
use crate::disk::{Disk, Result};

/// Gives the number of the fault that a line reports, if it reports one.
pub type FaultNumber = fn(&[u8]) -> Option<u64>;

pub struct EventLog {
    pub file: Appender,
    /// The number of the last fault that was there when it was opened.
    pub faults: u64,
    /// Its size then.
    pub earlier_bytes: u64,
}

impl EventLog {
    /// A last line that a crash cut short is dropped, so that every line parses.
    pub(crate) fn open(path: PathBuf, disk: Disk, fault_number: FaultNumber) -> Result<Self> {
        let file = Appender::open(path.clone(), disk.clone())?;
        let (mut reader, mut faults) = (TailReader::open(path, disk.clone())?, 0);
        while reader.read_some(|_, line| faults = fault_number(line).unwrap_or(faults))? {}
        if !reader.line.is_empty() {
            disk.attempt("write", &file.path, || file.file.set_len(reader.whole))?;
        }
        Ok(Self { file, faults, earlier_bytes: reader.whole })
    }
}

/// Reads whole lines from a file that may still grow.
pub struct TailReader {
    path: PathBuf,
    reader: BufReader<File>,
    disk: Disk,
    /// The bytes of the lines so far, and the start of the next.
    whole: u64,
    line: Vec<u8>,
}

impl TailReader {
    pub(crate) fn open(path: PathBuf, disk: Disk) -> Result<Self> {
        let reader = BufReader::new(disk.attempt("read", &path, || File::open(&path))?);
        Ok(Self { path, reader, disk, whole: 0, line: Vec::new() })
    }

    /// Passes some lines to `take`, each with its offset, and returns whether there may be more.
    pub fn read_some(&mut self, mut take: impl FnMut(u64, &[u8])) -> Result<bool> {
        self.disk.attempt("read", &self.path, || {
            for _ in 0..1000 {
                self.reader.read_until(b'\n', &mut self.line)?;
                if !self.line.ends_with(b"\n") {
                    return Ok(false);
                }
                take(self.whole, &self.line);
                self.whole += self.line.len() as u64;
                self.line.clear();
            }
            Ok(true)
        })
    }
}
