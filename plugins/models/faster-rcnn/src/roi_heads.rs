//! The second stage: a class and a regression for each proposal. Class 0 is the background.

use trainer_sdk::graph::RoiAlign;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::{FOUND_BOXES, FOUND_LABELS, FOUND_SCORES};

use crate::boxes::{self, Coder};
use crate::config::Config;
use crate::rpn::Proposals;
use crate::targets::{Objects, Sampling};

const CODER: Coder = Coder { shift: 10.0, growth: 5.0 };
/// In pixels.
const SHORTEST_SIDE: f32 = 1e-2;
/// A box of this side is pooled from the third level, and one of twice that from the next.
const CANONICAL_SIDE: f32 = 224.0;

pub struct RoiHeads<'g> {
    pub config: &'g Config,
    /// With the background.
    pub classes: usize,
    /// Of strides 4 to 32.
    pub maps: &'g [Value<'g>],
}

impl<'g> RoiHeads<'g> {
    /// Each box from the level that suits its size.
    fn pool(&self, Proposals { boxes, mask }: Proposals<'g>) -> Result<Value<'g>> {
        let octaves = ((boxes::area(boxes)?.sqrt()? / CANONICAL_SIDE)?.log()? / 2f32.ln())?;
        let levels =
            ((octaves + 2.0)? + 1e-6)?.floor()?.relu()?.minimum(self.maps.len() as f32 - 1.0)?;
        let mut pooled = self.maps.iter().zip(0..).map(|(map, level)| {
            let scale = 1.0 / (4 << level) as f32;
            let how = RoiAlign { size: [7, 7], scale, sampling_ratio: 2, aligned: false };
            map.roi_align(boxes, Some((mask * levels.eq(level))?), how)
        });
        let first = pooled.next().expect("a pyramid has levels")?;
        pooled.try_fold(first, |sum, part| sum + part)
    }

    /// Logits `[images, count, classes]`, and regressions `[images, count, classes, 4]`.
    fn predict(&self, proposals: Proposals<'g>) -> Result<[Value<'g>; 2]> {
        let (pooled, leading) = (self.pool(proposals)?, proposals.mask.shape());
        let features = pooled.count() / proposals.mask.count();
        let mut x = pooled.reshape(&[leading[0], leading[1], features])?;
        for name in ["roi_heads.box_head.fc6", "roi_heads.box_head.fc7"] {
            x = nn::linear(x, name, self.config.representation_size)?.relu()?;
        }
        let logits = nn::linear(x, "roi_heads.box_predictor.cls_score", self.classes)?;
        let deltas = nn::linear(x, "roi_heads.box_predictor.bbox_pred", 4 * self.classes)?;
        Ok([logits, deltas.reshape(&[leading[0], leading[1], self.classes, 4])?])
    }

    /// Gives the loss its sampled proposals. The objects' own boxes are candidates too.
    pub fn output_samples(&self, proposals: Proposals<'g>, objects: Objects<'g>) -> Result<()> {
        let (config, graph) = (self.config, objects.boxes.graph());
        let sampling = Sampling {
            thresholds: [config.box_fg_iou_thresh, config.box_bg_iou_thresh],
            takes_best: false,
            count: config.box_batch_size_per_image,
            positive_fraction: config.box_positive_fraction,
            coder: CODER,
        };
        let sampled = sampling.sample(
            graph.concat(&[proposals.boxes, objects.boxes], 1)?,
            graph.concat(&[proposals.mask, objects.is_real], 1)?,
            objects,
        )?;
        let [logits, deltas] =
            self.predict(Proposals { boxes: sampled.boxes, mask: sampled.is_taken })?;
        let labels = sampled.is_positive.select((sampled.labels + 1)?, 0)?;
        graph.output("roi.proposals", sampled.boxes)?;
        graph.output("roi.logits", logits)?;
        graph.output("roi.labels", sampled.is_taken.select(labels, Field::NO_CLASS)?)?;
        graph.output("roi.deltas", boxes::pick(deltas, labels.unsqueeze(2)?)?.squeeze(2)?)?;
        graph.output("roi.targets", sampled.deltas)
    }

    pub fn output_detections(&self, proposals: Proposals<'g>, sizes: Value<'g>) -> Result<()> {
        let (config, graph, [logits, deltas]) =
            (self.config, sizes.graph(), self.predict(proposals)?);
        // These are `[images, classes, count, ..]`, so that each class has an NMS of its own.
        let by_class = |x: Value<'g>| x.slice(2, 1..self.classes)?.transpose(1, 2);
        let scores = proposals.mask.unsqueeze(1)?.select(by_class(logits.softmax(2)?)?, 0.0)?;
        let boxes = CODER.decode(by_class(deltas)?, proposals.boxes.unsqueeze(1)?)?;
        let (scores, order) = scores.sort(2, true)?;
        let boxes = boxes::clip(boxes::pick(boxes, order)?, sizes)?;
        let is_large = boxes::shorter_side(boxes)?.ge(SHORTEST_SIDE)?;
        let is_kept =
            boxes.nms((is_large * scores.gt(config.box_score_thresh))?, config.box_nms_thresh)?;

        let labels = Tensor::new([self.classes - 1, 1], (0..self.classes as i64 - 1).collect())?;
        let labels = graph.constant(labels)?.broadcast(&scores.shape())?.flatten()?;
        let scores = is_kept.select(scores, 0.0)?.flatten()?;
        let boxes = boxes.reshape(&[scores.shape(), vec![4]].concat())?;
        let (scores, best) = scores.top_k(1, config.box_detections_per_img.min(scores.size(1)?))?;
        let is_found = scores.gt(0.0)?;
        graph
            .output(FOUND_BOXES, is_found.unsqueeze(2)?.select(boxes::pick(boxes, best)?, 0.0)?)?;
        graph.output(FOUND_LABELS, is_found.select(labels.gather(1, best)?, Field::NO_CLASS)?)?;
        graph.output(FOUND_SCORES, scores)
    }
}
