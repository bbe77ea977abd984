//! Reads the cells of features that may be categories, or empty.

use std::collections::HashMap;

use trainer_sdk::prelude::*;

use super::Settings;
use crate::identifiers::caseless;
use crate::labels::{composed, plain_spelling};
use crate::numbers::is_missing;
use crate::table::Cell;
use crate::unknown_column;

const MAX_CATEGORIES: usize = 1 << 18;

/// For each feature that is categorical, its values in the order of their numbers. It is empty if
/// none is.
pub type Vocabularies = Vec<Option<Vec<String>>>;

pub struct Cells {
    features: Vec<String>,
    /// By feature.
    numbers_of_categories: Vec<Option<HashMap<String, u32>>>,
    allows_gaps: bool,
    is_plain: bool,
}

impl Cells {
    /// There are no `features` if one column is the whole input.
    pub fn new(features: &[String], settings: &Settings) -> Result<Self> {
        if let Some(key) = settings.encoding_key() {
            ensure!(
                !features.is_empty(),
                key = key,
                "it is for columns of features, and one column is the whole input"
            );
            ensure!(!settings.has_shape, key = key, "it cannot be combined with `shape`");
        }
        let (mut numbers_of_categories, place_of) = (vec![None; features.len()], places(features));
        for (key, names) in
            [("categorical", &settings.categorical), ("embedded", &settings.embedded)]
        {
            for name in names {
                let place = place_of(name).ok_or_else(|| {
                    unknown_column(key, name, features.iter().map(String::as_str))
                })?;
                let is_new = numbers_of_categories[place].replace(HashMap::new()).is_none();
                ensure!(is_new, key = key, "`{name}` is listed twice");
            }
        }
        Ok(Self {
            features: features.into(),
            numbers_of_categories,
            allows_gaps: settings.missing.is_some(),
            is_plain: settings.encoding_key().is_none(),
        })
    }

    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// `cell` has no outer spaces. `number` reads it, if it is neither a category nor a gap that is
    /// allowed.
    pub fn read<T: From<f32>>(
        &mut self,
        place: usize,
        cell: &str,
        number: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match &mut self.numbers_of_categories[place] {
            Some(numbers) => {
                let next = numbers.len();
                let number = *numbers.entry(category(cell)).or_insert(next as u32);
                let fits = numbers.len() <= MAX_CATEGORIES;
                ensure!(fits, "the column has over {MAX_CATEGORIES} categories");
                Ok((number as f32).into())
            }
            None if self.allows_gaps && is_missing(cell) => Ok(f32::NAN.into()),
            None => number().map_err(|error| with_advice(error, cell)),
        }
    }

    /// `advice` says what to do about one that is no number.
    pub fn read_cell(&mut self, place: usize, cell: &Cell, advice: &str) -> Result<f64> {
        match (cell, &self.numbers_of_categories[place]) {
            (Cell::Number(number), None) if !number.is_nan() => cell.number(advice),
            _ => cell.text().map_or_else(
                || cell.number(advice),
                |text| self.read(place, text.trim(), || cell.number(advice)),
            ),
        }
    }

    pub fn finish(self) -> Vocabularies {
        let in_order = |numbers: HashMap<String, u32>| {
            let mut values = vec![String::new(); numbers.len()];
            numbers.into_iter().for_each(|(value, number)| values[number as usize] = value);
            values
        };
        let all = Vec::from_iter(self.numbers_of_categories.into_iter().map(|it| it.map(in_order)));
        for (name, values) in self.features.iter().zip(&all) {
            values.iter().for_each(|values| warn_of_spellings(name, values));
        }
        if all.iter().any(Option::is_some) { all } else { Vec::new() }
    }
}

fn warn_of_spellings(column: &str, values: &[String]) {
    let mut spelt = HashMap::new();
    if let Some((one, other)) =
        values.iter().find_map(|it| Some((spelt.insert(plain_spelling(it), it)?, it)))
    {
        host::warn(format!(
            "`{column}`: `{one}` and `{other}` are two categories, though they look like one"
        ));
    }
}

/// Finds a feature by its name. Case counts only where it tells two features apart.
pub(super) fn places(features: &[String]) -> impl Fn(&str) -> Option<usize> {
    let (mut exact, mut loose) = (HashMap::new(), HashMap::new());
    for (place, name) in features.iter().enumerate().rev() {
        exact.insert(name.trim(), place);
        loose.insert(caseless(name), place);
    }
    move |name| exact.get(name.trim()).or_else(|| loose.get(&caseless(name))).copied()
}

fn with_advice(error: Error, cell: &str) -> Error {
    let advice = if is_missing(cell) { ", or set missing = \"median\"" } else { "" };
    Error { message: error.message + advice, ..error }
}

/// pandas writes `1.0` for `1` in a column that has gaps.
fn category(cell: &str) -> String {
    composed(cell.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(cell))
}

#[test]
fn a_column_takes_the_most_categories_and_no_more() -> Result<()> {
    let settings = Settings { categorical: vec!["Town".into()], ..Settings::default() };
    let mut cells = Cells::new(&["town".into()], &settings)?;
    let mut read = |nth: usize| cells.read::<f32>(0, &nth.to_string(), || bail!("a category"));
    (0..MAX_CATEGORIES).chain([0]).try_for_each(|nth| read(nth).map(drop))?;
    assert!(read(MAX_CATEGORIES).unwrap_err().message.contains("over 262144 categories"));
    Ok(())
}
