//! Scores detections as COCO does: a model's own, or those that NMS makes of its predictions.

mod precision;

use precision::{Accumulator, MAX_DETECTIONS, overlap};
use trainer_sdk::prelude::*;
use trainer_vision::boxes::{
    BOXES, FOUND_BOXES, FOUND_LABELS, FOUND_SCORES, Guesses, LABELS, Move, TRUTHS, objects, row,
};

/// Only an image's best predictions go through NMS, whose cost is quadratic.
const MAX_CANDIDATES: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Predictions with a lower score are dropped, as are all but an image's best 1,000.
    min_score: f32,
    /// The IoU threshold of NMS, above which the weaker of two boxes of one class is dropped.
    nms: f64,
    /// The most detections in an image, up to 100.
    max_detections: usize,
    /// Writes the last evaluation's detections to `kept/map/detections.json`, as COCO's results.
    keep: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { min_score: 0.05, nms: 0.5, max_detections: MAX_DETECTIONS, keep: false }
    }
}

struct Map {
    config: Config,
    classes: Vec<String>,
}

/// Left, top, width and height, in the original image.
type Rectangle = [f64; 4];

#[derive(Serialize, Deserialize)]
struct Detection {
    class: String,
    index: usize,
    category_id: i64,
    score: f32,
    bbox: Rectangle,
}

#[derive(Serialize, Deserialize)]
struct Truth {
    index: usize,
    bbox: Rectangle,
    area: f64,
    is_crowd: bool,
}

#[derive(Serialize, Deserialize)]
struct Record {
    image_id: Option<i64>,
    /// The best first.
    detections: Vec<Detection>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    truths: Vec<Truth>,
}

#[derive(Default)]
struct Tally {
    accumulator: Accumulator,
    /// COCO's results, as JSON.
    results: Vec<String>,
}

fn rectangle([left, top, right, bottom]: [f64; 4]) -> Rectangle {
    [left, top, right - left, bottom - top]
}

/// The original ones where the dataset gives them, since an object that a crop lost was still
/// missed.
fn truths(batch: &Batch, sample: usize, frame: Move) -> Result<Vec<Truth>> {
    let Ok(truths) = row::<f32>(batch, TRUTHS, sample) else {
        if batch.tensor(BOXES).is_err() {
            return Ok(Vec::new());
        }
        let truths = objects(batch, sample)?.into_iter().map(|object| {
            let bbox = rectangle(frame.undo(object.corners));
            Truth { index: object.class, bbox, area: bbox[2] * bbox[3], is_crowd: object.is_crowd }
        });
        return Ok(truths.collect());
    };
    let truths = truths.as_chunks::<7>().0.iter().filter_map(|truth| {
        let [corners @ .., class, crowd, area] = truth.map(f64::from);
        (class >= 0.0).then(|| Truth {
            index: class as usize,
            bbox: rectangle(corners),
            area,
            is_crowd: crowd != 0.0,
        })
    });
    Ok(truths.collect())
}

/// A class, a score and a box in the original image.
type Found = (usize, f32, Rectangle);

impl Map {
    /// The best first, of a model that has done its own NMS. Its keys have chosen them, so all stay.
    fn own_detections(&self, batch: &Batch, sample: usize, frame: Move) -> Result<Vec<Found>> {
        let (labels, scores) =
            (row::<i64>(batch, FOUND_LABELS, sample)?, row::<f32>(batch, FOUND_SCORES, sample)?);
        let boxes = row::<f32>(batch, FOUND_BOXES, sample)?.as_chunks().0;
        ensure!(
            [scores.len(), boxes.len()] == [labels.len(); 2],
            "`{FOUND_BOXES}`, `{FOUND_LABELS}` and `{FOUND_SCORES}` differ in length"
        );
        let mut found = Vec::new();
        for ((&label, &score), &corners) in labels.iter().zip(scores).zip(boxes) {
            ensure!(label < self.classes.len() as i64, "`{FOUND_LABELS}` has a class {label}");
            let bbox = rectangle(frame.undo(corners));
            if label >= 0 && score.is_finite() && bbox.iter().all(|it| it.is_finite()) {
                found.push((label as usize, score, bbox));
            }
        }
        found.sort_by(|a, b| b.1.total_cmp(&a.1));
        Ok(found)
    }

    /// The best first, of a prediction at each point.
    fn detections_by_nms(&self, batch: &Batch, sample: usize, frame: Move) -> Result<Vec<Found>> {
        let Guesses { classes, scores, boxes } = Guesses::of(batch, sample, self.classes.len())?;
        let probabilities = scores.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).enumerate();
        let mut best: Vec<_> =
            probabilities.filter(|&(_, probability)| probability > self.config.min_score).collect();
        best.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut found = Vec::<Found>::new();
        for (at, score) in best.into_iter().take(MAX_CANDIDATES) {
            let (index, bbox) = (at % classes, rectangle(frame.undo(boxes[at / classes])));
            let is_repeat = |&(class, _, better): &Found| {
                class == index && overlap(bbox, better, false) > self.config.nms
            };
            if found.len() < self.config.max_detections
                && bbox.iter().all(|it| it.is_finite())
                && !found.iter().any(is_repeat)
            {
                found.push((index, score, bbox));
            }
        }
        Ok(found)
    }

    fn record(&self, batch: &Batch, sample: usize) -> Result<Record> {
        let frame = Move::of(batch, sample)?;
        let find = if batch.tensor(FOUND_BOXES).is_ok() {
            Self::own_detections
        } else {
            Self::detections_by_nms
        };
        let ids = row(batch, "category_ids", sample).unwrap_or_default();
        let detections =
            find(self, batch, sample, frame)?.into_iter().map(|(index, score, bbox)| {
                let category_id = ids.get(index).copied().unwrap_or(index as i64);
                Detection { class: self.classes[index].clone(), index, category_id, score, bbox }
            });
        let image_id = row(batch, "image_id", sample).ok().and_then(|id| id.first().copied());
        Ok(Record {
            image_id,
            detections: detections.collect(),
            truths: truths(batch, sample, frame)?,
        })
    }
}

impl Metric for Map {
    type Config = Config;
    type Record = Record;
    type Tally = Tally;

    fn open(config: Config, data: &Description) -> Result<Self> {
        for (key, share) in [("min_score", config.min_score.into()), ("nms", config.nms)] {
            ensure!((0.0..=1.0).contains(&share), key = key, "{share} is not in [0, 1]");
        }
        ensure!(
            (1..=MAX_DETECTIONS).contains(&config.max_detections),
            key = "max_detections",
            "it must be 1 to {MAX_DETECTIONS}"
        );
        Ok(Self { config, classes: data.field(LABELS)?.classes.clone() })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        (0..batch.size).map(|sample| self.record(batch, sample)).collect()
    }

    fn fold(
        &self,
        tally: &mut Tally,
        Record { image_id, detections, truths }: Record,
    ) -> Result<()> {
        tally.accumulator.add(&detections, &truths);
        let results = detections.iter().filter(|_| self.config.keep).map(|Detection { category_id, score, bbox, .. }| {
            serde_json::json!({ "image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score }).to_string()
        });
        tally.results.extend(results);
        Ok(())
    }

    fn finish(&self, Tally { accumulator, results }: Tally) -> Result<Vec<Figure>> {
        if self.config.keep {
            host::keep("detections.json", format!("[\n{}\n]\n", results.join(",\n")).as_bytes())?;
        }
        Ok(accumulator
            .figures()
            .map(|(name, value)| Figure::new(name, value, Better::WhenHigher))
            .into())
    }
}

metric!(Map);
