//! CSV files, as people save them.

mod header;
mod records;

pub use header::{Header, locate};
pub use records::{Record, Records};
use trainer_sdk::prelude::*;

use crate::table::{Cell, Dialect, Format, Visitor};

/// Every cell is text.
pub struct Delimited;

impl Format for Delimited {
    const EXTENSIONS: &[&str] = &["csv", "tsv"];

    fn read(path: &str, dialect: &Dialect, visit: Visitor) -> Result<()> {
        let Header { delimiter, names, .. } = locate(path, dialect)?;
        let (mut records, mut row) =
            (Records::open(path, dialect.encoding, delimiter)?, Record::default());
        let width = names.named_width();
        let columns = Vec::from_iter(
            (0..width).filter(|&at| !names.is_row_number(at) && !names.cell(at).is_empty()),
        );
        while records.read(&mut row)? {
            if row.line > names.line {
                row.check_width(path, &names, width)?;
                let cells = columns
                    .iter()
                    .map(|&at| (names.cell(at).into(), Cell::Text(row.verbatim(at).into())));
                visit(cells.collect(), row.line)
                    .map_err(|it| it.at(format_args!("{path}:{}", row.line)))?;
            }
        }
        Ok(())
    }
}
