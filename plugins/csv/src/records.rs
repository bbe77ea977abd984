//! Lines as rows of cells. A quoted cell may hold delimiters, line ends and doubled quotes.
//!
//! General CSV readers forgive a stray quote by merging rows. This one refuses it.

use trainer_data::lines::{Lines, MAX_LINE_BYTES};
use trainer_sdk::prelude::*;

/// One row. Its cells share a buffer, so reading the next row into it allocates nothing.
#[derive(Clone, Default)]
pub struct Record {
    /// The line on which it starts.
    pub line: u64,
    text: String,
    ends: Vec<usize>,
}

impl Record {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    /// A cell without its outer spaces. Past the last, cells are empty.
    pub fn cell(&self, column: usize) -> &str {
        let Some(&end) = self.ends.get(column) else { return "" };
        self.text[column.checked_sub(1).map_or(0, |before| self.ends[before])..end].trim()
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.width()).map(|column| self.cell(column))
    }

    /// The cells that are not empty.
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells().filter(|cell| !cell.is_empty())
    }
}

pub struct Records<'a> {
    path: &'a str,
    lines: Lines,
    delimiter: char,
}

impl<'a> Records<'a> {
    pub fn open(path: &'a str, delimiter: char) -> Result<Self> {
        Ok(Self { path, lines: Lines::open(path)?, delimiter })
    }

    /// Reads the next row that is not blank. False at the end of the file.
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        while let Some(line) = self.next_line()? {
            record.line = self.lines.number;
            record.text.clear();
            record.ends.clear();
            self.split(line, record)?;
            if record.filled().next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_line(&mut self) -> Result<Option<String>> {
        self.lines.read().map_err(|error| error.at(format!("{}:{}", self.path, self.lines.number)))
    }

    fn split(&mut self, mut line: String, record: &mut Record) -> Result<()> {
        let delimiter = self.delimiter;
        let is_padding = |character: char| character != delimiter && character.is_whitespace();
        let mut rest = line.as_str();
        loop {
            rest = rest.trim_start_matches(is_padding);
            if let Some(mut quoted) = rest.strip_prefix('"') {
                rest = loop {
                    if let Some(after) = unquote(quoted, &mut record.text) {
                        break after.trim_start_matches(is_padding);
                    }
                    line = match self.next_line()? {
                        Some(line) if record.text.len() <= MAX_LINE_BYTES => line,
                        _ => return Err(self.fault(record, "a quote is opened and never closed")),
                    };
                    quoted = &line;
                };
            } else {
                let (cell, after) = rest.split_at(rest.find(delimiter).unwrap_or(rest.len()));
                record.text.push_str(cell);
                rest = after;
            }
            if !rest.is_empty() && !rest.starts_with(delimiter) {
                let cause = "text follows a closing quote; a quote inside quotes is written twice";
                return Err(self.fault(record, cause));
            }
            record.ends.push(record.text.len());
            if record.text.len() + record.width() > 2 * MAX_LINE_BYTES {
                return Err(self.fault(record, "the row is too long"));
            }
            let Some(next) = rest.strip_prefix(delimiter) else { return Ok(()) };
            rest = next;
        }
    }

    fn fault(&self, record: &Record, cause: &str) -> Error {
        Error::new(format!("{}:{}, column {}: {cause}", self.path, record.line, record.width() + 1))
    }
}

/// Adds quoted text to `cell`. Gives what follows the closing quote, if this line has it.
fn unquote<'a>(mut quoted: &'a str, cell: &mut String) -> Option<&'a str> {
    while let Some((text, after)) = quoted.split_once('"') {
        cell.push_str(text);
        let Some(after_pair) = after.strip_prefix('"') else { return Some(after) };
        cell.push('"');
        quoted = after_pair;
    }
    cell.push_str(quoted);
    cell.push('\n');
    None
}
