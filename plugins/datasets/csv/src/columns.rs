//! What each column of the header is for.

use std::collections::{HashMap, HashSet};

use trainer_data::csv::Record;
use trainer_data::{excerpt, unknown_column};
use trainer_sdk::prelude::*;

use crate::Config;

/// Columns by their place in a row.
pub struct Columns {
    pub features: Vec<usize>,
    pub label: Option<usize>,
    /// Places before this are in the table. Later ones come from trailing delimiters.
    pub width: usize,
    /// Gaps in the header, under which there must be nothing.
    pub nameless: Vec<usize>,
}

impl Columns {
    /// `trained` are the training set's features, unless this is its first file. `is_later` says
    /// whether a later file has a column.
    pub fn assign(
        path: &str,
        header: &Record,
        config: &Config,
        (trained, mode): (&[String], Mode),
        is_later: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let names = Names::new(header, path);
        let label = match &config.label {
            Some(label) if mode == Mode::Predict => names.find(label)?,
            Some(label) => Some(names.require("label", label)?),
            None if mode == Mode::Predict => None,
            None => bail!("missing field `label`: the name of the column to predict"),
        };
        let ignored = ignored(&names, config, |name| trained.is_empty() && !is_later(name))?;
        let clash = label.is_some_and(|label| ignored.contains(&label));
        ensure!(!clash, key = "ignore", "the label's column cannot be ignored");

        let width = header.named_width();
        let (row_numbers, others): (Vec<_>, Vec<_>) = (0..width)
            .filter(|&at| Some(at) != label && !ignored.contains(&at))
            .partition(|&at| header.is_row_number(at));
        let (nameless, own): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|&at| header.cell(at).is_empty());
        for at in row_numbers {
            host::info(format!("{}: column {} has no name, and is ignored", names.place, at + 1));
        }

        let features = match trained {
            [] => own
                .iter()
                .map(|&at| names.require("ignore", header.cell(at)))
                .collect::<Result<_>>()?,
            _ => as_in_training(&names, trained, &own, mode)?,
        };
        ensure!(!features.is_empty(), "{}: no column is left to be a feature", names.place);
        Ok(Self { features, label, width, nameless })
    }
}

/// Only the training set must have every ignored column: elsewhere a misspelling does no harm.
fn ignored(
    names: &Names<'_>,
    config: &Config,
    must_exist: impl Fn(&str) -> bool,
) -> Result<HashSet<usize>> {
    let mut ignored = HashSet::new();
    for name in &config.ignore {
        let places = names.places(name);
        if places.is_empty() && must_exist(name) {
            return Err(names.unknown("ignore", name));
        }
        ignored.extend(places);
    }
    Ok(ignored)
}

fn as_in_training(
    names: &Names<'_>,
    trained: &[String],
    own: &[usize],
    mode: Mode,
) -> Result<Vec<usize>> {
    let mut unused: HashSet<_> = own.iter().copied().collect();
    let mut features = Vec::new();
    for name in trained {
        let Some(at) = names.find(name)?.filter(|at| unused.remove(at)) else {
            bail!("{}: the training set's feature `{}` is missing", names.place, excerpt(name));
        };
        features.push(at);
    }
    if let Some(&first) = unused.iter().min() {
        let (place, name) = (&names.place, excerpt(names.header.cell(first)));
        ensure!(
            mode != Mode::Train,
            "{place}: `{name}` is not among the features so far; add it to every file, or list it under `ignore`"
        );
        host::info(format!(
            "{place}: columns that the training set lacks are ignored: {}, the first being `{name}`",
            unused.len(),
        ));
    }
    Ok(features)
}

/// Looks columns up by name. Case counts only where it tells two columns apart.
struct Names<'a> {
    header: &'a Record,
    place: String,
    by_lowercase: HashMap<String, Vec<usize>>,
}

impl<'a> Names<'a> {
    fn new(header: &'a Record, path: &str) -> Self {
        let mut by_lowercase = HashMap::<_, Vec<_>>::new();
        for (at, name) in header.cells().enumerate() {
            by_lowercase.entry(name.to_lowercase()).or_default().push(at);
        }
        Self { header, place: format!("{path}:{}", header.line), by_lowercase }
    }

    fn places(&self, name: &str) -> Vec<usize> {
        let mut places =
            self.by_lowercase.get(&name.trim().to_lowercase()).cloned().unwrap_or_default();
        let is_exact = |&at: &usize| self.header.cell(at) == name.trim();
        if places.iter().any(is_exact) {
            places.retain(is_exact);
        }
        places
    }

    fn find(&self, name: &str) -> Result<Option<usize>> {
        let places = self.places(name);
        if let [first, second, ..] = places[..] {
            let (first, second, name) = (first + 1, second + 1, excerpt(name));
            bail!("{}: columns {first} and {second} are both named `{name}`", self.place);
        }
        Ok(places.first().copied())
    }

    fn require(&self, key: &str, name: &str) -> Result<usize> {
        self.find(name)?.ok_or_else(|| self.unknown(key, name))
    }

    fn unknown(&self, key: &str, name: &str) -> Error {
        unknown_column(key, name, self.header.filled()).at(&self.place)
    }
}
