//! COCO's protocol for boxes: greedy matching at ten IoU thresholds, and precision at 101 recalls.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use trainer_sdk::host;

use crate::{Detection, Rectangle, Truth};

/// The detections that count, of one class in one image: COCO's `maxDets`.
pub const MAX_DETECTIONS: usize = 100;
const OVERLAPS: usize = 10;
const RECALLS: usize = 101;
/// Of all objects, then the small, the medium and the large.
const AREAS: [RangeInclusive<f64>; 4] = [0.0..=1e10, 0.0..=1024.0, 1024.0..=9216.0, 9216.0..=1e10];
/// What pycocotools gives where there is no object to find.
const UNDEFINED: f64 = -1.0;

/// Intersection over union; for a crowd, over the detection's own area.
pub fn overlap(detection: Rectangle, truth: Rectangle, is_crowd: bool) -> f64 {
    let [width, height] = [0, 1].map(|axis| {
        (detection[axis] + detection[axis + 2]).min(truth[axis] + truth[axis + 2])
            - detection[axis].max(truth[axis])
    });
    if width <= 0.0 || height <= 0.0 {
        return 0.0;
    }
    let (shared, own) = (width * height, detection[2] * detection[3]);
    shared / if is_crowd { own } else { own + truth[2] * truth[3] - shared }
}

#[derive(Clone, Copy, PartialEq)]
enum Match {
    TruePositive,
    FalsePositive,
    Ignored,
}

#[derive(Default)]
struct Class {
    /// For each range of areas, the objects that count.
    objects: [usize; AREAS.len()],
    /// Each detection's score, and its outcome for each range of areas and each overlap.
    detections: Vec<(f32, [[Match; OVERLAPS]; AREAS.len()])>,
}

#[derive(Default)]
pub struct Accumulator(BTreeMap<usize, Class>);

impl Accumulator {
    /// Takes one image. The best detection comes first.
    pub fn add(&mut self, detections: &[Detection], truths: &[Truth]) {
        let mut by_class = BTreeMap::<usize, (Vec<_>, Vec<_>)>::new();
        detections.iter().for_each(|it| by_class.entry(it.index).or_default().0.push(it));
        truths.iter().for_each(|it| by_class.entry(it.index).or_default().1.push(it));
        for (class, (detections, truths)) in by_class {
            let best = &detections[..detections.len().min(MAX_DETECTIONS)];
            self.0.entry(class).or_default().add(best, &truths);
        }
    }

    pub fn figures(mut self) -> [(&'static str, f64); 7] {
        self.0.values_mut().for_each(|class| class.detections.sort_by(|a, b| b.0.total_cmp(&a.0)));
        let mean = |areas: usize, overlaps: Range<usize>| {
            let present = self.0.values().filter(|class| class.objects[areas] > 0);
            let curves: Vec<_> = present
                .flat_map(|class| overlaps.clone().map(move |nth| class.curve(areas, nth)))
                .collect();
            let mean = |part: usize| {
                curves.iter().map(|curve| curve[part]).sum::<f64>() / curves.len() as f64
            };
            if curves.is_empty() { [UNDEFINED; 2] } else { [0, 1].map(mean) }
        };
        let [precision, recall] = mean(0, 0..OVERLAPS);
        [
            ("map", precision),
            ("map_50", mean(0, 0..1)[0]),
            ("map_75", mean(0, 5..6)[0]),
            ("map_small", mean(1, 0..OVERLAPS)[0]),
            ("map_medium", mean(2, 0..OVERLAPS)[0]),
            ("map_large", mean(3, 0..OVERLAPS)[0]),
            ("mar", recall),
        ]
    }
}

impl Class {
    fn add(&mut self, detections: &[&Detection], truths: &[&Truth]) {
        let first = self.detections.len();
        self.detections.extend(
            detections.iter().map(|it| (it.score, [[Match::FalsePositive; OVERLAPS]; AREAS.len()])),
        );
        for (areas, range) in AREAS.iter().enumerate() {
            let counts = |truth: &Truth| !truth.is_crowd && range.contains(&truth.area);
            self.objects[areas] += truths.iter().filter(|it| counts(it)).count();
            for nth in 0..OVERLAPS {
                let (least, mut is_taken) =
                    (0.5 + nth as f64 * ((0.95 - 0.5) / 9.0), vec![false; truths.len()]);
                for (detection, (_, outcomes)) in
                    detections.iter().zip(&mut self.detections[first..])
                {
                    // An object that counts goes before any that does not; then the closest; then the last.
                    let free = truths
                        .iter()
                        .enumerate()
                        .filter(|&(at, truth)| truth.is_crowd || !is_taken[at]);
                    let rated = free.map(|(at, it)| {
                        (counts(it), overlap(detection.bbox, it.bbox, it.is_crowd), at)
                    });
                    let best = rated
                        .filter(|it| it.1 >= least)
                        .max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
                    best.inspect(|&(.., at)| is_taken[at] = true);
                    outcomes[areas][nth] = match best {
                        Some((true, ..)) => Match::TruePositive,
                        None if range.contains(&(detection.bbox[2] * detection.bbox[3])) => {
                            Match::FalsePositive
                        }
                        _ => Match::Ignored,
                    };
                }
            }
        }
    }

    /// The average precision and the final recall. The detections must be in order.
    fn curve(&self, areas: usize, overlap: usize) -> [f64; 2] {
        host::progress();
        let outcomes = self.detections.iter().map(|(_, outcomes)| outcomes[areas][overlap]);
        let counted = outcomes.filter(|&it| it != Match::Ignored).zip(1u32..);
        let ranks =
            counted.filter(|(outcome, _)| *outcome == Match::TruePositive).map(|(_, rank)| rank);
        // At each object found: the recall, and the best precision from there on.
        let objects = self.objects[areas] as f64;
        let mut curve: Vec<_> = ranks
            .zip(1u32..)
            .map(|(rank, found)| (f64::from(found) / objects, f64::from(found) / f64::from(rank)))
            .collect();
        (1..curve.len()).rev().for_each(|at| curve[at - 1].1 = curve[at - 1].1.max(curve[at].1));
        let at_recall = |nth: usize| {
            curve.get(curve.partition_point(|it| it.0 < nth as f64 * 0.01)).map_or(0.0, |it| it.1)
        };
        [
            (0..RECALLS).map(at_recall).sum::<f64>() / RECALLS as f64,
            curve.last().map_or(0.0, |it| it.0),
        ]
    }
}
