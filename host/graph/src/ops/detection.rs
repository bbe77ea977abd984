//! RoIAlign and non-maximum suppression.

use crate::ElementType::{Float32, Uint8};
use crate::autodiff::Lowered;
use crate::strided::{CHANNELS_LAST, Strided, row_major};
use crate::tape::Tensor;
use crate::{Kernel, Regions, Suppression};

/// Of `[images, boxes, channels, rows, columns]`.
const BOXES_CHANNELS_LAST: [usize; 5] = [0, 1, 3, 4, 2];

pub(super) fn roi_align<'t>(
    inputs: &[Tensor<'t>],
    (scale, sampling_ratio, aligned): (f32, usize, bool),
    shape: &[usize],
) -> Lowered<'t> {
    let (tape, x) = (inputs[0].tape, inputs[0].dense(&CHANNELS_LAST));
    let boxes = inputs[1].stored(&row_major(3), Float32);
    let all = || tape.scalar(Uint8, 1.0).broadcast(&shape[..2]);
    let mask = inputs.get(2).copied().unwrap_or_else(all).contiguous();
    let regions = Regions {
        batch: shape[0],
        channels: shape[2],
        image: [x.size(2), x.size(3)],
        boxes: shape[1],
        size: [shape[3], shape[4]],
        scale: scale.into(),
        sampling_ratio,
        aligned,
    };
    let layout = Strided::dense(shape, &BOXES_CHANNELS_LAST);
    let y = tape.run_into(Kernel::RoiAlign(regions), &[x, boxes, mask], x.element(), layout);
    Lowered::new(y, move |dy, inputs| {
        let operands = [dy.stored(&BOXES_CHANNELS_LAST, x.element()), boxes, mask];
        let kernel = Kernel::RoiAlignGradient(regions);
        inputs.add(0, tape.run_into(kernel, &operands, x.element(), x.layout));
    })
}

pub(super) fn nms<'t>(boxes: Tensor<'t>, mask: Tensor<'t>, threshold: f32) -> Lowered<'t> {
    let (boxes, mask) = (boxes.stored(&row_major(boxes.rank()), Float32), mask.contiguous());
    let lines = mask.lines(&row_major(mask.rank()), mask.rank() - 1);
    let suppression =
        Suppression { rows: lines.outer, boxes: lines.length, threshold: threshold.into() };
    let kept = mask.tape.run_into(Kernel::Nms(suppression), &[boxes, mask], Uint8, mask.layout);
    Lowered::without_gradient(kept)
}
