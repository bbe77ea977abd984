//! Tubes: one actor's boxes in a run of a video's frames.

use trainer_vision::overlap::iou;

#[derive(Clone, Copy)]
pub struct Scored {
    pub corners: [f64; 4],
    pub score: f64,
}

pub struct Tube {
    /// The number of its first frame, and how far apart its frames are.
    start: i64,
    step: i64,
    boxes: Vec<[f64; 4]>,
    total_score: f64,
}

impl Tube {
    /// The mean of its boxes' scores.
    pub fn score(&self) -> f64 {
        self.total_score / self.boxes.len() as f64
    }

    /// The frame that would come next.
    fn end(&self) -> i64 {
        self.start + self.step * self.boxes.len() as i64
    }

    /// The IoU of the two spans of time, times the mean IoU of the boxes where both have one.
    pub fn iou(&self, other: &Self) -> f64 {
        let [own, others] = [[self, other], [other, self]].map(|[tube, other]| {
            tube.boxes.iter().skip(((other.start - tube.start).max(0) / tube.step) as usize)
        });
        let (shared, total) = own
            .zip(others)
            .fold((0, 0.0), |(count, total), (a, b)| (count + 1, total + iou(*a, *b)));
        total / (self.boxes.len() + other.boxes.len() - shared) as f64
    }
}

/// Links the boxes of one class in one video. `frames` are in order, each with its number, and
/// neighbours are `step` apart.
///
/// A tube goes on to a box of the next frame that overlaps its last by `least_iou`. The pairs with
/// the largest product of IoU and both scores go first, and a box that is left starts a tube.
pub fn link(frames: &[(i64, Vec<Scored>)], step: i64, least_iou: f64) -> Vec<Tube> {
    let (mut open, mut ended) = (Vec::<Tube>::new(), Vec::new());
    for &(number, ref boxes) in frames {
        ended.extend(open.extract_if(.., |tube| tube.end() != number));
        let mut pairs = Vec::new();
        for (nth, tube) in open.iter().enumerate() {
            for (at, next) in boxes.iter().enumerate() {
                let overlap = tube.boxes.last().map_or(0.0, |&last| iou(last, next.corners));
                if overlap >= least_iou {
                    pairs.push((overlap * tube.score() * next.score, nth, at));
                }
            }
        }
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut left = Vec::from_iter(boxes.iter().map(Some));
        for (_, nth, at) in pairs {
            let tube = &mut open[nth];
            if let Some(next) = left[at].take_if(|_| tube.end() == number) {
                tube.boxes.push(next.corners);
                tube.total_score += next.score;
            }
        }
        open.extend(left.into_iter().flatten().map(|first| Tube {
            start: number,
            step,
            boxes: vec![first.corners],
            total_score: first.score,
        }));
    }
    ended.extend(open);
    ended
}
