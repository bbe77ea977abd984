//! Average precision as PASCAL VOC has had it since 2010, for boxes or for tubes.

use std::collections::BTreeMap;

/// What `map` also gives where there is nothing to find.
const UNDEFINED: f64 = -1.0;

#[derive(Default)]
struct Class {
    truths: usize,
    /// Each detection's score, and whether it found a truth.
    detections: Vec<(f64, bool)>,
}

pub struct Precision {
    least_iou: f64,
    classes: BTreeMap<usize, Class>,
}

impl Precision {
    pub fn at(least_iou: f64) -> Self {
        Self { least_iou, classes: BTreeMap::new() }
    }

    /// Takes one class of a frame or a video. From the best on, each detection claims the truth that
    /// it overlaps most, and is false if that is too little or has been claimed.
    pub fn add<T>(
        &mut self,
        class: usize,
        [detections, truths]: [&[T]; 2],
        score: impl Fn(&T) -> f64,
        iou: impl Fn(&T, &T) -> f64,
    ) {
        let (class, mut is_claimed) =
            (self.classes.entry(class).or_default(), vec![false; truths.len()]);
        class.truths += truths.len();
        let mut ranked = Vec::from_iter(detections);
        ranked.sort_by(|a, b| score(b).total_cmp(&score(a)));
        for detection in ranked {
            let overlaps = truths.iter().map(|truth| iou(detection, truth)).enumerate();
            let closest = overlaps.min_by(|a, b| b.1.total_cmp(&a.1));
            let is_true = closest.is_some_and(|(at, overlap)| {
                overlap >= self.least_iou && !std::mem::replace(&mut is_claimed[at], true)
            });
            class.detections.push((score(detection), is_true));
        }
    }

    /// Over the classes that have a truth.
    pub fn mean(self) -> f64 {
        let present = self.classes.into_values().filter(|class| class.truths > 0);
        let each = Vec::from_iter(present.map(Class::average_precision));
        if each.is_empty() { UNDEFINED } else { each.iter().sum::<f64>() / each.len() as f64 }
    }
}

impl Class {
    /// Each truth that is found adds the best precision at its recall or any higher.
    fn average_precision(mut self) -> f64 {
        self.detections.sort_by(|a, b| b.0.total_cmp(&a.0));
        let ranks = self.detections.iter().zip(1u32..).filter(|((_, is_true), _)| *is_true);
        let precisions =
            ranks.zip(1u32..).map(|((_, rank), found)| f64::from(found) / f64::from(rank));
        let (mut best, mut total) = (0f64, 0.0);
        for precision in Vec::from_iter(precisions).into_iter().rev() {
            best = best.max(precision);
            total += best;
        }
        total / self.truths as f64
    }
}
