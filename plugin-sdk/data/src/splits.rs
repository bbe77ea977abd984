//! A folder that holds a dataset's training, validation and test splits is not one set.

use std::collections::BTreeMap;

use trainer_sdk::prelude::*;

use crate::folders::{files_at, parent};

/// The words by which Hugging Face's `datasets` tells splits apart.
const SPLITS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "val", "dev"],
    &["test", "testing", "eval", "evaluation"],
];

/// Reads all that `path` holds as one set, though its names are those of several splits, such as
/// `train` and `test`.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct AllSplits(bool);

/// For each of [`SPLITS`], whether a name has one of its words.
type Named = [bool; 3];

fn named<'a>(words: impl Iterator<Item = &'a str> + Clone) -> Named {
    SPLITS
        .map(|split| words.clone().any(|word| split.iter().any(|it| word.eq_ignore_ascii_case(it))))
}

fn in_words(name: &str) -> Named {
    named(name.split(|it: char| !it.is_alphabetic()))
}

/// The part of a pattern that all its matches start with, or else all of a plain path.
fn folder_of(path: &str) -> &str {
    path.find(['*', '{']).map_or(path, |at| parent(&path[..at]))
}

/// The splits that a set's names have shown, each with the first name that did.
pub struct Splits {
    is_checked: bool,
    seen: BTreeMap<Named, String>,
}

impl Splits {
    /// Samples to predict may be of any split.
    pub fn new(AllSplits(all): AllSplits, role: &Role) -> Self {
        Self { is_checked: !all && role.mode != Mode::Predict, seen: BTreeMap::new() }
    }

    /// For a file that is one sample, by its path within the set. Only a folder's whole name
    /// counts, as in `train` or `val2017`, since `test_tube` may well be a class.
    pub fn see_sample(&mut self, path: &str) {
        let folders = parent(path).split('/');
        let splits = named(folders.map(|it| it.trim_end_matches(|it: char| !it.is_alphabetic())));
        if splits.contains(&true) {
            self.seen.entry(splits).or_insert_with(|| path.trim_start_matches('/').to_owned());
        }
    }

    /// As [`files_at`], for files that hold many samples each. Refuses them if they mix splits.
    pub fn shards_at(&mut self, path: &str, extensions: &[&str]) -> Result<Vec<String>> {
        let shards = files_at(path, extensions)?;
        let by_words = shards
            .iter()
            .map(|shard| (in_words(shard.strip_prefix(folder_of(path)).unwrap_or(shard)), shard));
        // `{train,val}-*.tar` asks for both.
        let asked = path.split_once('{').map(|(_, choices)| in_words(choices)).unwrap_or_default();
        for (splits, shard) in by_words {
            let unasked = std::array::from_fn(|nth| splits[nth] && !asked[nth]);
            self.seen.entry(unasked).or_insert_with(|| shard.clone());
        }
        self.check(path).map(|()| shards)
    }

    /// Refuses what has been seen, if it mixes splits, and forgets it.
    pub fn check(&mut self, path: &str) -> Result<()> {
        let seen = std::mem::take(&mut self.seen);
        // Files that name no split go well with training files.
        let is_held_out_in_part = |nth: usize| {
            seen.keys().any(|splits| splits[nth]) && seen.keys().any(|splits| !splits[nth])
        };
        let is_training_in_part =
            seen.keys().all(|it| it.contains(&true)) && is_held_out_in_part(0);
        let is_mixed = is_training_in_part || (1..SPLITS.len()).any(is_held_out_in_part);
        ensure!(
            !(self.is_checked && is_mixed),
            key = "path",
            "{path} holds several splits, as {} show; name one, as in path = \"{}train*\", or set \
             all_splits = true to read them as one set",
            Vec::from_iter(seen.values().map(String::as_str)).join(" and "),
            files::join(folder_of(path), "")
        );
        Ok(())
    }
}
