//! One pass over the file, which writes each row to the index.

use trainer_data::labels::{Label, Labels};
use trainer_data::numbers::Numbers;
use trainer_data::{excerpt, warn_of_ids};
use trainer_sdk::MAX_AXES;
use trainer_sdk::prelude::*;

use crate::columns::Columns;
use crate::header::{self, Header};
use crate::records::{Record, Records};
use crate::{Config, Csv};

const USE_IGNORE: &str = "if this column is not a feature, list it under `ignore`";

pub fn write_index(config: &Config, role: &Role) -> Result<()> {
    check_marks(config)?;
    let path = &config.path;
    let trained = role.training.as_ref().and_then(|data| data.field("input").ok());
    let trained_columns = trained.map_or(&[][..], |input| &input.columns);
    let expected: Vec<_> = config.label.iter().chain(trained_columns).map(String::as_str).collect();
    let Header { delimiter, names: header, titles } = header::locate(config, &expected)?;
    if titles > 0 {
        host::info(format!(
            "{path}: the header is on line {}; rows above it are left out",
            header.line
        ));
    }
    let columns = Columns::assign(&header, config, trained_columns, role.mode)?;
    let shape = input_shape(config, trained, columns.features.len())?;
    let names: Vec<_> = columns.features.iter().map(|&at| header.cell(at).to_owned()).collect();
    if trained.is_none() {
        warn_of_ids(path, &names);
    }

    let (numbers, labels) =
        (Numbers::new(config.decimal, delimiter), Labels::new(config.task, role)?);
    let mut rows = Rows { path, header, columns, numbers, labels };
    let (mut records, mut record) = (Records::open(path, delimiter)?, Record::default());
    let (mut writer, mut length) = (index::Writer::default(), 0);
    while records.read(&mut record)? {
        if record.line > rows.header.line {
            rows.write(&record, &mut writer)?;
            length += 1;
        }
    }
    ensure!(length > 0, "{path} has a header and no rows");
    rows.numbers.finish(path)?;
    let target = rows.columns.label.map(|_| rows.labels.finish(path, length)).transpose()?;
    writer.finish_with(&Csv { path: path.clone(), length, columns: names, shape, target })
}

fn check_marks(&Config { delimiter, decimal, .. }: &Config) -> Result<()> {
    if let Some(delimiter) = delimiter {
        let usable = !delimiter.is_alphanumeric() && !"\"\r\n.+-".contains(delimiter);
        ensure!(usable, key = "delimiter", "{delimiter:?} cannot be a delimiter");
    }
    let usable = matches!(decimal, None | Some('.' | ','));
    ensure!(usable, key = "decimal", "the decimal mark must be \".\" or \",\"");
    Ok(())
}

/// The config's shape, or else the training set's, or else a flat one.
fn input_shape(config: &Config, trained: Option<&Field>, features: usize) -> Result<Vec<usize>> {
    let fits = |shape: &Vec<usize>| {
        shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size)) == Some(features)
    };
    let Some(shape) = &config.shape else {
        return Ok(trained.and_then(Field::fixed_shape).filter(fits).unwrap_or(vec![features]));
    };
    ensure!(shape.len() < MAX_AXES, key = "shape", "a sample has at most {} axes", MAX_AXES - 1);
    ensure!(fits(shape), key = "shape", "{} has {features} features, not {shape:?}", config.path);
    Ok(shape.clone())
}

struct Rows<'a> {
    path: &'a str,
    header: Record,
    columns: Columns,
    numbers: Numbers,
    labels: Labels,
}

impl Rows<'_> {
    fn write(&mut self, record: &Record, writer: &mut index::Writer) -> Result<()> {
        self.check_width(record)?;
        let label = match self.columns.label {
            Some(at) => {
                let label = self.labels.read(record.cell(at), record.line, &mut self.numbers);
                label.map_err(|error| error.at(self.place(record, at)))?
            }
            None => Label::NONE,
        };
        writer.append(&record.line.to_le_bytes())?;
        writer.append(label.to_words().as_flattened())?;
        for &at in &self.columns.features {
            let feature = self.numbers.read_finite(record.cell(at), record.line, USE_IGNORE);
            writer.append(
                &feature.map_err(|error| error.at(self.place(record, at)))?.to_le_bytes(),
            )?;
        }
        Ok(())
    }

    fn check_width(&self, record: &Record) -> Result<()> {
        let (found, wanted) = (record.width(), self.columns.width);
        ensure!(
            found >= wanted && (wanted..found).all(|at| record.cell(at).is_empty()),
            "{}:{}: the row has {found} cells, and the header on line {} names {wanted} columns",
            self.path,
            record.line,
            self.header.line
        );
        match self.columns.nameless.iter().find(|&&at| !record.cell(at).is_empty()) {
            Some(&at) => {
                bail!("{}: the header has no name for this column", self.place(record, at))
            }
            None => Ok(()),
        }
    }

    fn place(&self, record: &Record, at: usize) -> String {
        let place = format!("{}:{}, column {}", self.path, record.line, at + 1);
        match self.header.cell(at) {
            "" => place,
            name => format!("{place} (`{}`)", excerpt(name)),
        }
    }
}
