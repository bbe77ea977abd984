//! Faster R-CNN on a ResNet with a feature pyramid, with the names and results of torchvision's.
//!
//! Where torchvision's counts depend on values, here a mask marks the rows in use. Each capacity
//! is a bound that the model has anyway, such as `rpn_post_nms_top_n_train`, so none can overflow.

mod backbone;
mod boxes;
mod config;
mod loss;
mod roi_heads;
mod rpn;
mod targets;

use trainer_sdk::prelude::*;
use trainer_vision::networks;

use crate::config::{Config, LEVELS};
use crate::roi_heads::RoiHeads;
use crate::rpn::Rpn;
use crate::targets::Objects;

struct FasterRcnn {
    config: Config,
    classes: usize,
}

impl Model for FasterRcnn {
    type Config = Config;

    // The losses' examples are drawn by the targets, and the backbone sees an image's padding.
    const DEPENDS_ON: &[Dependence] =
        &[Dependence::Randomness, Dependence::Target, Dependence::Padding];

    fn open(config: Config, data: &Description) -> Result<Self> {
        networks::check_input(data)?;
        config.check()?;
        Ok(Self { config, classes: trainer_vision::boxes::classes(data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (config, mut images) = (&self.config, graph.input("input")?.float()?);
        let sizes = sizes(images)?;
        for axis in [2, 3] {
            let side = images.size(axis)?;
            images = images.pad(axis, 0, side.next_multiple_of(backbone::STRIDE) - side, 0.0)?;
        }
        let maps = backbone::pyramid(config, images)?;
        let rpn = Rpn::new(config, images, &maps)?;
        let heads = RoiHeads { config, classes: self.classes + 1, maps: &maps[..LEVELS - 1] };

        if graph.mode() != Mode::Train {
            let counts = [config.rpn_pre_nms_top_n_test, config.rpn_post_nms_top_n_test];
            heads.output_detections(rpn.propose(sizes, counts)?, sizes)?;
        }
        if graph.mode() != Mode::Predict {
            let counts = [config.rpn_pre_nms_top_n_train, config.rpn_post_nms_top_n_train];
            let objects = Objects::of(graph)?;
            rpn.output_samples(objects)?;
            heads.output_samples(rpn.propose(sizes, counts)?, objects)?;
        }
        Ok(())
    }
}

model!(FasterRcnn);

/// Each image's width and height before any padding, as `[images, 2]`.
fn sizes(images: Value<'_>) -> Result<Value<'_>> {
    let graph = images.graph();
    if graph.has_input("input.lengths") {
        return graph.input("input.lengths")?.float()?.strided(1, 2, 2, -1);
    }
    let size = Tensor::vector(vec![images.size(3)? as f32, images.size(2)? as f32]);
    graph.constant(size)?.broadcast(&[images.size(0)?, 2])
}
