//! The keys, which have the names and defaults of torchvision's arguments.

use trainer_sdk::prelude::*;
use trainer_vision::networks::{self, ResNet};

/// The pyramid's levels, of strides 4 to 64.
pub const LEVELS: usize = 5;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    /// The layers of the ResNet: 18, 34, 50, 101 or 152.
    pub depth: ResNet,
    /// Whether its batch norms are fixed, as `FrozenBatchNorm2d` is. With `weights` the default is
    /// true.
    // As torchvision does for a trained model, whose batches are too small for statistics.
    #[schemars(extend("default_with_weights" = true))]
    pub frozen_norm: bool,
    /// The epsilon of those frozen norms. torchvision sets 0 for its COCO weights.
    pub frozen_norm_eps: f32,
    /// How many of its five stages are trained, from the last. By default 3 with `frozen_norm`, and
    /// otherwise all.
    pub trainable_backbone_layers: Option<usize>,
    /// The channels of the feature pyramid.
    pub channels: usize,
    /// The width of the box head's two layers.
    pub representation_size: usize,
    /// The side of the anchors on each of the five levels, in pixels.
    pub anchor_sizes: [f32; LEVELS],
    /// The heights of anchors over their widths.
    pub aspect_ratios: Vec<f32>,
    /// The best anchors of each level that go to NMS, for the losses.
    pub rpn_pre_nms_top_n_train: usize,
    /// The same, for detections.
    pub rpn_pre_nms_top_n_test: usize,
    /// The proposals of an image that are kept after NMS, for the losses.
    pub rpn_post_nms_top_n_train: usize,
    /// The same, for detections.
    pub rpn_post_nms_top_n_test: usize,
    /// The IoU threshold of NMS among a level's proposals.
    pub rpn_nms_thresh: f32,
    /// From this IoU with an object, an anchor is positive. So are each object's best.
    pub rpn_fg_iou_thresh: f32,
    /// Below this IoU with every object, an anchor is negative.
    pub rpn_bg_iou_thresh: f32,
    /// The anchors of an image that are sampled for the losses.
    pub rpn_batch_size_per_image: usize,
    /// The largest share of those that is positive.
    pub rpn_positive_fraction: f64,
    /// From this IoU with an object, a proposal is positive.
    pub box_fg_iou_thresh: f32,
    /// Below this IoU with every object, a proposal is background.
    pub box_bg_iou_thresh: f32,
    /// The proposals of an image that are sampled for the losses.
    pub box_batch_size_per_image: usize,
    /// The largest share of those that is positive.
    pub box_positive_fraction: f64,
    /// A detection's score must be above this.
    pub box_score_thresh: f32,
    /// The IoU threshold of NMS among a class's detections.
    pub box_nms_thresh: f32,
    /// The best detections of an image that are given.
    pub box_detections_per_img: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            depth: ResNet::FIFTY,
            frozen_norm: false,
            frozen_norm_eps: 1e-5,
            trainable_backbone_layers: None,
            channels: 256,
            representation_size: 1024,
            anchor_sizes: [32.0, 64.0, 128.0, 256.0, 512.0],
            aspect_ratios: vec![0.5, 1.0, 2.0],
            rpn_pre_nms_top_n_train: 2000,
            rpn_pre_nms_top_n_test: 1000,
            rpn_post_nms_top_n_train: 2000,
            rpn_post_nms_top_n_test: 1000,
            rpn_nms_thresh: 0.7,
            rpn_fg_iou_thresh: 0.7,
            rpn_bg_iou_thresh: 0.3,
            rpn_batch_size_per_image: 256,
            rpn_positive_fraction: 0.5,
            box_fg_iou_thresh: 0.5,
            box_bg_iou_thresh: 0.5,
            box_batch_size_per_image: 512,
            box_positive_fraction: 0.25,
            box_score_thresh: 0.05,
            box_nms_thresh: 0.5,
            box_detections_per_img: 100,
        }
    }
}

/// Pairs each field with its key.
macro_rules! keyed {
    ($config:ident: $($field:ident),*) => { [$((stringify!($field), $config.$field)),*] };
}

impl Config {
    pub fn check(&self) -> Result<()> {
        for (key, size) in keyed!(self: channels, representation_size, rpn_pre_nms_top_n_train,
            rpn_pre_nms_top_n_test, rpn_post_nms_top_n_train, rpn_post_nms_top_n_test,
            rpn_batch_size_per_image, box_batch_size_per_image, box_detections_per_img)
        {
            networks::check_sizes(key, &[size])?;
        }
        let thresholds = keyed!(self: frozen_norm_eps, rpn_nms_thresh, rpn_fg_iou_thresh,
            rpn_bg_iou_thresh, box_fg_iou_thresh, box_bg_iou_thresh, box_score_thresh, box_nms_thresh);
        let fractions = keyed!(self: rpn_positive_fraction, box_positive_fraction);
        for (key, share) in
            thresholds.into_iter().chain(fractions.map(|(key, it)| (key, it as f32)))
        {
            ensure!((0.0..=1.0).contains(&share), key = key, "{share} is not in [0, 1]");
        }
        for [(key, low), (other, high)] in [
            keyed!(self: rpn_bg_iou_thresh, rpn_fg_iou_thresh),
            keyed!(self: box_bg_iou_thresh, box_fg_iou_thresh),
        ] {
            ensure!(low <= high, key = key, "it is above `{other}`");
        }
        for (key, sizes) in
            [("anchor_sizes", &self.anchor_sizes[..]), ("aspect_ratios", &self.aspect_ratios)]
        {
            let are_sizes = !sizes.is_empty() && sizes.iter().all(|&it| it > 0.0 && it.is_finite());
            ensure!(are_sizes, key = key, "it needs numbers above 0");
        }
        let is_flat = |size| self.half_sides(size).flatten().any(|half| half == 0.0);
        ensure!(
            !self.anchor_sizes.into_iter().any(is_flat),
            key = "anchor_sizes",
            "with these `aspect_ratios`, an anchor has no area"
        );
        ensure!(
            self.trained_stages() <= ResNet::STAGES,
            key = "trainable_backbone_layers",
            "it must be 0 to {}",
            ResNet::STAGES
        );
        Ok(())
    }

    pub fn trained_stages(&self) -> usize {
        self.trainable_backbone_layers.unwrap_or(if self.frozen_norm { 3 } else { ResNet::STAGES })
    }

    /// Half the width and height of each anchor of a size, in whole pixels.
    pub fn half_sides(&self, size: f32) -> impl Iterator<Item = [f32; 2]> {
        self.aspect_ratios.iter().map(move |ratio| {
            [1.0 / ratio.sqrt(), ratio.sqrt()].map(|side| (side * size / 2.0).round_ties_even())
        })
    }
}
