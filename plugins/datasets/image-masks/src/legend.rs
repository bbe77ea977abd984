//! Which class each value or colour of a mask stands for.

use std::collections::{BTreeMap, BTreeSet};

use trainer_data::excerpt;
use trainer_data::labels::numbered;
use trainer_data::shelf::Known;
use trainer_sdk::prelude::*;

use crate::Config;
use crate::stored::{Stored, is_jpeg, packed, unpacked};

const WHITE: u32 = 255;
/// So many values between black and white may be the edges of shapes.
const MIN_GREYS: usize = 8;
/// With two classes, so many masks of only black and white settle that white is the second.
const ENOUGH_MASKS: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Legend {
    pub classes: Vec<String>,
    class_of: BTreeMap<u32, i64>,
    is_of_colours: bool,
    ignore_others: bool,
    #[serde(default)]
    threshold: Option<u16>,
}

impl Legend {
    /// `trained` are the training set's classes, if this is another set.
    pub fn new(config: &Config, trained: Option<&[String]>, masks: &[Known]) -> Result<Self> {
        let names = config.classes.as_deref().or(trained);
        let is_alike = trained.is_none() || names == trained;
        ensure!(is_alike, key = "classes", "they differ from the training set's classes");
        if let Some(name) = repeated(names.unwrap_or_default()) {
            bail!(key = "classes", "`{}` appears twice", excerpt(name));
        }
        let ignored = config.ignore.as_ref().map(|given| widened(&given.0));
        let (key, values) = match (&config.values, &config.colors) {
            (None, None) if config.threshold.is_some() => ("threshold", vec![0, WHITE]),
            _ if config.threshold.is_some() => {
                bail!(key = "threshold", "it cannot be combined with `values` or `colors`")
            }
            (Some(_), Some(_)) => bail!(key = "colors", "give `values` or `colors`, not both"),
            (Some(values), None) => ("values", widened(values)),
            (None, Some(colours)) => {
                let advice = "it is for values; with `colors`, set `ignore_others`";
                ensure!(ignored.is_none(), key = "ignore", "{advice}");
                ("colors", colours.iter().copied().map(packed).collect())
            }
            (None, None) => {
                ("classes", usual_values(names.map(<[_]>::len), ignored.as_deref(), masks)?)
            }
        };
        let classes = names.map_or_else(|| numbered(values.len()), <[_]>::to_vec);
        ensure!(values.len() >= 2, key = key, "give two or more; the background is a class too");
        ensure!(repeated(&values).is_none(), key = key, "two classes have the same one");
        let (given, wanted) = (values.len(), classes.len());
        ensure!(given == wanted, key = key, "there are {given}, for {wanted} classes");

        let mut class_of: BTreeMap<_, _> = values.into_iter().zip(0..).collect();
        let is_of_colours = config.colors.is_some();
        if ignored.is_none() && !is_of_colours {
            class_of.entry(WHITE).or_insert(Field::NO_CLASS);
        }
        class_of.extend(ignored.into_iter().flatten().map(|value| (value, Field::NO_CLASS)));
        let Config { ignore_others, threshold, .. } = *config;
        Ok(Self { classes, class_of, is_of_colours, ignore_others, threshold })
    }

    /// A mask as int64 `[height, width]`.
    pub fn read(&self, file: &Known) -> Result<Tensor> {
        self.classes_in(&file.read()?).map_err(|error| error.at(&file.path))
    }

    fn classes_in(&self, bytes: &[u8]) -> Result<Tensor> {
        ensure!(
            !is_jpeg(bytes) || self.class_of.keys().eq(&[0, WHITE]) && !self.is_of_colours,
            "JPEG blurs values, so it can hold only black and white; save masks as PNG"
        );
        let Stored { size, pixels } =
            if self.is_of_colours { Stored::colours(bytes)? } else { Stored::values(bytes)? };
        let mut classes = Vec::with_capacity(pixels.len());
        for run in pixels.chunk_by(|a, b| a == b) {
            let (value, at) = (run[0], classes.len());
            let class = self.class_of.get(&value).copied();
            let class = class.filter(|&it| it == Field::NO_CLASS || self.threshold.is_none());
            let class = class.or(self.threshold.map(|least| (value >= least.into()).into()));
            let Some(class) = class.or(self.ignore_others.then_some(Field::NO_CLASS)) else {
                let (x, y) = (at % size[1], at / size[1]);
                bail!("the pixel at x = {x}, y = {y} {}", self.describe_unknown(value))
            };
            classes.resize(at + run.len(), class);
        }
        Tensor::new(size, classes)
    }

    fn describe_unknown(&self, value: u32) -> String {
        if self.is_of_colours {
            format!("is {:?}; add that to `colors`, or set `ignore_others`", unpacked(value))
        } else {
            let count = self.classes.len();
            format!("is {value}, which is none of the {count} classes; set `values` or `ignore`")
        }
    }
}

fn widened(values: &[u16]) -> Vec<u32> {
    values.iter().copied().map(u32::from).collect()
}

fn repeated<T: Ord>(all: &[T]) -> Option<&T> {
    let mut seen = BTreeSet::new();
    all.iter().find(|&it| !seen.insert(it))
}

/// The classes' indices, or black and white. Masks are read for what `classes` leaves open.
fn usual_values(
    classes: Option<usize>,
    ignored: Option<&[u32]>,
    masks: &[Known],
) -> Result<Vec<u32>> {
    let sample = match classes {
        None => masks,
        Some(2) => &masks[..masks.len().min(ENOUGH_MASKS)],
        Some(_) => &[],
    };
    let mut pixels = BTreeMap::<u32, usize>::new();
    for file in sample {
        let mask = Stored::values(&file.read()?).map_err(|error| error.at(&file.path))?;
        mask.pixels
            .chunk_by(|a, b| a == b)
            .for_each(|run| *pixels.entry(run[0]).or_default() += run.len());
        host::progress();
    }
    pixels.retain(|value, _| !ignored.unwrap_or_default().contains(value));
    let mut seen: BTreeSet<_> = pixels.keys().copied().collect();
    let (greys, whites) =
        (pixels.range(1..WHITE), pixels.get(&WHITE).filter(|_| ignored.is_none()));
    let are_edges = greys.clone().count() >= MIN_GREYS
        && whites.is_some_and(|&whites| greys.clone().all(|(_, &count)| 4 * count < whites))
        && greys.clone().any(|(&value, _)| value > 200);
    ensure!(
        !are_edges,
        "the masks are black and white with greys between. For soft edges, set threshold = 128. If \
         each grey is a class, and white is none, set ignore = 255"
    );
    if seen.iter().filter(|&&value| value != 0).eq([&WHITE]) {
        host::info("the masks are black and white, so 255 is the second class");
        return Ok(vec![0, WHITE]);
    }
    if let Some(classes) = classes {
        return Ok((0..classes as u32).collect());
    }
    let values = Vec::from_iter(seen.clone());
    let may_be_class = ignored.is_none() && seen.remove(&WHITE);
    let count = seen.last().map_or(0, |largest| largest + 1);
    ensure!(count >= 2, "no mask has a class other than 0");
    if count as usize > 4 * seen.len() {
        ensure!(
            !may_be_class || count < 64,
            "the masks have few values, far apart. If each is a class, set values = {values:?}. If \
             they are classes' numbers, and 255 is none, set ignore = 255"
        );
        host::warn(format!(
            "the masks' {} values make {count} classes; list those that are meant under `values`",
            seen.len()
        ));
    }
    Ok((0..count).collect())
}
