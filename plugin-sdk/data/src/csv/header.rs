//! Finds the delimiter, and the header under any title rows, from the top of the file.

use std::cmp::Reverse;
use std::collections::HashSet;

use trainer_sdk::prelude::*;

use super::records::{Record, Records};
use crate::lines::Lines;
use crate::numbers::is_numeric;
use crate::table::Dialect;
use crate::text::Encoding;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const ROWS_EXAMINED: usize = 50;
const CELLS_EXAMINED: usize = 1 << 20;

pub struct Header {
    pub delimiter: char,
    pub names: Record,
    /// The number of rows above it that are not blank.
    pub titles: usize,
}

/// How well a delimiter explains the file. Earlier fields count first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Evidence {
    expected_names: usize,
    rows_as_wide_as_header: usize,
    width: usize,
}

pub fn locate(path: &str, &Dialect { encoding, delimiter, expected }: &Dialect) -> Result<Header> {
    check_delimiter(delimiter)?;
    let declared = declared_delimiter(path, encoding)?;
    let delimiters = delimiter.or(declared).map_or(DELIMITERS.to_vec(), |one| vec![one]);
    let expected = expected.iter().map(|name| name.trim().to_lowercase()).collect();
    let mut best: Option<(Evidence, Header)> = None;
    let mut first_error = None;
    for delimiter in delimiters {
        let (mut rows, error) = top_rows(path, encoding, delimiter)?;
        first_error = first_error.or(error);
        rows.retain(|row| declared.is_none() || row.line > 1);
        let Some((titles, evidence)) = header_among(&rows, &expected) else { continue };
        if best.as_ref().is_none_or(|(best, _)| evidence > *best) {
            best = Some((evidence, Header { delimiter, names: rows.swap_remove(titles), titles }));
        }
    }
    let Some((_, header)) = best else {
        return Err(first_error.unwrap_or_else(|| Error::new(format!("{path} is empty"))));
    };
    ensure!(
        !is_data(&header.names),
        "{path}:{}: this row holds numbers; the file needs a header row that names its columns",
        header.names.line
    );
    Ok(header)
}

fn check_delimiter(delimiter: Option<char>) -> Result<()> {
    let Some(delimiter) = delimiter else { return Ok(()) };
    let usable = !delimiter.is_alphanumeric() && !"\"\r\n.+-".contains(delimiter);
    ensure!(usable, key = "delimiter", "{delimiter:?} cannot be a delimiter");
    Ok(())
}

/// Excel reads a first line such as `sep=;` as the delimiter.
fn declared_delimiter(path: &str, encoding: &Encoding) -> Result<Option<char>> {
    let first = Lines::open(path, encoding)?.read()?;
    let first = first.unwrap_or_default().to_ascii_lowercase();
    let declared = first.trim_matches(['"', ' ']).strip_prefix("sep=");
    Ok(declared.and_then(|delimiter| delimiter.parse().ok()))
}

/// The first rows, and the error that cut them short, which may only mean a wrong delimiter.
fn top_rows(
    path: &str,
    encoding: &Encoding,
    delimiter: char,
) -> Result<(Vec<Record>, Option<Error>)> {
    let (mut records, mut row) = (Records::open(path, encoding, delimiter)?, Record::default());
    let (mut rows, mut cells) = (Vec::new(), 0);
    while rows.len() < ROWS_EXAMINED && cells < CELLS_EXAMINED {
        match records.read(&mut row) {
            Ok(true) => rows.push(row.clone()),
            Ok(false) => break,
            Err(error) => return Ok((rows, Some(error))),
        }
        cells += row.width();
    }
    Ok((rows, None))
}

/// The first row with the most expected names, or else the first that is about as full as the
/// table.
fn header_among(rows: &[Record], expected: &HashSet<String>) -> Option<(usize, Evidence)> {
    let filled: Vec<_> = rows.iter().map(|row| row.filled().count()).collect();
    let usual = {
        let mut sorted = filled.clone();
        sorted.sort_unstable();
        *sorted.get(sorted.len() / 2)?
    };
    // A row of data may hold an expected name as its class, but it has a row as full above it.
    let may_be_header = |&at: &usize| {
        filled[..at].iter().all(|&above| above < filled[at]) || !rows[at].filled().any(is_numeric)
    };
    let expected_names = |at: usize| {
        rows[at].filled().filter(|name| expected.contains(&name.to_lowercase())).count()
    };
    let at = (0..rows.len())
        .filter(may_be_header)
        .max_by_key(|&at| (expected_names(at), 2 * filled[at] > usual, Reverse(at)))?;
    let width = rows[at].width();
    let alike = rows[at..].iter().filter(|row| width > 1 && row.width() == width).count();
    Some((
        at,
        Evidence { expected_names: expected_names(at), rows_as_wide_as_header: alike, width },
    ))
}

/// Whether a row is all numbers, other than the 0, 1, 2, … that pandas gives to unnamed columns.
fn is_data(row: &Record) -> bool {
    let counts_up = row.filled().zip(0u64..).all(|(name, place)| name.parse() == Ok(place));
    row.filled().all(is_numeric) && !counts_up
}
