//! Writes each row to the index, and works out the fields from all of them.

use trainer_sdk::Named;
use trainer_sdk::prelude::*;

use super::cell::Extent;
use super::columns::{Columns, Input, Values};
use super::{Cell, Config, Notes, Row, Stored, StoredTarget, Summary};
use crate::excerpt;
use crate::labels::{Labels, Task, classes_up_to, trained};
use crate::pictures::{Channels, LOOKED_AT};
use crate::records::RecordWriter;

const USE_IGNORE: &str =
    "list the column under `ignore` or `categorical`, or make it the whole `input`";

pub struct Converter<'a> {
    config: &'a Config,
    role: &'a Role,
    /// Of the file that rows come from now.
    pub notes: Notes,
    writer: index::Writer,
    rows: RecordWriter,
    columns: Option<Columns>,
    inputs: Inputs,
    targets: Targets,
}

struct Inputs {
    dtype: DType,
    shape: Option<Vec<usize>>,
    extent: Extent,
    /// What the first row's whole input was.
    kind: Option<&'static str>,
    is_image: bool,
    channels: Channels,
}

struct Targets {
    labels: Labels,
    /// Of lists.
    dtype: DType,
    extent: Extent,
    largest: i64,
    are_lists: Option<bool>,
}

impl<'a> Converter<'a> {
    pub fn new(config: &'a Config, role: &'a Role) -> Result<Self> {
        let (input, target) = (trained(role, "input"), trained(role, "target"));
        let with_columns = input.filter(|input| !input.columns.is_empty());
        let inputs = Inputs {
            dtype: config.dtype.or(input.and_then(|input| input.dtype)).unwrap_or(DType::Float32),
            shape: config.shape.clone().or_else(|| with_columns?.fixed_shape()),
            extent: Extent::default(),
            kind: None,
            is_image: false,
            channels: Channels::new(config.channels, role)?,
        };
        let has_classes =
            target.map_or(config.task == Task::Classification, |it| !it.classes.is_empty());
        let targets = Targets {
            labels: Labels::new(config.task, role)?,
            dtype: if has_classes { DType::Int64 } else { DType::Float32 },
            extent: Extent::default(),
            largest: 0,
            are_lists: None,
        };
        let (notes, writer, rows) = Default::default();
        Ok(Self { config, role, notes, writer, rows, columns: None, inputs, targets })
    }

    pub fn add(&mut self, cells: Named<Cell>, file: usize, number: u64) -> Result<()> {
        let (Self { config, role, notes, writer, columns, inputs, targets, rows }, mut values) =
            (&mut *self, Values::new(cells));
        let columns = match columns {
            Some(columns) => columns,
            None => columns.insert(Columns::assign(&mut values, config, notes, role)?),
        };
        columns.unmet.retain(|(column, _)| !values.has(column));
        let answer = columns.label.as_ref().map(|label| {
            values.take(label, |cell| targets.read(cell, notes.classes_of(label), number, writer))
        });
        let answer = answer.unwrap_or(Ok(StoredTarget::None))?;
        let input = match &columns.input {
            Input::Whole(column) => values.take(column, |cell| inputs.read_whole(cell))?,
            Input::Features(features) => {
                let (cells, identifiers) = (&mut columns.cells, &mut columns.identifiers);
                let numbers = features.iter().enumerate().map(|(place, column)| {
                    values.take(column, |it| cells.read_cell(place, &it, USE_IGNORE))
                });
                let numbers = numbers.collect::<Result<Vec<_>>>()?;
                identifiers.see(|place| numbers[place]);
                match cells.is_plain() {
                    true => inputs
                        .read_whole(Cell::List(numbers.into_iter().map(Cell::Number).collect()))?,
                    false => inputs.read_floats(&numbers)?,
                }
            }
        };
        if inputs.is_image && rows.length() < LOOKED_AT {
            let bytes = input.values::<u8>()?;
            inputs.channels.fit(role, bytes, || Ok(bytes.to_vec()));
        }
        if let Some(ignored) = &columns.ignored {
            ignored.iter().try_for_each(|column| values.take(column, |_| Ok(())))?;
            if let Some(name) = values.left_over() {
                bail!(
                    "`{}` is not in the first row; add it there, or list it under `ignore`",
                    excerpt(name)
                );
            }
        }
        let input = Stored::write(writer, input)?;
        self.rows.push(&mut self.writer, &Row { file, number, input, answer })
    }

    pub fn finish(mut self, paths: Vec<String>) -> Result<()> {
        let (Config { path, .. }, inputs, targets) = (self.config, self.inputs, self.targets);
        let Some(columns) = self.columns else { bail!("{path} has no rows") };
        if let Some((_, unknown)) = columns.unmet.into_iter().next() {
            return Err(unknown.at(path));
        }
        columns.identifiers.check(path)?;
        let images = inputs.is_image.then_some(inputs.channels);
        let mut input = Field::varying("input", inputs.dtype, &inputs.extent.0.unwrap_or_default());
        if let Input::Features(features) = columns.input {
            input.columns = match trained(self.role, "input") {
                Some(trained) if !trained.columns.is_empty() => trained.columns.clone(),
                _ => features.into_iter().map(|it| it.name).collect(),
            };
        }
        let (mut fields, mut target) = (vec![images.map_or(input, Channels::field)], None);
        match targets.are_lists {
            Some(true) => {
                let field =
                    Field::varying("target", targets.dtype, &targets.extent.0.unwrap_or_default());
                fields.push(match targets.dtype {
                    DType::Int64 => field.of_classes(
                        classes_up_to(targets.largest, self.role).map_err(|it| it.at(path))?,
                    ),
                    _ => field,
                });
            }
            Some(false) => {
                fields.push(target.insert(targets.labels.finish(path, self.rows.length())?).field())
            }
            None => {}
        }
        let rows = self.rows.finish(&mut self.writer)?;
        self.writer.finish_with(&Summary {
            paths,
            rows,
            fields,
            images,
            target,
            categories: columns.cells.finish(),
        })
    }
}

impl Inputs {
    /// They may have gaps.
    fn read_floats(&mut self, numbers: &[f64]) -> Result<Tensor> {
        ensure!(self.dtype == DType::Float32, key = "dtype", "encoded features are float32");
        self.extent.include(&[numbers.len()])?;
        Ok(Tensor::vector(numbers.iter().map(|&it| it as f32).collect()))
    }

    fn read_whole(&mut self, cell: Cell) -> Result<Tensor> {
        let (first, own) = (*self.kind.get_or_insert(cell.kind()), cell.kind());
        ensure!(own == first, "it is {own} here, and {first} in the first row");
        let mut tensor = match cell {
            Cell::Bytes(bytes) => {
                (self.dtype, self.is_image) = (DType::Uint8, true);
                return Ok(Tensor::vector(bytes));
            }
            Cell::Text(text) => {
                self.dtype = DType::Uint8;
                Tensor::vector(text.into_bytes())
            }
            Cell::List(_) => cell.tensor(self.dtype)?,
            _ => Cell::List(vec![Cell::Number(cell.number(USE_IGNORE)?)]).tensor(self.dtype)?,
        };
        if let Some(shape) = &self.shape {
            tensor.shape.clone_from(shape);
            tensor.check().map_err(|error| Error::config("shape", error.message))?;
        }
        self.extent.include(&tensor.shape).map(|()| tensor)
    }
}

impl Targets {
    /// `names` are those of the classes, if the file has them.
    fn read(
        &mut self,
        cell: Cell,
        names: Option<&[String]>,
        number: u64,
        writer: &mut index::Writer,
    ) -> Result<StoredTarget> {
        let is_list = matches!(cell, Cell::List(_));
        let is_alike = *self.are_lists.get_or_insert(is_list) == is_list;
        ensure!(is_alike, "some labels are lists, and some are not");
        if !is_list {
            return self.labels.read_cell(&cell, names, number).map(StoredTarget::One);
        }
        let tensor = cell.tensor(self.dtype)?;
        for &class in tensor.values::<i64>().unwrap_or_default() {
            ensure!(class >= 0 || class == Field::NO_CLASS, "{class} cannot be a class");
            self.largest = self.largest.max(class);
        }
        self.extent.include(&tensor.shape)?;
        Stored::write(writer, tensor).map(StoredTarget::Many)
    }
}
