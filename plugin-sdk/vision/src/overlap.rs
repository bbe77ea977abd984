//! How well two boxes agree. Each is left, top, right and bottom.

/// Keeps the ratios of boxes without area finite.
const TINY: f64 = 1e-7;

/// Intersection over union.
pub fn iou(one: [f64; 4], other: [f64; 4]) -> f64 {
    let area = |[left, top, right, bottom]: [f64; 4]| (right - left) * (bottom - top);
    let [width, height] =
        [0, 1].map(|axis| one[axis + 2].min(other[axis + 2]) - one[axis].max(other[axis]));
    let shared = width.max(0.0) * height.max(0.0);
    if shared > 0.0 { shared / (area(one) + area(other) - shared) } else { 0.0 }
}

/// `1 - GIoU`, and its gradient with respect to the predicted corners.
pub fn giou_loss(predicted: [f32; 4], truth: [f32; 4]) -> (f64, [f64; 4]) {
    let [predicted, truth] = [predicted, truth].map(|corners| corners.map(f64::from));
    let spans = |low: fn(f64, f64) -> f64, high: fn(f64, f64) -> f64| {
        [0, 1].map(|axis| {
            (high(predicted[axis + 2], truth[axis + 2]) - low(predicted[axis], truth[axis]))
                .max(0.0)
        })
    };
    let (own, shared, enclosing) =
        (spans(|own, _| own, |own, _| own), spans(f64::max, f64::min), spans(f64::min, f64::max));
    let (overlap, whole) = (shared[0] * shared[1], enclosing[0] * enclosing[1] + TINY);
    let union = own[0] * own[1] + (truth[2] - truth[0]) * (truth[3] - truth[1]) - overlap + TINY;
    let gradients = [0, 1, 2, 3].map(|at| {
        let (outward, across) = (if at < 2 { -1.0 } else { 1.0 }, 1 - at % 2);
        let is_inner = outward * (predicted[at] - truth[at]) < 0.0;
        let of_overlap = if is_inner && overlap > 0.0 { shared[across] } else { 0.0 };
        let (of_union, of_whole) =
            (own[across] - of_overlap, if is_inner { 0.0 } else { enclosing[across] });
        -outward
            * ((of_overlap - overlap * of_union / union) / union
                + (of_union - union * of_whole / whole) / whole)
    });
    (2.0 - overlap / union - union / whole, gradients)
}
