//! Which values of a row are the label, and which the input. The first row settles it.

use std::collections::HashMap;

use trainer_sdk::Named;
use trainer_sdk::prelude::*;

use super::{Cell, Config, Notes};
use crate::features::Cells;
use crate::identifiers::Identifiers;
use crate::labels::trained;
use crate::{excerpt, unknown_column};

/// A row's values by name. Outer spaces do not count, nor does case unless it tells two apart.
pub struct Values {
    cells: Named<Cell>,
    by_name: HashMap<String, usize>,
}

impl Values {
    pub fn new(cells: Named<Cell>) -> Self {
        Self { cells, by_name: HashMap::new() }
    }

    /// `guess` is where it was in the first row, and nearly always still is.
    fn place(&mut self, name: &str, guess: usize) -> Option<usize> {
        if self.cells.get(guess).is_some_and(|(other, _)| other == name) {
            return Some(guess);
        }
        if self.by_name.is_empty() {
            let names = self.cells.iter().map(|(name, _)| name.trim());
            let plain = names.clone().map(str::to_lowercase).zip(0..);
            self.by_name = plain.chain(names.map(str::to_owned).zip(0..)).collect();
        }
        let found = self.by_name.get(name.trim());
        found.or_else(|| self.by_name.get(&name.trim().to_lowercase())).copied()
    }

    pub fn require(&mut self, key: &str, name: &str) -> Result<Column> {
        let column = self.column(name);
        column.ok_or_else(|| unknown_column(key, name, self.cells.iter().map(|(name, _)| &**name)))
    }

    pub fn column(&mut self, name: &str) -> Option<Column> {
        self.place(name, usize::MAX).map(|place| self.column_at(place))
    }

    fn column_at(&self, place: usize) -> Column {
        Column { name: self.cells[place].0.clone(), place }
    }

    fn is_whole(&self, place: usize) -> bool {
        matches!(self.cells[place].1, Cell::List(_) | Cell::Bytes(_))
    }

    /// The column of lists or images, if there is just one beside the label.
    fn only_whole(&self, label: Option<&Column>) -> Option<Column> {
        let is_input = |&at: &usize| self.is_whole(at) && label.is_none_or(|it| it.place != at);
        let mut places = (0..self.cells.len()).filter(is_input);
        places.next().filter(|_| places.next().is_none()).map(|at| self.column_at(at))
    }

    /// Takes a column's value out, and puts its name before any error of `read`.
    pub fn take<T>(&mut self, column: &Column, read: impl FnOnce(Cell) -> Result<T>) -> Result<T> {
        let place = self.place(&column.name, column.place);
        let cell = place
            .map_or(Cell::Missing, |at| std::mem::replace(&mut self.cells[at].1, Cell::Missing));
        read(cell).map_err(|error| error.at(format_args!("`{}`", excerpt(&column.name))))
    }

    pub fn has(&mut self, column: &Column) -> bool {
        self.place(&column.name, column.place).is_some()
    }

    /// The name of a value that was not taken.
    pub fn left_over(&self) -> Option<&str> {
        self.cells.iter().find(|(_, cell)| !matches!(cell, Cell::Missing)).map(|(name, _)| &**name)
    }
}

pub struct Column {
    pub name: String,
    place: usize,
}

impl Column {
    fn named(name: &str) -> Self {
        Self { name: name.to_owned(), place: usize::MAX }
    }
}

pub enum Input {
    /// A number from each.
    Features(Vec<Column>),
    /// A list, a text or an image.
    Whole(Column),
}

pub struct Columns {
    pub input: Input,
    pub label: Option<Column>,
    /// In a training set of features, where a value that is none of these would be lost.
    pub ignored: Option<Vec<Column>>,
    /// For each name under `ignore` that no row has had so far, the error that it is.
    pub unmet: Vec<(Column, Error)>,
    pub identifiers: Identifiers,
    pub cells: Cells,
}

impl Columns {
    pub fn assign(first: &mut Values, config: &Config, notes: &Notes, role: &Role) -> Result<Self> {
        let is_prediction = role.mode == Mode::Predict;
        let label = match &config.label {
            Some(label) if is_prediction => first.column(label),
            Some(label) => Some(first.require("label", label)?),
            None if is_prediction => None,
            None => bail!("missing field `label`: the name of the column to predict"),
        };
        let of_training = trained(role, "input").map_or(&[][..], |input| &input.columns);
        let (input, ignored) = if let Some(name) = &config.input {
            (Input::Whole(first.require("input", name)?), None)
        } else if !of_training.is_empty() {
            let features = of_training.iter().map(|name| first.require("path", name));
            let features = features
                .collect::<Result<_>>()
                .map_err(|error| error.at("the training set's features"))?;
            (Input::Features(features), None)
        } else if is_prediction && let Some(only) = first.only_whole(label.as_ref()) {
            (Input::Whole(only), None)
        } else {
            let ignored: Vec<_> = config
                .ignore
                .iter()
                .map(|name| first.column(name).unwrap_or_else(|| Column::named(name)))
                .collect();
            let is_feature = |&at: &usize| {
                let name = &first.cells[at].0;
                (!notes.is_index(name) || config.keep.has(name))
                    && ignored.iter().chain(&label).all(|other| other.place != at)
            };
            let (features, others): (Vec<_>, Vec<_>) = (0..first.cells.len()).partition(is_feature);
            let ignored =
                ignored.into_iter().chain(others.into_iter().map(|at| first.column_at(at)));
            (Self::input_among(first, &features)?, Some(ignored.collect()))
        };
        let checked = config.ignore.iter().filter(|_| role.training.is_none());
        let unmet = checked
            .filter_map(|name| Some((Column::named(name), first.require("ignore", name).err()?)));
        // Where labels are lists, a row to predict could not do without one.
        let are_lists = trained(role, "target").is_some_and(|target| {
            !target.shape.is_empty() && (target.shape != [Some(1)] || !target.classes.is_empty())
        });
        let label = label.filter(|_| !(is_prediction && are_lists));
        let ignored = ignored.filter(|_| !is_prediction);
        let names = match &input {
            Input::Features(features) => features.iter().map(|it| it.name.clone()).collect(),
            Input::Whole(_) => Vec::new(),
        };
        let settings = config.settings();
        let cells = Cells::new(&names, &settings)?;
        let identifiers = match role.training.is_none() && !names.is_empty() {
            true => Identifiers::new(&names, &config.keep.with(settings.all_categorical()))?,
            false => Identifiers::default(),
        };
        Ok(Self { input, label, ignored, unmet: unmet.collect(), identifiers, cells })
    }

    fn input_among(first: &Values, features: &[usize]) -> Result<Input> {
        ensure!(!features.is_empty(), "no column is left to be a feature");
        if let [only] = *features
            && first.is_whole(only)
        {
            return Ok(Input::Whole(first.column_at(only)));
        }
        Ok(Input::Features(features.iter().map(|&at| first.column_at(at)).collect()))
    }
}
