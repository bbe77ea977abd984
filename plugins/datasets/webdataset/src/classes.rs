//! Class numbers that a file gives names to.

use std::collections::HashMap;

use trainer_data::excerpt;
use trainer_data::folders::{parent, within};
use trainer_data::labels::{MAX_CLASSES, trained};
use trainer_sdk::prelude::*;

#[derive(Serialize, Deserialize)]
pub struct Classes {
    /// The training set's.
    pub names: Vec<String>,
    /// Each of the file's names, and its place among those.
    listed: Vec<(String, Option<i64>)>,
}

impl Classes {
    /// Samples to predict may come without the file.
    pub fn read(shards: &str, file: &str, role: &Role) -> Result<Option<Self>> {
        let folder =
            if files::stat(shards).is_ok_and(|it| it.is_folder) { shards } else { parent(shards) };
        let path = within(folder, file);
        if role.mode == Mode::Predict && files::stat(&path).is_err() {
            return Ok(None);
        }
        let bytes = files::read(&path)?;
        let own: Vec<String> =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(|error| {
                    Error::from(error).at(format!("{path} is not a JSON list of names"))
                })?;
        ensure!(
            (1..=MAX_CLASSES).contains(&own.len()),
            key = "classes",
            "{path} must list from 1 to {MAX_CLASSES} names"
        );
        let names = trained(role, "target").map_or(&own, |target| &target.classes).clone();
        ensure!(!names.is_empty(), key = "classes", "the training set has no classes");
        // Two classes may have one name, as in ImageNet, so a name in its own place comes first.
        let places: HashMap<_, _> = names.iter().zip(0..).collect();
        let place = |(name, nth): (String, i64)| {
            let is_in_place = names.get(nth as usize) == Some(&name);
            let place = is_in_place.then_some(nth).or(places.get(&name).copied());
            (name, place)
        };
        let listed = own.into_iter().zip(0..).map(place).collect();
        Ok(Some(Self { names, listed }))
    }

    pub fn class_of(&self, number: i64) -> Result<i64> {
        match usize::try_from(number).ok().and_then(|nth| self.listed.get(nth)) {
            Some((_, Some(class))) => Ok(*class),
            Some((name, None)) => bail!("the training set has no class `{}`", excerpt(name)),
            None if number == Field::NO_CLASS => Ok(number),
            None => bail!("it has class {number}, and `classes` names only {}", self.listed.len()),
        }
    }
}
