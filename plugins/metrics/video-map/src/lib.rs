//! Frame mAP and video mAP, as action detection is scored on UCF101-24 and JHMDB.

mod precision;
mod tubes;

use std::collections::BTreeMap;

use trainer_sdk::prelude::*;
use trainer_vision::boxes::{FRAME, Guesses, LABELS, Move, TRUTHS, row};
use trainer_vision::clips::{FRAME_NUMBER, VIDEO_ID};
use trainer_vision::overlap::iou;

use crate::precision::Precision;
use crate::tubes::{Scored, Tube};

const FRAME_IOU: f64 = 0.5;
const VIDEO_IOUS: [(&str, f64); 2] = [("video_map_20", 0.2), ("video_map_50", 0.5)];

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// Detections with a lower score are dropped.
    min_score: f64,
    /// The most detections in a frame, up to 100.
    max_detections: usize,
    /// The least IoU at which boxes of neighbouring frames are linked into a tube.
    link_iou: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { min_score: 0.05, max_detections: 20, link_iou: 0.2 }
    }
}

struct VideoMap {
    config: Config,
    classes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Detection {
    class: String,
    index: usize,
    score: f64,
    /// Left, top, right and bottom, in the original frame.
    #[serde(rename = "box")]
    corners: [f64; 4],
}

#[derive(Serialize, Deserialize)]
struct Record {
    video_id: i64,
    frame_number: i64,
    /// The best first.
    detections: Vec<Detection>,
    /// Each one's class and box.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    truths: Vec<(usize, [f64; 4])>,
}

/// By frame number: the detections and the truths, each with its class.
type Video = BTreeMap<i64, [Vec<(usize, Scored)>; 2]>;

impl VideoMap {
    fn detections(&self, batch: &Batch, sample: usize) -> Result<Vec<Detection>> {
        let moved = Move::of(batch, sample)?;
        let Guesses { classes, scores, boxes } = Guesses::of(batch, sample, self.classes.len() + 1)
            .map_err(|error| error.at("with a last class for the background"))?;
        let mut found = Vec::new();
        for (logits, &corners) in scores.chunks(classes).zip(boxes) {
            let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let exps =
                Vec::from_iter(logits.iter().map(|&it| (f64::from(it) - f64::from(largest)).exp()));
            let (total, corners) = (exps.iter().sum::<f64>(), moved.undo(corners));
            let scored = exps[..classes - 1].iter().map(|it| it / total).enumerate();
            let is_box = corners.iter().all(|it| it.is_finite());
            let kept = scored.filter(|&(_, score)| is_box && score >= self.config.min_score);
            found.extend(kept.map(|(index, score)| (index, score, corners)));
        }
        found.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best = found.into_iter().take(self.config.max_detections);
        let named = |(index, score, corners): (usize, _, _)| Detection {
            class: self.classes[index].clone(),
            index,
            score,
            corners,
        };
        Ok(best.map(named).collect())
    }

    fn record(&self, batch: &Batch, sample: usize) -> Result<Record> {
        let [video_id, frame_number] = [VIDEO_ID, FRAME_NUMBER].map(|name| {
            let &[only] = row::<i64>(batch, name, sample)? else {
                bail!("`{name}` is not one number")
            };
            Ok(only)
        });
        let truths = row::<f32>(batch, TRUTHS, sample).unwrap_or_default().as_chunks::<7>().0;
        let truths = truths.iter().filter_map(|truth| {
            let [corners @ .., class, _crowd, _area] = truth.map(f64::from);
            (class >= 0.0).then_some((class as usize, corners))
        });
        let (detections, truths) = (self.detections(batch, sample)?, truths.collect());
        Ok(Record { video_id: video_id?, frame_number: frame_number?, detections, truths })
    }

    fn score(&self, video: &Video, of_frames: &mut Precision, of_tubes: &mut [Precision]) {
        // A list may have every fifth frame, say. A longer gap ends every tube.
        let gaps = video.keys().zip(video.keys().skip(1)).map(|(number, next)| next - number);
        let step = gaps.min().unwrap_or(1);
        for class in 0..self.classes.len() {
            let [detected, true_] = [0, 1].map(|side| {
                let of_class = |all: &[(usize, Scored)]| {
                    Vec::from_iter(all.iter().filter(|it| it.0 == class).map(|it| it.1))
                };
                Vec::from_iter(video.iter().map(|(&number, both)| (number, of_class(&both[side]))))
            });
            for ((_, detections), (_, truths)) in detected.iter().zip(&true_) {
                of_frames.add(
                    class,
                    [detections, truths],
                    |it| it.score,
                    |a, b| iou(a.corners, b.corners),
                );
            }
            let [detected, true_] =
                [detected, true_].map(|it| tubes::link(&it, step, self.config.link_iou));
            for precision in &mut *of_tubes {
                precision.add(class, [&detected, &true_], Tube::score, Tube::iou);
            }
            host::progress();
        }
    }
}

impl Metric for VideoMap {
    type Config = Config;
    type Record = Record;
    type Tally = BTreeMap<i64, Video>;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { min_score, max_detections, link_iou } = config;
        ensure!((0.0..=1.0).contains(&min_score), key = "min_score", "it is not in [0, 1]");
        ensure!(0.0 < link_iou && link_iou <= 1.0, key = "link_iou", "it is not in (0, 1]");
        ensure!((1..=100).contains(&max_detections), key = "max_detections", "it is not 1 to 100");
        for name in [VIDEO_ID, FRAME_NUMBER, TRUTHS, FRAME] {
            ensure!(
                data.field(name).is_ok(),
                "the samples have no `{name}`, as the frames dataset gives it"
            );
        }
        Ok(Self { config, classes: data.field(LABELS)?.classes.clone() })
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        (0..batch.size).map(|sample| self.record(batch, sample)).collect()
    }

    fn fold(&self, videos: &mut Self::Tally, record: Record) -> Result<()> {
        let Record { video_id, frame_number, detections, truths } = record;
        let detections =
            detections.iter().map(|it| (it.index, Scored { corners: it.corners, score: it.score }));
        let truths =
            truths.into_iter().map(|(class, corners)| (class, Scored { corners, score: 1.0 }));
        videos
            .entry(video_id)
            .or_default()
            .insert(frame_number, [detections.collect(), truths.collect()]);
        Ok(())
    }

    fn finish(&self, videos: Self::Tally) -> Result<Vec<Figure>> {
        let mut of_frames = Precision::at(FRAME_IOU);
        let mut of_tubes = VIDEO_IOUS.map(|(_, least)| Precision::at(least));
        videos.values().for_each(|video| self.score(video, &mut of_frames, &mut of_tubes));
        let names = VIDEO_IOUS.into_iter().map(|(name, _)| name);
        let all = [("frame_map", of_frames)].into_iter().chain(names.zip(of_tubes));
        Ok(all.map(|(name, it)| Figure::new(name, it.mean(), Better::WhenHigher)).collect())
    }
}

metric!(VideoMap);
