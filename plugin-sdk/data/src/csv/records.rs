//! Lines as rows of cells. A quoted cell may hold delimiters, line ends and doubled quotes.
//!
//! The `csv` crate's parser is asked for one cell at a time. Left to itself it would forgive a
//! stray quote by merging rows, and take a quote after a space for text.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use trainer_sdk::prelude::*;

use crate::lines::{Lines, MAX_LINE_BYTES};
use crate::text::Encoding;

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
        self.verbatim(column).trim()
    }

    /// With its outer spaces, which a tokenizer may count.
    pub fn verbatim(&self, column: usize) -> &str {
        let Some(&end) = self.ends.get(column) else { return "" };
        &self.text[column.checked_sub(1).map_or(0, |before| self.ends[before])..end]
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.width()).map(|column| self.cell(column))
    }

    /// For a header: pandas saves its index without a name, and calls it `Unnamed: 0` once it has
    /// read it back.
    pub fn is_row_number(&self, column: usize) -> bool {
        (column == 0 && self.cell(column).is_empty()) || self.cell(column).starts_with("Unnamed: 0")
    }

    /// For a header: its width, without what trailing delimiters add.
    pub fn named_width(&self) -> usize {
        (0..self.width()).rfind(|&at| !self.cell(at).is_empty()).map_or(0, |at| at + 1)
    }

    /// `wanted` is the header's [`named_width`](Self::named_width).
    pub fn check_width(&self, path: &str, header: &Self, wanted: usize) -> Result<()> {
        let found = self.width();
        ensure!(
            found >= wanted && (wanted..found).all(|at| self.cell(at).is_empty()),
            "{path}:{}: the row has {found} cells, and the header on line {} names {wanted} columns",
            self.line,
            header.line
        );
        Ok(())
    }

    /// The cells that are not empty.
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells().filter(|cell| !cell.is_empty())
    }
}

/// What the parser is shown for a delimiter that is more than a byte. No text has a zero.
const STAND_IN: char = '\0';

pub struct Records<'a> {
    path: &'a str,
    lines: Lines,
    delimiter: char,
    parser: Reader,
    /// The line in hand, with its end, and how much of it the parser has had.
    line: String,
    parsed: usize,
    /// Room for the parser's output.
    unquoted: Vec<u8>,
}

impl<'a> Records<'a> {
    pub fn open(path: &'a str, encoding: &Encoding, delimiter: char) -> Result<Self> {
        let byte = if delimiter.is_ascii() { delimiter } else { STAND_IN } as u8;
        let parser = ReaderBuilder::new().delimiter(byte).build();
        let (line, parsed, unquoted) = Default::default();
        Ok(Self {
            path,
            lines: Lines::open(path, encoding)?,
            delimiter,
            parser,
            line,
            parsed,
            unquoted,
        })
    }

    /// Reads the next row that is not blank. False at the end of the file.
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        while self.next_line()? {
            record.line = self.lines.number;
            record.text.clear();
            record.ends.clear();
            let mut has_ended = self.line.trim().is_empty();
            while !has_ended {
                has_ended = self.read_cell(record)?;
            }
            if record.filled().next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_line(&mut self) -> Result<bool> {
        let Some(mut line) = self.lines.read()? else { return Ok(false) };
        if !self.delimiter.is_ascii() {
            line = line.replace(self.delimiter, STAND_IN.encode_utf8(&mut [0; 4]));
        }
        (self.line, self.parsed) = (line + "\n", 0);
        self.unquoted.resize(self.unquoted.len().max(self.line.len() + 1), 0);
        Ok(true)
    }

    /// Says whether the cell ends its row.
    fn read_cell(&mut self, record: &mut Record) -> Result<bool> {
        let is_padding = |it: char| it != self.delimiter && it != '\n' && it.is_whitespace();
        let rest = self.line[self.parsed..].trim_start_matches(is_padding);
        let (is_quoted, start, mut quotes) = (rest.starts_with('"'), record.text.len(), 0);
        if is_quoted {
            self.parsed = self.line.len() - rest.len();
        }
        loop {
            let rest = &self.line[self.parsed..];
            let (result, read, written) =
                self.parser.read_field(rest.as_bytes(), &mut self.unquoted);
            self.parsed += read;
            if is_quoted {
                record.text += str::from_utf8(&self.unquoted[..written])?;
                quotes += rest[..read].matches('"').count();
            } else {
                record.text += &rest[..written];
            }
            let ReadFieldResult::Field { record_end } = result else {
                if record.text.len() > MAX_LINE_BYTES || !self.next_line()? {
                    return Err(self.fault(record, "a quote is opened and never closed"));
                }
                continue;
            };
            let is_well_quoted = || {
                rest[..read - 1].trim_end().ends_with('"')
                    && quotes == 2 + 2 * record.text[start..].matches('"').count()
            };
            if is_quoted && !is_well_quoted() {
                let cause = "text follows a closing quote; a quote inside quotes is written twice";
                return Err(self.fault(record, cause));
            }
            if is_quoted && !self.delimiter.is_ascii() {
                let cell = record.text.split_off(start);
                record.text += &cell.replace(STAND_IN, self.delimiter.encode_utf8(&mut [0; 4]));
            }
            record.ends.push(record.text.len());
            if record.text.len() + record.width() > 2 * MAX_LINE_BYTES {
                return Err(self.fault(record, "the row is too long"));
            }
            return Ok(record_end);
        }
    }

    fn fault(&self, record: &Record, cause: &str) -> Error {
        Error::new(format!("{}:{}, column {}: {cause}", self.path, record.line, record.width() + 1))
    }
}
