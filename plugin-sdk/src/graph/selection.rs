//! Sorting, and the operations of detectors. No shape depends on a value: where torchvision gives
//! fewer rows, these give a mask.

use trainer_core::op::Op;

use super::Value;
use crate::Result;

/// The arguments of torchvision's `roi_align`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoiAlign {
    /// The rows and columns of bins.
    pub size: [usize; 2],
    /// What a box is multiplied by, to be in the feature map's pixels.
    pub scale: f32,
    /// The points along each side of a bin. With 0, it is one for each pixel.
    pub sampling_ratio: usize,
    /// Whether a pixel's centre is at a half, and not at a whole number.
    pub aligned: bool,
}

impl Value<'_> {
    /// The `count` largest values along an axis in falling order, and their int64 indices. Equal
    /// values keep their order.
    pub fn top_k(self, axis: isize, count: usize) -> Result<(Self, Self)> {
        self.ranked(axis, count, true)
    }

    /// A stable sort along an axis: the values, and their int64 indices.
    pub fn sort(self, axis: isize, descending: bool) -> Result<(Self, Self)> {
        self.ranked(axis, self.size(axis)?, descending)
    }

    /// Non-maximum suppression of these boxes `[.., k, 4]`, the best first. Of those in the uint8
    /// mask `[.., k]`, it gives the mask of the ones that are kept.
    pub fn nms(self, mask: Self, threshold: f32) -> Result<Self> {
        self.graph.apply(Op::Nms { threshold }, &[self, mask])
    }

    /// Pools these maps `[n, c, h, w]` within boxes `[n, k, 4]`, to `[n, k, c, rows, columns]`.
    /// Where a uint8 mask `[n, k]` is 0, a box gives zeros and costs nothing.
    pub fn roi_align(self, boxes: Self, mask: Option<Self>, how: RoiAlign) -> Result<Self> {
        let RoiAlign { size, scale, sampling_ratio, aligned } = how;
        let op = Op::RoiAlign { size, scale, sampling_ratio, aligned };
        self.graph.apply(op, &[&[self, boxes], mask.as_slice()].concat())
    }

    fn ranked(self, axis: isize, count: usize, largest: bool) -> Result<(Self, Self)> {
        let indices = self.apply(Op::TopK { axis: self.axis(axis)?, count, largest })?;
        Ok((self.gather(axis, indices)?, indices))
    }
}
