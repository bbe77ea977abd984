//! A frame's file of labels, which has `class x1 y1 x2 y2` on each line.

use std::collections::{HashMap, HashSet};

use trainer_data::excerpt;
use trainer_data::labels::{MAX_CLASSES, composed, trained};
use trainer_data::lines::Lines;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;
use trainer_vision::annotations::Annotation;
use trainer_vision::boxes::LABELS;

use crate::Config;

const NAME_THEM: &str = "name classes 1, 2 and so on, as in classes = [\"walk\", \"run\"]";

pub struct LabelReader<'a> {
    encoding: &'a Encoding,
    /// For each class number of the files: its name, and its class if the training set has it.
    numbers: Vec<(String, Option<usize>)>,
    /// The numbers are taken to be those of the folders.
    by_folder: bool,
    pub classes: Vec<String>,
}

impl<'a> LabelReader<'a> {
    pub fn new(config: &'a Config, folders: &[String], role: &Role) -> Result<Self> {
        let names = config.classes.as_deref().unwrap_or(folders);
        let names: Vec<_> = names.iter().map(|name| composed(name)).collect();
        ensure!(
            config.classes.is_none() || (1..=MAX_CLASSES).contains(&names.len()),
            key = "classes",
            "there must be 1 to {MAX_CLASSES}"
        );
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            bail!(key = "classes", "`{name}` appears twice");
        }
        let classes = trained(role, LABELS).map_or(&names, |labels| &labels.classes).clone();
        let places: HashMap<_, usize> = classes.iter().zip(0..).collect();
        let numbers = names.iter().map(|name| (name.clone(), places.get(name).copied()));
        let (numbers, by_folder) = (numbers.collect(), config.classes.is_none());
        Ok(Self { encoding: &config.encoding, numbers, by_folder, classes })
    }

    /// `folder` is the place of its class's folder among the others.
    pub fn read(&self, path: &str, folder: usize) -> Result<Vec<Annotation>> {
        let mut objects = Vec::new();
        Lines::for_each(path, self.encoding, |line, _| {
            // NumPy writes a header as a comment.
            let line = line.split('#').next().unwrap_or_default().trim();
            if !line.is_empty() {
                objects.push(self.parse(line, folder)?);
            }
            Ok(())
        })?;
        Ok(objects)
    }

    fn parse(&self, line: &str, folder: usize) -> Result<Annotation> {
        let number = |word: &str| word.parse().ok().filter(|it: &f32| it.is_finite());
        let numbers: Option<Vec<_>> = line.split_whitespace().map(number).collect();
        let Some(&[class, left, top, right, bottom]) = numbers.as_deref() else {
            bail!("`{}` is not five numbers with spaces between: class x1 y1 x2 y2", excerpt(line))
        };
        let corners = [left, top, right, bottom];
        ensure!(
            corners.iter().any(|&it| it > 1.0) || corners.iter().all(|it| it.fract() == 0.0),
            "{corners:?} seem to be fractions of the frame, as YOLO has them; write corners in pixels"
        );
        ensure!(
            left <= right && top <= bottom,
            "{corners:?} is not a box's left, top, right and bottom"
        );
        let (class, area) = (self.class(class, folder)?, (right - left) * (bottom - top));
        Ok(Annotation { corners, class, is_crowd: false, area })
    }

    fn class(&self, number: f32, folder: usize) -> Result<i64> {
        ensure!(
            number >= 1.0 && number.fract() == 0.0,
            "{number} is not a class, which is a whole number that counts from 1"
        );
        let place = number as usize - 1;
        ensure!(
            !self.by_folder || place == folder,
            "it has class {number}, and its folder, `{}`, is number {} of {}; {NAME_THEM}",
            self.numbers[folder].0,
            folder + 1,
            self.numbers.len()
        );
        match self.numbers.get(place) {
            Some((_, Some(class))) => Ok(*class as i64),
            Some((name, None)) => bail!("the training set has no class `{}`", excerpt(name)),
            None => bail!("it has class {number}, and `classes` names only {}", self.numbers.len()),
        }
    }
}
