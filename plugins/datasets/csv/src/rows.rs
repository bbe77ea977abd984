//! One pass over the files, which writes each row to the index.

use trainer_data::csv::{self, Delimited, Header, Record, Records};
use trainer_data::excerpt;
use trainer_data::features::Cells;
use trainer_data::identifiers::Identifiers;
use trainer_data::labels::{Label, Labels, trained};
use trainer_data::numbers::Numbers;
use trainer_data::profile;
use trainer_data::splits::Splits;
use trainer_data::table::{Dialect, Format};
use trainer_sdk::MAX_AXES;
use trainer_sdk::prelude::*;

use crate::columns::Columns;
use crate::{BETWEEN_PATHS, Config, Csv, LINE_BITS};

const USE_IGNORE: &str =
    "list the column under `categorical`, or under `ignore` if it is not a feature";

pub fn write_index(config: &Config, role: &Role) -> Result<()> {
    let usable = matches!(config.decimal, None | Some('.' | ','));
    ensure!(usable, key = "decimal", "the decimal mark must be \".\" or \",\"");
    if config.profile {
        let expected = Vec::from_iter(config.label.as_deref());
        return profile::write::<Delimited>(&config.path, &dialect(config, &expected));
    }
    let paths =
        Splits::new(config.all_splits, role).shards_at(&config.path, Delimited::EXTENSIONS)?;

    let trained = trained(role, "input");
    let mut table = Table {
        config,
        mode: role.mode,
        writer: index::Writer::default(),
        length: 0,
        features: trained.map(|input| input.columns.clone()).unwrap_or_default(),
        labels: Labels::new(config.task, role)?,
        has_labels: false,
        identifiers: Identifiers::default(),
        cells: None,
    };
    paths.iter().zip(0..).try_for_each(|(path, file)| table.add_file(path, file, &paths[1..]))?;
    let Table { writer, length, features: columns, labels, has_labels, identifiers, cells, .. } =
        table;
    let shape = input_shape(config, trained, columns.len())?;
    ensure!(length > 0, "{} has a header and no rows", config.path);
    identifiers.check(&config.path)?;
    let target = has_labels.then(|| labels.finish(&config.path, length)).transpose()?;
    let categories = cells.map(Cells::finish).unwrap_or_default();
    writer.finish_with(&Csv {
        path: paths.join(BETWEEN_PATHS),
        length,
        columns,
        shape,
        target,
        categories,
    })
}

/// What all of a set's files share.
struct Table<'a> {
    config: &'a Config,
    mode: Mode,
    writer: index::Writer,
    length: u64,
    /// The training set's, or else the first file's.
    features: Vec<String>,
    labels: Labels,
    has_labels: bool,
    identifiers: Identifiers,
    /// Once the features are known.
    cells: Option<Cells>,
}

impl Table<'_> {
    fn add_file(&mut self, path: &str, file: u64, later: &[String]) -> Result<()> {
        let config = self.config;
        let expected: Vec<_> =
            config.label.iter().chain(&self.features).map(String::as_str).collect();
        let Header { delimiter, names: header, titles } =
            csv::locate(path, &dialect(config, &expected))?;
        if titles > 0 {
            host::info(format!(
                "{path}: the header is on line {}; rows above it are skipped",
                header.line
            ));
        }
        let has_column = |path: &String, name: &str| {
            let header = csv::locate(path, &dialect(config, &expected));
            header.is_ok_and(|it| it.names.cells().any(|it| it.eq_ignore_ascii_case(name.trim())))
        };
        let is_later = |name: &str| later.iter().any(|path| has_column(path, name));
        let columns =
            Columns::assign(path, &header, config, (&self.features, self.mode), is_later)?;
        let (settings, is_first) = (config.settings(), self.features.is_empty());
        if is_first {
            self.features = columns.features.iter().map(|&at| header.cell(at).to_owned()).collect();
        }
        let cells = self.cells.take().map_or_else(|| Cells::new(&self.features, &settings), Ok)?;
        if is_first {
            self.identifiers =
                Identifiers::new(&self.features, &config.keep.with(settings.all_categorical()))?;
        }
        self.has_labels |= columns.label.is_some();

        let numbers = Numbers::new(config.decimal, delimiter);
        let mut rows = Rows { path, file, header, columns, numbers, cells, values: Vec::new() };
        let (mut records, mut record) =
            (Records::open(path, &config.encoding, delimiter)?, Record::default());
        while records.read(&mut record)? {
            if record.line > rows.header.line {
                rows.write(&record, &mut self.labels, &mut self.writer)?;
                self.identifiers.see(|place| rows.values[place].into());
                self.length += 1;
            }
        }
        self.cells = Some(rows.cells);
        rows.numbers.finish(path)
    }
}

fn dialect<'a>(config: &'a Config, expected: &'a [&'a str]) -> Dialect<'a> {
    Dialect { encoding: &config.encoding, delimiter: config.delimiter, expected }
}

/// The config's shape, or else the training set's, or else a flat one.
fn input_shape(config: &Config, trained: Option<&Field>, features: usize) -> Result<Vec<usize>> {
    let fits = |shape: &Vec<usize>| {
        shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size)) == Some(features)
    };
    let Some(shape) = &config.shape else {
        return Ok(trained.and_then(Field::fixed_shape).filter(fits).unwrap_or(vec![features]));
    };
    ensure!(
        shape.len() < MAX_AXES,
        key = "shape",
        "a sample has at most {} dimensions",
        MAX_AXES - 1
    );
    ensure!(fits(shape), key = "shape", "{} has {features} features, not {shape:?}", config.path);
    Ok(shape.clone())
}

struct Rows<'a> {
    path: &'a str,
    file: u64,
    header: Record,
    columns: Columns,
    numbers: Numbers,
    cells: Cells,
    /// The features of the row last written.
    values: Vec<f32>,
}

impl Rows<'_> {
    fn write(
        &mut self,
        record: &Record,
        labels: &mut Labels,
        writer: &mut index::Writer,
    ) -> Result<()> {
        self.check_width(record)?;
        let label = match self.columns.label {
            Some(at) => {
                let label = labels.read(record.cell(at), record.line, &mut self.numbers);
                label.map_err(|error| error.at(self.place(record, at)))?
            }
            None => Label::NONE,
        };
        writer.append(&(self.file << LINE_BITS | record.line).to_le_bytes())?;
        writer.append(label.to_words().as_flattened())?;
        self.values.clear();
        for (place, &at) in self.columns.features.iter().enumerate() {
            let (cell, numbers) = (record.cell(at), &mut self.numbers);
            let feature =
                self.cells.read(place, cell, || numbers.read_finite(cell, record.line, USE_IGNORE));
            self.values.push(feature.map_err(|error| error.at(self.place(record, at)))?);
        }
        self.values.iter().try_for_each(|value| writer.append(&value.to_le_bytes()))
    }

    fn check_width(&self, record: &Record) -> Result<()> {
        record.check_width(self.path, &self.header, self.columns.width)?;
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
