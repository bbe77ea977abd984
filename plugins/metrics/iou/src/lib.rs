//! Intersection over union and pixel accuracy, from the pixels of the whole set together.

use std::collections::{BTreeMap, HashSet};

use serde_json::Map;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Reports `iou_<class>` for each class that occurs or is predicted.
    per_class: bool,
    /// A class of `target` whose pixels do not count. `-100` never counts, whatever this is.
    ignore_index: i64,
    /// Puts the predicted mask in each record, as runs.
    mask: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { per_class: true, ignore_index: Field::NO_CLASS, mask: false }
    }
}

struct Iou {
    config: Config,
    names: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    height: usize,
    width: usize,
    /// How many are predicted as each class, by its name.
    pixels: Map<String, serde_json::Value>,
    /// A class's index and a number of pixels, again and again, along the rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    mask: Option<Vec<usize>>,
    /// The true class, the predicted one, and their number of pixels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    confusion: Vec<[usize; 3]>,
}

#[derive(Default)]
struct Overlap {
    intersection: f64,
    union: f64,
}

impl Metric for Iou {
    type Config = Config;
    type Record = Record;
    type Tally = BTreeMap<usize, Overlap>;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Ok(target) = data.field("target") else { return Ok(Self { config, names: vec![] }) };
        let is_mask = target.dtype == Some(DType::Int64) && target.shape.len() == 2;
        ensure!(is_mask, "`target` is not a mask: a class at each of [height, width]");
        let distinct: HashSet<_> = target.classes.iter().collect();
        ensure!(distinct.len() == target.classes.len(), "two classes of `target` have one name");
        Ok(Self { config, names: target.classes.clone() })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let output = batch.tensor("output")?;
        let [size, scores @ (1..), height @ (1..), width @ (1..)] = output.shape[..] else {
            bail!("`output` has shape {:?}, not [batch, classes, height, width]", output.shape);
        };
        let (area, target) = (height * width, batch.tensor("target").ok());
        if let Some(Tensor { shape, .. }) = target {
            let wanted = [size, height, width];
            ensure!(*shape == wanted, "`target` is {shape:?}, and `output` needs {wanted:?}");
        }
        let targets = target.map(Tensor::values::<i64>).transpose()?;
        let samples = output.values::<f32>()?.chunks(scores * area).enumerate();
        let records = samples.map(|(nth, planes)| {
            let sides @ [rows, columns] = unpadded(batch, nth, [height, width]);
            let places = (0..rows).flat_map(|row| row * width..row * width + columns);
            let predicted: Vec<_> = places.clone().map(|at| best(&planes[at..], area)).collect();
            let actual =
                targets.iter().flat_map(|all| places.clone().map(|at| all[nth * area + at]));
            self.record(sides, scores.max(2), &predicted, actual)
        });
        records.collect()
    }

    fn fold(&self, tally: &mut Self::Tally, record: Record) -> Result<()> {
        for [actual, predicted, pixels] in record.confusion {
            tally.entry(actual).or_default().union += pixels as f64;
            let Overlap { intersection, union } = tally.entry(predicted).or_default();
            *if actual == predicted { intersection } else { union } += pixels as f64;
        }
        Ok(())
    }

    fn finish(&self, tally: Self::Tally) -> Result<Vec<Figure>> {
        if tally.is_empty() {
            return Ok(Vec::new());
        }
        let sum = |of: fn(&Overlap) -> f64| tally.values().map(of).sum::<f64>();
        // A wrong pixel is in the unions of two classes.
        let (right, wrong) =
            (sum(|it| it.intersection), sum(|it| it.union - it.intersection) / 2.0);
        let whole = [
            ("mean_iou".into(), sum(Overlap::ratio) / tally.len() as f64),
            ("pixel_accuracy".into(), right / (right + wrong)),
        ];
        let classes = tally.iter().filter(|_| self.config.per_class);
        let classes = classes.map(|(&class, it)| (format!("iou_{}", self.name(class)), it.ratio()));
        let figures = whole.into_iter().chain(classes);
        Ok(figures.map(|(name, value)| Figure::new(name, value, Better::WhenHigher)).collect())
    }
}

impl Overlap {
    fn ratio(&self) -> f64 {
        self.intersection / self.union
    }
}

impl Iou {
    fn name(&self, class: usize) -> String {
        self.names.get(class).cloned().unwrap_or_else(|| class.to_string())
    }

    fn record(
        &self,
        [height, width]: [usize; 2],
        classes: usize,
        predicted: &[usize],
        actual: impl Iterator<Item = i64>,
    ) -> Result<Record> {
        let mut confusion = BTreeMap::<_, usize>::new();
        for (actual, &predicted) in actual.zip(predicted) {
            if actual != Field::NO_CLASS && actual != self.config.ignore_index {
                let is_scored = (0..classes as i64).contains(&actual);
                ensure!(is_scored, "`output` scores {classes} classes, and a `target` is {actual}");
                *confusion.entry((actual as usize, predicted)).or_default() += 1;
            }
        }
        let mut counts = vec![0usize; classes];
        predicted.iter().for_each(|&class| counts[class] += 1);
        let runs = predicted.chunk_by(|a, b| a == b).flat_map(|run| [run[0], run.len()]);
        Ok(Record {
            height,
            width,
            pixels: (0..classes).map(|class| (self.name(class), counts[class].into())).collect(),
            mask: self.config.mask.then(|| runs.collect()),
            confusion: confusion.into_iter().map(|((a, b), pixels)| [a, b, pixels]).collect(),
        })
    }
}

/// The part of an output that lies over a sample's own image, where the micro-batch is padded.
fn unpadded(batch: &Batch, nth: usize, output: [usize; 2]) -> [usize; 2] {
    let own = || {
        let lengths = batch.tensor("input.lengths").ok()?.each_row::<i64>().ok()?.nth(nth)?;
        let is_aligned = batch.tensor("input").ok()?.shape.ends_with(&output);
        lengths.last_chunk::<2>().filter(|_| is_aligned)
    };
    own().map_or(output, |own| [0, 1].map(|axis| (own[axis] as usize).min(output[axis])))
}

/// The class of the first pixel of `planes`. A single logit is the positive class's, against 0.
fn best(planes: &[f32], area: usize) -> usize {
    let (classes, score) = (planes.len().div_ceil(area), |class: usize| planes[class * area]);
    if classes == 1 {
        return (score(0) > 0.0).into();
    }
    (1..classes).fold(0, |best, class| if score(class) > score(best) { class } else { best })
}

metric!(Iou);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{config, figures, json};

    use super::*;

    fn metric() -> Result<Iou> {
        let names = ["sky", "road", "car"].map(String::from).into();
        Ok(Iou { config: config(&json!({"mask": true}))?, names })
    }

    /// Two samples of 2×2.
    fn predicting(classes: [[usize; 4]; 2]) -> Result<Batch> {
        let planes = |mask: [usize; 4]| (0..12).map(move |at| f32::from(mask[at % 4] == at / 4));
        let output = Tensor::new([2, 3, 2, 2], classes.into_iter().flat_map(planes).collect())?;
        Ok(Batch { size: 2, ..Batch::default() }.with("output", output))
    }

    #[test]
    fn pixels_are_pooled_and_ignored_ones_left_out() -> Result<()> {
        let target = Tensor::new([2, 2, 2], vec![0, 0, 0, 1, 1, 1, Field::NO_CLASS, 1])?;
        let batch = predicting([[0, 0, 1, 1], [1, 1, 2, 0]])?.with("target", target);
        let expected = [
            ("mean_iou", 0.55),
            ("pixel_accuracy", 5.0 / 7.0),
            ("iou_sky", 0.5),
            ("iou_road", 0.6),
        ];
        assert_eq!(figures(&metric()?, &batch)?, expected.map(|(name, it)| (name.to_owned(), it)));
        Ok(())
    }

    #[test]
    fn a_prediction_needs_no_target_and_has_no_padding() -> Result<()> {
        let batch = predicting([[0, 0, 0, 2], [1, 0, 1, 0]])?
            .with("input", Tensor::new([2, 1, 2, 2], vec![0u8; 8])?)
            .with("input.lengths", Tensor::new([2, 3], vec![1i64, 2, 2, 1, 2, 1])?);
        let expected = json!([
            {"height": 2, "width": 2, "pixels": {"sky": 3, "road": 0, "car": 1}, "mask": [0, 3, 2, 1]},
            {"height": 2, "width": 1, "pixels": {"sky": 0, "road": 2, "car": 0}, "mask": [1, 2]},
        ]);
        assert_eq!(json!(metric()?.records(&batch)?), expected);
        assert_eq!(figures(&metric()?, &batch)?, []);
        Ok(())
    }

    #[test]
    fn a_single_logit_is_the_positive_class() {
        assert_eq!([0, 1].map(|at| best(&[-0.5, 0.5][at..], 2)), [0, 1]);
    }
}
