//! `trainer init`: a config to start from, for the bundled digits or for the user's own data.

mod columns;
mod images;
mod table;
mod text;

use std::fs;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use trainer_base::output::print_line;
use trainer_base::{ConfigError, Limits};
use trainer_config::{DEFAULT_FILE, PluginTable};
use trainer_core::{Description, Key, Mode, Role};
use trainer_loader::{Pipeline, Source};
use trainer_sandbox::{Binding, Dataset, FieldsAttributes, Sandbox};
use trainer_setup::catalog::Catalog;
use trainer_setup::sandbox;

use crate::args::InitArgs;

macro_rules! example {
    ($path:literal) => {
        include_str!(concat!("../../../../examples/", $path))
    };
}
const DIGITS_CONFIG: &str = example!("digits.toml");
const DIGITS: [(&str, &str); 3] = [
    ("digits/train.csv", example!("digits/train.csv")),
    ("digits/eval.csv", example!("digits/eval.csv")),
    ("digits/README.md", example!("digits/README.md")),
];

pub fn main(args: &InitArgs) -> Result<(), ConfigError> {
    let bundled = if args.data.is_none() { &DIGITS[..] } else { &[] };
    // A file that is there already, and the same, is as good as written.
    let lacking =
        bundled.iter().filter(|(path, text)| !fs::read(path).is_ok_and(|it| it == text.as_bytes()));
    let lacking: Vec<_> = lacking.copied().collect();
    let paths = [DEFAULT_FILE].into_iter().chain(lacking.iter().map(|(path, _)| *path));
    if let Some(path) = paths.clone().find(|path| fs::symlink_metadata(path).is_ok()) {
        return Err(ConfigError::new(
            path,
            "it exists; move it away, or run this in another folder",
        ));
    }

    let config = match &args.data {
        None => DIGITS_CONFIG.to_owned(),
        Some(data) if data.is_dir() => images::config(data, args)?,
        Some(data) => table::config(data, args)?,
    };
    for (path, text) in lacking.iter().copied().chain([(DEFAULT_FILE, &*config)]) {
        let folder = Path::new(".").join(path);
        let written = folder.parent().map_or(Ok(()), fs::create_dir_all);
        let written = written.and_then(|()| File::create_new(path)?.write_all(text.as_bytes()));
        written.map_err(|error| ConfigError::new(path, error))?;
    }
    print_line(format_args!(
        "Wrote {}. Run `trainer` to train.",
        paths.collect::<Vec<_>>().join(", ")
    ));
    Ok(())
}

/// Any text, as a string of TOML.
fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn quoted_path(path: &Path) -> Result<String, ConfigError> {
    let text =
        path.to_str().ok_or_else(|| ConfigError::new(path.display(), "its name is not UTF-8"))?;
    Ok(quoted(text))
}

/// `key = [...]`, or nothing for an empty list.
fn list<'a>(key: &str, names: impl IntoIterator<Item = &'a String>) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| quoted(name)));
    match names.len() {
        0 => String::new(),
        1..=4 => format!("{key} = [{}]\n", names.join(", ")),
        _ => format!("{key} = [\n    {},\n]\n", names.join(",\n    ")),
    }
}

/// Opens standard datasets as a run would, by the lines of their tables.
struct Datasets {
    catalog: Catalog,
    sandbox: Sandbox,
}

impl Datasets {
    const TRAINING: Role = Role { mode: Mode::Train, key: Key(0), training: None };

    fn new() -> Result<Self, ConfigError> {
        let limits = Limits::default();
        Ok(Self {
            catalog: Catalog::new(&[], limits.io)?,
            sandbox: sandbox(limits, &Default::default())?,
        })
    }

    /// `statistics` are the attributes of the training set's fields.
    fn index(
        &self,
        lines: &str,
        role: Role,
        statistics: FieldsAttributes,
    ) -> Result<Source, ConfigError> {
        let limits = Limits::default();
        let index = || -> Result<_, Box<dyn std::error::Error>> {
            let table: PluginTable = toml::from_str(lines)?;
            let spec = table.spec(&std::env::current_dir()?, limits.io).map_err(|it| it.message)?;
            let plugin = self.sandbox.admit(&spec.name, &self.catalog.read(&spec.name)?)?;
            let dataset =
                Binding { fields: statistics, ..Binding::new(plugin, spec.config, spec.grants) };
            let index =
                Dataset::build_index(&dataset, &role, None).map_err(|it| it.message.clone())?;
            Ok(Source { dataset, role, index, transforms: Vec::new(), subset: None, limits })
        };
        index().map_err(|why| ConfigError::new("init", why))
    }

    /// Describes the training set, once the evaluation set is found to fit it.
    fn describe(&self, train: &str, eval: Option<&str>) -> Result<Description, ConfigError> {
        let open =
            |source| Pipeline::open(&source).map_err(|it| ConfigError::new("init", &it.message));
        let train = open(self.index(train, Self::TRAINING, FieldsAttributes::new())?)?;
        if let Some(lines) = eval {
            let role = Role {
                mode: Mode::Evaluate,
                key: Key(0),
                training: Some(train.description().clone()),
            };
            let eval = open(self.index(lines, role, train.raw_attributes().clone())?)?;
            eval.description()
                .field("target")
                .map_err(|_| ConfigError::new("--eval", "it has no labels"))?;
        }
        Ok(train.description().clone())
    }
}

/// The tables of both datasets. With no evaluation set, some of the `samples` are held out.
fn data_tables(train: &str, eval: Option<&str>, transforms: [&str; 2], samples: u64) -> String {
    let [for_training, for_evaluation] = transforms;
    let eval = match (eval, samples) {
        (Some(eval), _) => format!("[data.eval]\n{eval}{for_evaluation}"),
        (None, ..10) => {
            "# To evaluate after each epoch, add a [data.eval] like the table above.\n".into()
        }
        (None, _) => {
            let share = if samples < 10_000 { 0.2 } else { 0.1 };
            format!("[data.eval]\nholdout = {share}    # of the training set\n{for_evaluation}")
        }
    };
    format!("[data.train]\n{train}{for_training}\n{eval}")
}

/// The loss, optimizer, scheduler and train tables of a starting config.
fn training_tables(loss: &str, lr: f64, [epochs, batch]: [u64; 2]) -> String {
    format!(
        r#"
[loss]
plugin = "{loss}"

[optimizer]
kind = "adamw"
lr = {lr}

[scheduler]
plugin = "cosine"

[train]
epochs = {epochs}
batch = {batch}    # over all ranks
"#
    )
}

const HEAD: &str = "# `trainer keys` lists every key, and `trainer plugin inspect NAME` a plugin's own.\nseed = 1\n";
