//! A column of identifiers is a number like any other, and a model would memorise it.

use std::collections::HashSet;

use trainer_sdk::prelude::*;

use crate::{excerpt, unknown_column};

/// Columns that are features, though they look like identifiers.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Keep(Vec<String>);

impl Keep {
    pub fn has(&self, column: &str) -> bool {
        self.0.iter().any(|name| caseless(name) == caseless(column))
    }

    #[must_use]
    pub fn with<'a>(&self, more: impl Iterator<Item = &'a String>) -> Self {
        Self(self.0.iter().cloned().chain(more.cloned()).collect())
    }
}

pub(crate) fn caseless(name: &str) -> String {
    name.trim().to_lowercase()
}

/// The features that are named like identifiers, and have had only whole numbers so far.
#[derive(Default)]
pub struct Identifiers(Vec<(usize, String)>);

impl Identifiers {
    /// `features` are a training set's.
    pub fn new(features: &[String], keep: &Keep) -> Result<Self> {
        let [all, kept]: [HashSet<_>; 2] =
            [features, &keep.0].map(|names| names.iter().map(|it| caseless(it)).collect());
        if let Some(name) = keep.0.iter().find(|name| !all.contains(&caseless(name))) {
            return Err(unknown_column("keep", name, features.iter().map(String::as_str)));
        }
        let named = features
            .iter()
            .enumerate()
            .filter(|(_, it)| is_id(it.trim()) && !kept.contains(&caseless(it)));
        Ok(Self(named.map(|(place, name)| (place, name.clone())).collect()))
    }

    /// `feature` gives a row's value at a place among the features.
    pub fn see(&mut self, feature: impl Fn(usize) -> f64) {
        self.0.retain(|&(place, _)| feature(place).fract() == 0.0);
    }

    pub fn check(&self, path: &str) -> Result<()> {
        let Some((_, first)) = self.0.first() else { return Ok(()) };
        let names = serde_json::to_string(&Vec::from_iter(self.0.iter().map(|(_, name)| name)))?;
        bail!(
            "{path}: `{}` looks like an identifier, which a model would memorise; set \
             ignore = {names} to leave such columns out, or keep = {names} to train on them",
            excerpt(first)
        )
    }
}

/// Such as `id`, `Row ID`, `user_id`, `PassengerId` or `index`.
pub(crate) fn is_id(name: &str) -> bool {
    let lowercase = name.to_lowercase();
    let last_word = lowercase.rsplit([' ', '_', '-', '.']).next();
    let stem = name.strip_suffix("Id").or(name.strip_suffix("ID"));
    ["index", "row", "level_0"].contains(&&*lowercase)
        || matches!(last_word, Some("id" | "idx"))
        || stem.is_some_and(|stem| stem.ends_with(char::is_lowercase))
}
