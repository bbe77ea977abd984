//! The characters that text may have, one a line.

use std::collections::HashMap;

use trainer_data::excerpt;
use trainer_data::labels::{MAX_CLASSES, composed};
use trainer_data::lines::Lines;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;

pub struct Dictionary {
    pub characters: Vec<String>,
    classes: HashMap<char, i64>,
}

impl Dictionary {
    pub fn new(characters: Vec<String>) -> Self {
        let classes =
            characters.iter().zip(0..).filter_map(|(it, class)| Some((it.chars().next()?, class)));
        Self { classes: classes.collect(), characters }
    }

    /// A line of one space is the space. Around any other character, spaces do not count.
    pub fn read(path: &str, encoding: &Encoding) -> Result<Self> {
        let (mut characters, mut lines) = (Vec::new(), HashMap::new());
        Lines::for_each(path, encoding, |line, number| {
            let character = match line.trim() {
                _ if line.is_empty() => return Ok(()),
                "" if line.starts_with(' ') => " ".to_owned(),
                "" => composed(line),
                trimmed => composed(trimmed),
            };
            ensure!(character.chars().count() == 1, "`{}` is not one character", excerpt(line));
            if let Some(first) = lines.insert(character.clone(), number) {
                bail!("{character:?} is on line {first} already");
            }
            ensure!(characters.len() < MAX_CLASSES, "there are over {MAX_CLASSES} characters");
            characters.push(character);
            Ok(())
        })?;
        ensure!(!characters.is_empty(), key = "dictionary", "{path} has no characters");
        Ok(Self::new(characters))
    }

    pub fn spell(&self, text: &str) -> Result<Vec<i64>> {
        let class = |character: char| {
            let absent = || {
                Error::new(format!(
                    "{character:?} (U+{:04X}) is not in the dictionary",
                    u32::from(character)
                ))
            };
            self.classes.get(&character).copied().ok_or_else(absent)
        };
        composed(text).chars().map(class).collect()
    }
}
