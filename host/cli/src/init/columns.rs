//! A table's columns, as the dataset of its format sees them.

use std::path::Path;

use serde::Deserialize;
use trainer_base::ConfigError;
use trainer_base::text::with_suggestion;

use super::{Datasets, quoted, quoted_path};
use crate::args::InitArgs;

/// Up to this many whole numbers are classes.
const FEW_CLASSES: u64 = 20;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Numbers,
    Categories,
    Prose,
    Chats,
    Identifiers,
    Unique,
    Constant,
    Other,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    pub example: String,
    pub gaps: u64,
    pub distinct: u64,
    /// Of its numbers, if all are whole: the largest less the least.
    pub whole_range: Option<f64>,
}

pub struct Table<'a> {
    pub args: &'a InitArgs,
    path: &'a Path,
    pub rows: u64,
    pub columns: Vec<Column>,
}

/// The first lines of a dataset's table.
pub fn file_lines(path: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    let name = path.to_string_lossy().to_lowercase();
    let plugin = match name.trim_end_matches(".gz").rsplit('.').next() {
        Some("jsonl" | "ndjson" | "json") => "jsonl",
        Some("parquet" | "pq") => "parquet",
        _ => "csv",
    };
    let encoding = args.encoding.iter().map(|it| format!("encoding = {}\n", quoted(it)));
    Ok(format!(
        "plugin = \"{plugin}\"\npath = {}\n{}",
        quoted_path(path)?,
        String::from_iter(encoding)
    ))
}

impl<'a> Table<'a> {
    pub fn read(
        datasets: &Datasets,
        path: &'a Path,
        args: &'a InitArgs,
    ) -> Result<Self, ConfigError> {
        let lines = file_lines(path, args)? + "profile = true\n";
        let profile = datasets.index(&lines, Datasets::TRAINING, Default::default());
        let profile = profile.map_err(|error| {
            let advice =
                error.to_string().contains("encoding").then(|| "--encoding sets that key.".into());
            error.with_lines(advice)
        })?;
        let (rows, columns) = serde_json::from_slice((*profile.index.bytes).as_ref())
            .map_err(|why| ConfigError::new(path.display(), why))?;
        Ok(Self { args, path, rows, columns })
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> ConfigError {
        ConfigError::new(self.path.display(), why)
    }

    /// Case counts only where it tells two apart.
    pub fn named(&self, name: &str) -> Result<&Column, ConfigError> {
        let plain = |name: &str| name.trim().to_lowercase();
        let exact = self.columns.iter().find(|it| it.name == name);
        exact.or_else(|| self.columns.iter().find(|it| plain(&it.name) == plain(name))).ok_or_else(
            || {
                let known = Vec::from_iter(self.columns.iter().map(|it| &*it.name));
                self.refuse(with_suggestion(&format!("unknown column `{name}`"), &known))
            },
        )
    }

    /// Those that a flag names.
    pub fn all_named(&self, names: &[String]) -> Result<Vec<&Column>, ConfigError> {
        names.iter().map(|name| self.named(name)).collect()
    }

    /// The columns that are not ignored, and the label, which is not among them.
    pub fn split(&self) -> Result<(Vec<&Column>, Option<&Column>), ConfigError> {
        let (ignored, texts) =
            (self.all_named(&self.args.ignore)?, self.all_named(&self.args.text)?);
        let mut others = Vec::from_iter(self.columns.iter().filter(|it| !ignored.contains(it)));
        let label = match &self.args.label {
            Some(name) => Some(self.named(name)?),
            None if others.iter().any(|it| it.kind == Kind::Chats) => None,
            None => {
                let is_usual = |it: &&Column| {
                    ["label", "labels", "target", "class"]
                        .contains(&&*it.name.trim().to_lowercase())
                };
                let may_be = |it: &&Column| {
                    !matches!(it.kind, Kind::Prose | Kind::Identifiers) && !texts.contains(it)
                };
                others
                    .iter()
                    .copied()
                    .find(is_usual)
                    .or_else(|| others.iter().copied().rfind(may_be))
            }
        };
        others.retain(|&it| Some(it) != label);
        Ok((others, label))
    }

    /// Whether the label is a quantity, and how to tell the user.
    pub fn task_of(&self, label: &Column) -> Result<(bool, String), ConfigError> {
        let Column { name, distinct, whole_range, .. } = label;
        let (classes, quantity) = (format!("{distinct} classes"), "a regression target".to_owned());
        // Classes are numbered with few gaps, and prices are not.
        let is_sparse =
            *distinct > FEW_CLASSES && whole_range.is_some_and(|it| it > 1.25 * *distinct as f64);
        Ok(match (self.args.task.as_deref(), whole_range) {
            _ if *distinct < 2 => {
                return Err(self.refuse(format!(
                    "every row has the same label in {name:?}; --label names another column"
                )));
            }
            (Some("regression"), _) => (true, quantity),
            (Some(_), _) => (false, classes),
            (None, None) if label.kind == Kind::Numbers => (true, quantity),
            (None, None) if label.kind == Kind::Categories => (false, classes),
            (None, None) => {
                let why = format!(
                    "the label, {name:?}, seems to hold neither classes nor plain numbers, as in {:?}",
                    label.example
                );
                return Err(self.refuse(why + "; see --label and --task"));
            }
            (None, _) if *distinct == 2 => (false, classes),
            (None, _) if is_sparse && *distinct > (self.rows / 20).min(1000) => {
                (true, quantity + " (for classes, pass --task classification)")
            }
            _ if is_sparse || *distinct > FEW_CLASSES.max(self.rows / 10) => {
                let advice = "pass --task regression or --task classification";
                return Err(self.refuse(format!(
                    "{name:?} could be a regression target, or one of {classes}; {advice}"
                )));
            }
            _ => (false, classes + " (for regression, pass --task regression)"),
        })
    }
}

impl PartialEq for Column {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// The loss for a label, and the tables of its metrics.
pub fn objective(label: &Column, is_quantity: bool) -> (&'static str, String) {
    let (loss, metrics) = match label.distinct {
        _ if is_quantity => ("mse", &["regression"][..]),
        2 => ("cross-entropy", &["classification", "auc"][..]),
        _ => ("cross-entropy", &[][..]),
    };
    (loss, metrics.iter().map(|name| format!("\n[[metrics]]\nplugin = \"{name}\"\n")).collect())
}
