//! A dataset over any format that has rows of named values. They are converted once, into the
//! index.

mod cell;
mod columns;
mod converter;

use std::marker::PhantomData;

pub use cell::{Cell, Extent};
pub use columns::{Column, Values};
use percent_encoding::percent_decode_str;
use trainer_sdk::prelude::*;
use trainer_sdk::{Named, with_dtype};

use self::converter::Converter;
use crate::features::{
    Categorical, Embedded, Missing, ScaleLabel, Settings, Standardize, Tabular, Vocabularies,
};
use crate::folders::parent;
use crate::identifiers::Keep;
use crate::labels::{Label, Target, Task};
use crate::pictures::{self, Channels, with_input};
use crate::profile;
use crate::records::Records;
use crate::splits::{AllSplits, Splits};
use crate::text::Encoding;

/// Takes a row and its number, from 1.
pub type Visitor<'a> = &'a mut dyn FnMut(Named<Cell>, u64) -> Result<()>;

pub trait Format: 'static {
    /// The files that are taken from a folder.
    const EXTENSIONS: &[&str];

    fn notes(_path: &str) -> Result<Notes> {
        Ok(Notes::default())
    }

    /// An error of `visit` must come back with the file and the row before it.
    fn read(path: &str, dialect: &Dialect, visit: Visitor) -> Result<()>;

    /// As [`read`](Self::read), for a file under `root`, with the columns that its folders stand
    /// for.
    fn read_under(root: &str, path: &str, dialect: &Dialect, visit: Visitor) -> Result<()> {
        let inner = path.strip_prefix(root).unwrap_or(path);
        let partition: Named<_> = parent(inner).split('/').filter_map(partition_column).collect();
        Self::read(path, dialect, &mut |mut cells, number| {
            for (name, value) in &partition {
                if cells.iter().all(|(other, _)| other != name) {
                    let cell =
                        value.parse().map_or_else(|_| Cell::Text(value.clone()), Cell::Number);
                    cells.push((name.clone(), cell));
                }
            }
            visit(cells, number)
        })
    }
}

/// How a text file is read.
pub struct Dialect<'a> {
    pub encoding: &'a Encoding,
    /// By default it is found.
    pub delimiter: Option<char>,
    /// Names that a header should have, by which it is found under any title.
    pub expected: &'a [&'a str],
}

/// What a file says of its columns.
#[derive(Default)]
pub struct Notes {
    /// Columns of class numbers, each with the names of its classes.
    pub classes: Named<Vec<String>>,
    /// Columns that only name the rows, as a data frame's index does.
    pub index: Vec<String>,
}

impl Notes {
    pub fn classes_of(&self, column: &Column) -> Option<&[String]> {
        self.classes.iter().find(|(name, _)| *name == column.name).map(|(_, names)| &names[..])
    }

    /// pandas saves an index that has no name under one of its own.
    pub fn is_index(&self, column: &str) -> bool {
        column.starts_with("__index_level_") || self.index.iter().any(|it| it == column)
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "train", "label": "label" }]))]
pub struct Config {
    /// A file, a folder of such files, or a pattern.
    #[schemars(example = &"train")]
    path: String,
    /// The column to predict; required in training and evaluation. A list becomes a float32
    /// tensor, or a class at each position with `task = "classification"`.
    label: Option<String>,
    /// The one column that is the input: nested lists of numbers, text (as its UTF-8 bytes), or an
    /// image file's bytes. By default, every other column is a feature.
    input: Option<String>,
    /// Columns to ignore.
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    keep: Keep,
    #[serde(default)]
    categorical: Categorical,
    #[serde(default)]
    embedded: Embedded,
    missing: Option<Missing>,
    #[serde(default)]
    standardize: Standardize,
    scale_label: Option<ScaleLabel>,
    /// The shape of `input`, such as `[1, 8, 8]`. By default, lists keep their own, and features
    /// have the training set's or else are flat.
    shape: Option<Vec<usize>>,
    /// The type that numbers in `input` are given. By default, the training set's, or else
    /// `"float32"`.
    dtype: Option<DType>,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    task: Task,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    all_splits: AllSplits,
    /// For `trainer init`: the index is a description of the columns, and no dataset.
    #[serde(default)]
    #[schemars(skip)]
    profile: bool,
}

impl Config {
    fn settings(&self) -> Settings {
        let keys = (self.categorical.clone(), self.embedded.clone(), self.missing);
        Settings::new(keys, self.standardize, self.scale_label, self.shape.is_some())
    }
}

/// A tensor's little-endian elements in the index, or an image file's bytes.
#[derive(Serialize, Deserialize)]
struct Stored {
    offset: u64,
    shape: Vec<usize>,
}

impl Stored {
    fn write(writer: &mut index::Writer, tensor: Tensor) -> Result<Self> {
        let offset = writer.position();
        let bytes: Vec<_> = with_elements!(&tensor.elements, all => all.iter().flat_map(|it| it.to_le_bytes()).collect());
        writer.append(&bytes).map(|()| Self { offset, shape: tensor.shape })
    }

    fn read(self, dtype: DType) -> Result<Tensor> {
        let bytes = index::read(self.offset, self.shape.iter().product::<usize>() * dtype.bytes())?;
        with_dtype!(dtype, T => Tensor::new(self.shape, bytes.as_chunks().0.iter().map(|it| T::from_le_bytes(*it)).collect()))
    }
}

#[derive(Serialize, Deserialize)]
enum StoredTarget {
    None,
    One(Label),
    Many(Stored),
}

#[derive(Serialize, Deserialize)]
struct Row {
    file: usize,
    /// 0 for an image that is a file of its own.
    number: u64,
    input: Stored,
    answer: StoredTarget,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    paths: Vec<String>,
    rows: Records,
    /// `input`, and then `target` if there is one.
    fields: Vec<Field>,
    images: Option<Channels>,
    target: Option<Target>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    categories: Vocabularies,
}

/// Spark and pandas move a column that they partition by into folders named `COLUMN=VALUE`.
fn partition_column(folder: &str) -> Option<(String, String)> {
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (name, value) = folder.split_once('=')?;
    Some((decoded(name), decoded(value.trim_start_matches("__HIVE_DEFAULT_PARTITION__"))))
}

pub struct Table<F>(Summary, PhantomData<F>);

impl<F: Format> Dataset for Table<F> {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let dialect = Dialect { encoding: &config.encoding, delimiter: None, expected: &[] };
        if config.profile {
            return profile::write::<F>(&config.path, &dialect);
        }
        let mut converter = Converter::new(&config, role)?;
        if let Some(images) = pictures::instead_of(&config.path, F::EXTENSIONS, role)? {
            let column = config.input.clone().unwrap_or_default();
            for (file, image) in images.iter().enumerate() {
                converter.add(vec![(column.clone(), Cell::Bytes(image.read()?))], file, 0)?;
            }
            return converter.finish(images.into_iter().map(|image| image.path).collect());
        }
        let paths = Splits::new(config.all_splits, role).shards_at(&config.path, F::EXTENSIONS)?;
        for (file, path) in paths.iter().enumerate() {
            converter.notes = F::notes(path)?;
            F::read_under(&config.path, path, &dialect, &mut |cells, number| {
                converter.add(cells, file, number)
            })?;
        }
        converter.finish(paths)
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        Ok(Self(index::summary()?, PhantomData))
    }

    fn describe(&self) -> Result<Description> {
        Ok(Description { length: self.0.rows.length, fields: self.0.fields.clone() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, wanted: &[String]) -> Result<Sample> {
        let Summary { rows, fields, images, target, .. } = &self.0;
        let (Row { input, answer, .. }, mut sample) = (rows.get(index)?, Sample::default());
        let dtype = |nth: usize| fields[nth].dtype.unwrap_or(DType::Uint8);
        match (answer, target) {
            (StoredTarget::One(label), Some(target)) => sample.set("target", target.tensor(label)),
            (StoredTarget::Many(stored), _) => sample.set("target", stored.read(dtype(1))?),
            _ => {}
        }
        with_input(sample, wanted, || {
            let stored = input.read(dtype(0))?;
            match images {
                Some(channels) => channels.decode(stored.values()?),
                None => Ok(stored),
            }
        })
    }

    fn name(&self, index: u64) -> Result<String> {
        let Row { file, number, .. } = self.0.rows.get(index)?;
        let path = &self.0.paths[file];
        Ok(if number == 0 { path.clone() } else { format!("{path}:{number}") })
    }
}

impl<F: Format> Tabular for Table<F> {
    fn settings(config: &Config) -> Settings {
        config.settings()
    }

    fn categories(&self) -> &Vocabularies {
        &self.0.categories
    }
}
