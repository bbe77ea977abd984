//! Predictions as JSON Lines or CSV. They wait in a temporary file, since a CSV's columns are known
//! only once every row is, and so that a run which fails gives none.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use serde_json::{Map, Value};
use trainer_base::destination::Watched;
use trainer_base::limits::{PREDICTION_COLUMNS, Time};
use trainer_base::output::escape_controls;
use trainer_base::text::printable;
use trainer_base::watch::blocking;

use crate::args::Format;

type Row = Map<String, Value>;

pub struct Rows {
    spool: BufWriter<Watched<File>>,
    /// Each with its place. There is one more than the limit if that was passed.
    columns: HashMap<String, usize>,
}

impl Rows {
    pub fn new(limit: Time) -> io::Result<Self> {
        let file = blocking("making a temporary file", limit, tempfile::tempfile)?;
        Ok(Self {
            spool: BufWriter::new(Watched { file, name: "a temporary file".into(), limit }),
            columns: HashMap::new(),
        })
    }

    pub fn push(&mut self, row: &Row) -> io::Result<()> {
        each_cell("", row, &mut |name, _| {
            let next = self.columns.len();
            if next <= PREDICTION_COLUMNS {
                self.columns.entry(name).or_insert(next);
            }
        });
        writeln!(self.spool, "{}", escape_controls(&serde_json::to_string(row)?))
    }

    pub fn write(
        self,
        format: Format,
        is_for_terminal: bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut spool = self.spool.into_inner()?;
        spool.file.rewind()?;
        let mut spool = BufReader::new(spool);
        if format == Format::Jsonl {
            return io::copy(&mut spool, out).map(drop);
        }
        if self.columns.len() > PREDICTION_COLUMNS {
            let why =
                format!("it would have over {PREDICTION_COLUMNS} columns; use --format jsonl");
            return Err(io::Error::other(why));
        }
        let text = |text: &str| {
            let text = if is_for_terminal { Cow::from(printable(text)) } else { text.into() };
            if is_formula(&text) { format!("'{text}") } else { text.into() }
        };
        let (mut csv, mut cells) =
            (csv::Writer::from_writer(out), vec![String::new(); self.columns.len()]);
        self.columns.iter().for_each(|(name, &place)| cells[place] = text(name));
        csv.write_record(&cells).map_err(cause)?;
        for line in spool.lines() {
            cells.fill(String::new());
            each_cell("", &serde_json::from_str(&line?)?, &mut |name, value| {
                cells[self.columns[&name]] = match value {
                    Value::Null => String::new(),
                    Value::String(string) => text(string),
                    other => text(&other.to_string()),
                };
            });
            csv.write_record(&cells).map_err(cause)?;
        }
        csv.flush()
    }
}

/// The error as it was, so that a closed pipe is still known for one.
fn cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}

/// Objects are spread over columns with dotted names.
fn each_cell(prefix: &str, row: &Row, take: &mut impl FnMut(String, &Value)) {
    for (name, value) in row {
        match value {
            Value::Object(inner) => each_cell(&format!("{prefix}{name}."), inner, take),
            other => take(format!("{prefix}{name}"), other),
        }
    }
}

/// Whether a spreadsheet might compute it. A signed number is only a number.
fn is_formula(text: &str) -> bool {
    let starts = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let trimmed = text.trim_start_matches(|it: char| it.is_whitespace() || it.is_control());
    let is_number = text.parse().is_ok_and(f64::is_finite);
    !is_number && (trimmed.starts_with(starts) || text.starts_with(['\t', '\r', '\n']))
}
