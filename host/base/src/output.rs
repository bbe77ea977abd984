//! Plain output for the commands that do not train. Control characters from users and plugins are
//! escaped.

use std::fmt::Display;
use std::io;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::OnceLock;

use crate::text::printable;

/// The first failure to write to standard output.
pub(crate) static UNWRITTEN: OnceLock<io::Error> = OnceLock::new();

/// A closed pipe, as from `head`, is no error. Any other failure shows in the exit status.
pub fn write_out(bytes: impl AsRef<[u8]>) {
    let written = stdout().write_all(bytes.as_ref()).and_then(|()| stdout().flush());
    if let Some(error) = written.err().filter(|it| it.kind() != ErrorKind::BrokenPipe) {
        UNWRITTEN.get_or_init(|| error);
    }
}

pub fn print_line(text: impl Display) {
    for line in text.to_string().split('\n') {
        write_out(printable(line) + "\n");
    }
}

/// Writes to standard error. Unlike a plugin's log line, it is never dropped.
pub fn print_error(text: impl Display) {
    _ = writeln!(stderr(), "{text}");
}

pub fn print_json(value: &impl serde::Serialize) {
    let text = serde_json::to_string_pretty(value).unwrap_or_default();
    write_out(escape_controls(&text) + "\n");
}

pub fn print_json_line(value: &impl serde::Serialize) {
    write_out(escape_controls(&serde_json::to_string(value).unwrap_or_default()) + "\n");
}

/// JSON leaves some control characters as they are, and a terminal obeys them.
pub fn escape_controls(json: &str) -> String {
    let escape = |c: char| match c {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", c as u32),
        other => other.into(),
    };
    json.chars().map(escape).collect()
}

/// Prints rows with their columns in line. The last column is not padded.
pub fn print_table(indent: &str, rows: impl IntoIterator<Item = impl AsRef<[String]>>) {
    let rows = Vec::from_iter(
        rows.into_iter().map(|row| Vec::from_iter(row.as_ref().iter().map(|cell| printable(cell)))),
    );
    let width = |nth: usize| {
        rows.iter().filter_map(|row| Some(row.get(nth)?.chars().count().min(40))).max()
    };
    let widths = Vec::from_iter((0..).map_while(width));
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        print_line(format_args!("{indent}{}", cells.collect::<String>().trim_end()));
    }
}
