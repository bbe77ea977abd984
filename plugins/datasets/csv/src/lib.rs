//! A sample for each row of a table: one column is the label, and the others are features.
//!
//! Each file is parsed once, into rows of one size in the host's index. Whatever cannot be read
//! with certainty is an error that names the line and the column.

mod columns;
mod rows;
#[cfg(test)]
mod tests;

use trainer_data::Maskable;
use trainer_data::features::{
    Categorical, Embedded, Encoded, Missing, ScaleLabel, Settings, Standardize, Tabular,
    Vocabularies,
};
use trainer_data::identifiers::Keep;
use trainer_data::labels::{Label, Target, Task};
use trainer_data::splits::AllSplits;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "train.csv", "label": "label" }]))]
struct Config {
    /// A file, a folder of such files, or a pattern.
    #[schemars(example = &"train.csv")]
    path: String,
    /// The column to predict; required in training and evaluation. Outer spaces do not count, nor
    /// does case unless it tells two columns apart.
    label: Option<String>,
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
    /// The shape of `input`, such as `[1, 8, 8]`. By default, the training set's, or else flat.
    shape: Option<Vec<usize>>,
    #[serde(default)]
    task: Task,
    /// The one character between cells. By default, it is found among comma, semicolon, tab and
    /// vertical bar.
    delimiter: Option<char>,
    /// The decimal mark: `"."` or `","`. By default, the first mark in the file.
    decimal: Option<char>,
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

/// The index holds the rows, and then this; a run that rescans keeps both in its checkpoints.
///
/// A row is made of little-endian words: its file's
/// number and its line as a u64, its [`Label`] in two words, and an f32 for each column.
#[derive(Serialize, Deserialize)]
struct Csv {
    /// Its files', with [`BETWEEN_PATHS`] between.
    path: String,
    length: u64,
    columns: Vec<String>,
    shape: Vec<usize>,
    target: Option<Target>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    categories: Vocabularies,
}

const WORDS_BEFORE_FEATURES: usize = 4;
const BETWEEN_PATHS: &str = "\0";
/// A row's line is in the lower bits of its first u64.
const LINE_BITS: u32 = 40;

impl Dataset for Csv {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        rows::write_index(&config, role)
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let input = Field::tensor("input", DType::Float32, &self.shape);
        let mut fields = vec![Field { columns: self.columns.clone(), ..input }];
        fields.extend(self.target.as_ref().map(Target::field));
        Ok(Description { length: self.length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let row = index::read(self.row_offset(index)?, self.row_size())?;
        let (words, _) = row.as_chunks();
        let features = words[WORDS_BEFORE_FEATURES..].iter().copied().map(f32::from_le_bytes);
        let input = Tensor::new(self.shape.clone(), features.collect())?;
        let mut sample = Sample::default().with("input", input);
        if let Some(target) = &self.target {
            sample.set("target", target.tensor(Label::from_words([words[2], words[3]])));
        }
        Ok(sample)
    }

    fn name(&self, index: u64) -> Result<String> {
        let place = index::read_u64(self.row_offset(index)?)?;
        let path = self.path.split(BETWEEN_PATHS).nth((place >> LINE_BITS) as usize);
        Ok(format!("{}:{}", path.unwrap_or_default(), place % (1 << LINE_BITS)))
    }
}

impl Csv {
    fn row_size(&self) -> usize {
        4 * (WORDS_BEFORE_FEATURES + self.columns.len())
    }

    fn row_offset(&self, index: u64) -> Result<u64> {
        ensure!(index < self.length, "there are only {} rows", self.length);
        Ok(index * self.row_size() as u64)
    }
}

impl Tabular for Csv {
    fn settings(config: &Config) -> Settings {
        config.settings()
    }

    fn categories(&self) -> &Vocabularies {
        &self.categories
    }
}

dataset!(Maskable<Encoded<Csv>>);
