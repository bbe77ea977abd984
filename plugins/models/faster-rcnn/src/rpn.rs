//! The region proposal network: a score and a regression for each anchor of each level.

use trainer_sdk::prelude::*;

use crate::backbone::conv;
use crate::boxes::{self, Coder};
use crate::config::Config;
use crate::targets::{Objects, Sampling};

const CODER: Coder = Coder { shift: 1.0, growth: 1.0 };
/// In pixels.
const SHORTEST_SIDE: f32 = 1e-3;

/// Each is `[images, anchors, ..]`.
struct Level<'g> {
    anchors: Value<'g>,
    logits: Value<'g>,
    deltas: Value<'g>,
}

pub struct Rpn<'g> {
    config: &'g Config,
    levels: Vec<Level<'g>>,
}

/// Boxes `[images, count, 4]`, the best first, and the mask of those that an image has.
#[derive(Clone, Copy)]
pub struct Proposals<'g> {
    pub boxes: Value<'g>,
    pub mask: Value<'g>,
}

impl<'g> Rpn<'g> {
    pub fn new(config: &'g Config, images: Value<'g>, maps: &[Value<'g>]) -> Result<Self> {
        let (each, init) = (config.aspect_ratios.len(), || Init::Normal((0.0, 0.01)));
        let level = |(&map, size): (&Value<'g>, f32)| {
            let names = ("rpn.head.conv.0.0", Some("rpn.head.conv"));
            let x = conv(map, names, [config.channels, 3], init())?.relu()?;
            let shape = [x.size(0)?, x.size(2)? * x.size(3)? * each, 4];
            let head = |name, width| {
                conv(x, (name, None), [each * width, 1], init())?.permute(&[0, 2, 3, 1])
            };
            Ok(Level {
                anchors: anchors(config, size, images, map)?.broadcast(&shape)?,
                logits: head("rpn.head.cls_logits", 1)?.reshape(&shape[..2])?,
                deltas: head("rpn.head.bbox_pred", 4)?.reshape(&shape)?,
            })
        };
        let levels = maps.iter().zip(config.anchor_sizes).map(level).collect::<Result<_>>()?;
        Ok(Self { config, levels })
    }

    /// From each level's best `before` anchors, the best `after` that NMS leaves.
    pub fn propose(&self, sizes: Value<'g>, [before, after]: [usize; 2]) -> Result<Proposals<'g>> {
        let (graph, mut all_boxes, mut all_scores) = (sizes.graph(), Vec::new(), Vec::new());
        for &Level { anchors, logits, deltas } in &self.levels {
            let (logits, best) = logits.stop_gradient()?.top_k(1, before.min(logits.size(1)?))?;
            let deltas = boxes::pick(deltas.stop_gradient()?, best)?;
            let boxes = boxes::clip(CODER.decode(deltas, boxes::pick(anchors, best)?)?, sizes)?;
            let is_large = boxes::shorter_side(boxes)?.ge(SHORTEST_SIDE)?;
            let is_kept = boxes.nms(is_large, self.config.rpn_nms_thresh)?;
            all_boxes.push(boxes);
            all_scores.push(is_kept.select(logits, f32::NEG_INFINITY)?);
        }
        let scores = graph.concat(&all_scores, 1)?;
        let (scores, best) = scores.top_k(1, after.min(scores.size(1)?))?;
        let boxes = boxes::pick(graph.concat(&all_boxes, 1)?, best)?;
        Ok(Proposals { boxes, mask: scores.gt(f32::NEG_INFINITY)? })
    }

    /// Gives the loss its sampled anchors.
    pub fn output_samples(&self, objects: Objects<'g>) -> Result<()> {
        let (config, graph) = (self.config, objects.boxes.graph());
        let joined = |part: fn(&Level<'g>) -> Value<'g>| {
            graph.concat(&Vec::from_iter(self.levels.iter().map(part)), 1)
        };
        let sampling = Sampling {
            thresholds: [config.rpn_fg_iou_thresh, config.rpn_bg_iou_thresh],
            takes_best: true,
            count: config.rpn_batch_size_per_image,
            positive_fraction: config.rpn_positive_fraction,
            coder: CODER,
        };
        let sampled = sampling.sample(joined(|it| it.anchors)?, graph.scalar(1u8)?, objects)?;
        let labels = sampled.is_positive.cast(DType::Int64)?;
        graph.output("rpn.anchors", sampled.indices)?;
        graph.output("rpn.logits", joined(|it| it.logits)?.gather(1, sampled.indices)?)?;
        graph.output("rpn.labels", sampled.is_taken.select(labels, Field::NO_CLASS)?)?;
        graph.output("rpn.deltas", boxes::pick(joined(|it| it.deltas)?, sampled.indices)?)?;
        graph.output("rpn.targets", sampled.deltas)
    }
}

/// `[rows × columns × ratios, 4]`, for a map of these images.
fn anchors<'g>(config: &Config, size: f32, images: Value<'g>, map: Value<'g>) -> Result<Value<'g>> {
    let graph = map.graph();
    let shifts = |axis, direction: [f32; 4]| {
        let (count, stride) = (map.size(axis)?, images.size(axis)? / map.size(axis)?);
        let shifts = (0..count).flat_map(|at| direction.map(|it| it * (at * stride) as f32));
        graph.constant(Tensor::new([count, 1, 4], shifts.collect())?)
    };
    let centred = config.half_sides(size).flat_map(|[across, down]| [-across, -down, across, down]);
    let centred =
        graph.constant(Tensor::new([config.aspect_ratios.len(), 4], centred.collect())?)?;
    let rows = shifts(2, [0.0, 1.0, 0.0, 1.0])?.unsqueeze(1)?;
    let all = ((rows + shifts(3, [1.0, 0.0, 1.0, 0.0]))? + centred)?;
    all.reshape(&[all.count() / 4, 4])
}
