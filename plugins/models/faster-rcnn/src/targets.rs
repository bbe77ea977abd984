//! Matches anchors or proposals to objects, and samples those that the losses are of.

use std::ops::Range;

use trainer_sdk::prelude::*;
use trainer_vision::boxes::{BOXES, CROWDS, LABELS};

use crate::boxes::{self, Coder};

/// So many objects are compared with the candidates at a time, which bounds the memory.
const AT_ONCE: usize = 32;

/// A micro-batch's objects.
#[derive(Clone, Copy)]
pub struct Objects<'g> {
    /// `[images, objects, 4]`.
    pub boxes: Value<'g>,
    pub labels: Value<'g>,
    /// 0 for padding, crowds and boxes without area, which torchvision's recipe leaves out too.
    pub is_real: Value<'g>,
}

/// How one stage chooses its examples.
pub struct Sampling {
    /// The IoU from which a box is positive, and that below which it is negative.
    pub thresholds: [f32; 2],
    /// Whether the boxes that overlap an object most are positive at any IoU.
    pub takes_best: bool,
    pub count: usize,
    pub positive_fraction: f64,
    pub coder: Coder,
}

/// Each is `[images, count, ..]`. Positives come first, and then negatives.
pub struct Sampled<'g> {
    /// Among the candidates.
    pub indices: Value<'g>,
    pub boxes: Value<'g>,
    /// 0 where an image had too few candidates.
    pub is_taken: Value<'g>,
    pub is_positive: Value<'g>,
    /// The class of a positive's object, and the regression to it.
    pub labels: Value<'g>,
    pub deltas: Value<'g>,
}

impl<'g> Objects<'g> {
    pub fn of(graph: &'g Graph) -> Result<Self> {
        // A micro-batch may have no object at all, and a maximum needs one.
        let lacking = usize::from(graph.input(LABELS)?.size(1)? == 0);
        let padded = |name, fill| graph.input(name)?.pad(1, 0, lacking, fill);
        let (boxes, labels) = (padded(BOXES, 0.0)?, padded(LABELS, -1.0)?);
        let mut is_real = (labels.ge(0)? * boxes::shorter_side(boxes)?.gt(0.0))?;
        if graph.has_input(CROWDS) {
            is_real = (is_real * padded(CROWDS, 0.0)?.eq(0))?;
        }
        Ok(Self { boxes, labels, is_real })
    }

    fn slice(self, range: Range<usize>) -> Result<Self> {
        let [boxes, labels, is_real] =
            [self.boxes, self.labels, self.is_real].map(|it| it.slice(1, range.clone()));
        Ok(Self { boxes: boxes?, labels: labels?, is_real: is_real? })
    }

    /// `[images, objects, candidates]`, and 0 for what is no object.
    fn overlaps(self, candidates: Value<'g>) -> Result<Value<'g>> {
        let overlaps = boxes::iou(self.boxes.unsqueeze(2)?, candidates.unsqueeze(1)?)?;
        self.is_real.unsqueeze(2)?.select(overlaps, 0.0)
    }
}

impl Sampling {
    /// The masks of the positive candidates, and of the negative ones.
    fn label<'g>(&self, candidates: Value<'g>, objects: Objects<'g>) -> Result<[Value<'g>; 2]> {
        let (graph, count) = (candidates.graph(), objects.labels.size(1)?);
        let (mut best, mut is_positive) = (graph.scalar(0f32)?, graph.scalar(0u8)?);
        for start in (0..count).step_by(AT_ONCE) {
            let overlaps =
                objects.slice(start..count.min(start + AT_ONCE))?.overlaps(candidates)?;
            best = best.maximum(overlaps.max(&[1]))?;
            if self.takes_best {
                let tops = overlaps.max(&[2])?.maximum(f32::MIN_POSITIVE)?.unsqueeze(2)?;
                is_positive = is_positive.maximum((overlaps - tops)?.max(&[1])?.ge(0.0))?;
            }
        }
        let [high, low] = self.thresholds;
        let is_positive = is_positive.maximum(best.ge(high.max(f32::MIN_POSITIVE)))?;
        Ok([is_positive, (best.lt(low)? * is_positive.eq(0))?])
    }

    /// Of candidates `[images, count, 4]`, those in the mask may be taken.
    pub fn sample<'g>(
        &self,
        candidates: Value<'g>,
        mask: Value<'g>,
        objects: Objects<'g>,
    ) -> Result<Sampled<'g>> {
        let (graph, [is_positive, is_negative]) = (mask.graph(), self.label(candidates, objects)?);
        let (draws, count) =
            (graph.uniform(&is_positive.shape())?, self.count.min(candidates.size(1)?));
        let draw = |among: Value<'g>, most: usize| {
            (among * mask)?.select(draws, -1.0)?.top_k(1, most.min(count))
        };
        let positives = draw(is_positive, (self.count as f64 * self.positive_fraction) as usize)?;
        let negatives = draw(is_negative, count)?;
        // A stable sort closes the gap between them, so negatives fill what positives leave.
        let is_drawn = graph.concat(&[positives.0, negatives.0], 1)?.ge(0.0)?;
        let (is_taken, places) = is_drawn.float()?.top_k(1, count)?;
        let indices = graph.concat(&[positives.1, negatives.1], 1)?.gather(1, places)?;

        let (is_taken, boxes) = (is_taken.gt(0.0)?, boxes::pick(candidates, indices)?);
        let is_positive = (is_taken * places.lt(positives.1.size(1)? as i64))?;
        let matches = objects.overlaps(boxes)?.argmax(1)?;
        let deltas = self.coder.encode(boxes::pick(objects.boxes, matches)?, boxes)?;
        Ok(Sampled {
            indices,
            boxes,
            is_taken,
            is_positive,
            labels: objects.labels.gather(1, matches)?,
            deltas: is_positive.unsqueeze(2)?.select(deltas, 0.0)?,
        })
    }
}
