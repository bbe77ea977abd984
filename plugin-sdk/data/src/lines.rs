//! A text file's lines.

use std::io::{BufRead, Read};

use trainer_sdk::prelude::*;

use crate::text::{Encoding, Text};

/// Room for a million columns, and little enough that a file without line ends fails fast.
pub const MAX_LINE_BYTES: usize = 16 << 20;

pub struct Lines {
    path: String,
    text: Text,
    /// Of the line last read, from 1.
    pub number: u64,
}

impl Lines {
    pub fn open(path: &str, encoding: &Encoding) -> Result<Self> {
        Ok(Self { path: path.to_owned(), text: Text::open(path, encoding)?, number: 0 })
    }

    /// Calls `visit` with each line and its number. An error gains the file and the line.
    pub fn for_each(
        path: &str,
        encoding: &Encoding,
        mut visit: impl FnMut(&str, u64) -> Result<()>,
    ) -> Result<()> {
        let mut lines = Self::open(path, encoding)?;
        while let Some(line) = lines.read()? {
            let number = lines.number;
            visit(&line, number).map_err(|error| error.at(format_args!("{path}:{number}")))?;
        }
        Ok(())
    }

    /// The next line, without its end. An error names the file and the line.
    pub fn read(&mut self) -> Result<Option<String>> {
        self.number += 1;
        let mut line = Vec::new();
        let count =
            (&mut self.text).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)?;
        line.pop_if(|last| *last == b'\n');
        ensure!(
            line.len() <= MAX_LINE_BYTES,
            "{}:{}: the line is longer than {} MiB",
            self.path,
            self.number,
            MAX_LINE_BYTES >> 20
        );
        let mut line = String::from_utf8(line)?;
        // Where files were joined end to end, each has left its byte-order mark.
        if line.starts_with('\u{feff}') {
            line.remove(0);
        }
        Ok((count > 0).then_some(line))
    }
}
