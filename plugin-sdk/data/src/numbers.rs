//! Cells as numbers, with one decimal mark for the whole file.

use trainer_sdk::prelude::*;

use crate::excerpt;

const MISSING: [&str; 8] = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null"];

/// Whether a cell is a usual way to write "no value".
pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|marker| cell.eq_ignore_ascii_case(marker))
}

/// Whether a cell is a finite number, with either decimal mark.
pub fn is_numeric(cell: &str) -> bool {
    parse(cell).is_some_and(f64::is_finite)
}

pub(crate) fn parse(cell: &str) -> Option<f64> {
    // Spreadsheets in some locales write a true minus sign.
    cell.parse().or_else(|_| cell.replace(',', ".").replace('−', "-").parse()).ok()
}

pub struct Numbers {
    /// As the config gives it, or else as the first number with a mark has it.
    decimal: Option<char>,
    /// The mark that more often groups thousands in files with this delimiter.
    grouping: char,
    /// A number such as `1,234` and its line, until another shows that the mark is a decimal one.
    doubt: Option<(u64, String)>,
}

impl Numbers {
    pub fn new(decimal: Option<char>, delimiter: char) -> Self {
        Self { decimal, grouping: if delimiter == ';' { '.' } else { ',' }, doubt: None }
    }

    /// The number in a cell, which may not be finite, or `None` if it holds something else.
    pub fn read(&mut self, cell: &str, line: u64) -> Result<Option<f64>> {
        let Some(number) = parse(cell) else { return Ok(None) };
        let Some(mark) = cell.chars().find(|mark| matches!(mark, '.' | ',')) else {
            return Ok(Some(number));
        };
        if self.decimal.is_none() && mark == self.grouping {
            self.doubt = Some((line, excerpt(cell)));
        }
        let decimal = *self.decimal.get_or_insert(mark);
        ensure!(
            mark == decimal,
            "`{}` has `{mark}` where this file's decimal mark is `{decimal}`; \
             use one mark, and no thousands separators",
            excerpt(cell)
        );
        self.doubt.take_if(|_| !could_be_thousands(cell, mark));
        Ok(Some(number))
    }

    /// A cell that must hold a finite float32, or a boolean. `advice` says what to do about text.
    pub fn read_finite(&mut self, cell: &str, line: u64, advice: &str) -> Result<f32> {
        match self.read(cell, line)?.map(|number| number as f32) {
            Some(number) if number.is_finite() => Ok(number),
            _ if cell.is_empty() => bail!("the cell is empty; fill it in, or remove the row"),
            _ if is_missing(cell) => {
                bail!("`{cell}` is a missing value; fill it in, or remove the row")
            }
            None if cell.eq_ignore_ascii_case("true") => Ok(1.0),
            None if cell.eq_ignore_ascii_case("false") => Ok(0.0),
            Some(_) => bail!("`{}` is not a finite float32", excerpt(cell)),
            None => bail!("`{}` is not a number; {advice}", excerpt(cell)),
        }
    }

    /// Refuses a file that never showed what its mark means.
    pub fn finish(self, path: &str) -> Result<()> {
        let Some((line, cell)) = self.doubt else { return Ok(()) };
        bail!(
            "{path}:{line}: the `{0}` in `{cell}` could be a decimal mark or a thousands separator; \
             set decimal = \"{0}\", or save the file without separators",
            self.grouping
        )
    }
}

fn could_be_thousands(cell: &str, mark: char) -> bool {
    cell.trim_start_matches(['-', '−', '+']).split_once(mark).is_some_and(|(before, after)| {
        (1..=3).contains(&before.len()) && !before.starts_with('0') && after.len() == 3
    })
}
