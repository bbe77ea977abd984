//! The fields that describe the objects in `input`, and how they follow it through a transform.

use trainer_sdk::prelude::*;

/// Float32 `[objects, 4]`: left, top, right and bottom, in pixels.
pub const BOXES: &str = "boxes";
/// Int64 `[objects]`: classes, or [`Field::NO_CLASS`] where a sampler hides one.
pub const LABELS: &str = "labels";
/// Uint8 `[objects]`: whether a box holds a crowd, and not one object.
pub const CROWDS: &str = "crowds";
/// Int64 `[objects]`, padded with -1: each object's place among the original image's, which it keeps
/// when a crop drops others. A crowd has -1.
pub const OBJECT_IDS: &str = "object_ids";
/// Float32 `[objects, classes]`, from a loss that knows hidden labels: the logits that it holds each
/// object to, for a sampler.
pub const OBJECT_LOGITS: &str = "object_logits";
/// Float32 `[objects, 7]`, padded with -1: the objects of the original image, which no transform
/// touches. Each has its box's four sides, its class, whether it is a crowd, and its area.
pub const TRUTHS: &str = "truths";
/// Float32 `[4]`: the [`Move`] from the original image to the present one. It is NaN after a
/// rotation or a shear.
pub const FRAME: &str = "frame";

/// Float32 `[detections, 4]`, from a model that does its own NMS: its boxes, the best first.
pub const FOUND_BOXES: &str = "detections.boxes";
/// Int64 `[detections]`: their classes, and [`Field::NO_CLASS`] after an image's last.
pub const FOUND_LABELS: &str = "detections.labels";
/// Float32 `[detections]`: their probabilities.
pub const FOUND_SCORES: &str = "detections.scores";

/// The number of classes that objects have.
pub fn classes(data: &Description) -> Result<usize> {
    let classes = data.field(LABELS).map_or(0, |labels| labels.classes.len());
    ensure!(
        classes > 0,
        "the samples have no `boxes` and `labels`, as the coco and frames datasets give them"
    );
    Ok(classes)
}

/// A coordinate becomes `scale * it + shift`. Pairs are `[x, y]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub scale: [f32; 2],
    pub shift: [f32; 2],
    /// The width and height of a cropped image. Boxes are cut to it, and dropped if nothing is
    /// left.
    pub bounds: Option<[f32; 2]>,
}

impl Move {
    pub const NONE: Self = Self { scale: [1.0; 2], shift: [0.0; 2], bounds: None };

    /// Sizes are `[height, width]`.
    pub fn resize(from: [usize; 2], to: [usize; 2]) -> Self {
        Self { scale: [1, 0].map(|axis| to[axis] as f32 / from[axis] as f32), ..Self::NONE }
    }

    /// To a window of `[height, width]` whose corner is at `[top, left]`.
    pub fn crop(corner: [isize; 2], size: [usize; 2]) -> Self {
        let (shift, bounds) =
            ([1, 0].map(|axis| -corner[axis] as f32), [1, 0].map(|axis| size[axis] as f32));
        Self { shift, bounds: Some(bounds), ..Self::NONE }
    }

    /// This move, and after it a `next` one that neither crops nor mirrors.
    #[must_use]
    pub fn then(self, next: Self) -> Self {
        let moved =
            |pair: [f32; 2]| [0, 1].map(|axis| next.scale[axis] * pair[axis] + next.shift[axis]);
        let scale = [0, 1].map(|axis| next.scale[axis] * self.scale[axis]);
        Self { scale, shift: moved(self.shift), bounds: self.bounds.map(moved) }
    }

    pub fn to_tensor(self) -> Tensor {
        Tensor::vector([self.scale, self.shift].concat())
    }

    /// From the values of a [`FRAME`].
    pub fn from_frame(frame: &[f32]) -> Result<Self> {
        let &[across, down, left, top] = frame else {
            bail!("`{FRAME}` has {} values, not 4", frame.len())
        };
        Ok(Self { scale: [across, down], shift: [left, top], bounds: None })
    }

    /// That of a micro-batch's sample, by which a metric finds boxes in the original image.
    pub fn of(batch: &Batch, sample: usize) -> Result<Self> {
        let frame = row(batch, FRAME, sample).map_or(Ok(Self::NONE), Self::from_frame)?;
        ensure!(
            !frame.scale[0].is_nan(),
            "a rotated or sheared image cannot be scored against its original"
        );
        Ok(frame)
    }

    /// Where a box was before the move.
    pub fn undo(self, corners: [f32; 4]) -> [f64; 4] {
        let back = |at: usize| {
            (f64::from(corners[at]) - f64::from(self.shift[at % 2])) / f64::from(self.scale[at % 2])
        };
        let [x, y, other_x, other_y] = [0, 1, 2, 3].map(back);
        [x.min(other_x), y.min(other_y), x.max(other_x), y.max(other_y)]
    }

    fn moved(self, corners: [f32; 4]) -> [f32; 4] {
        let [x, y, other_x, other_y] = [0, 1, 2, 3].map(|at| {
            let moved = self.scale[at % 2] * corners[at] + self.shift[at % 2];
            self.bounds.map_or(moved, |bounds| moved.clamp(0.0, bounds[at % 2]))
        });
        [x.min(other_x), y.min(other_y), x.max(other_x), y.max(other_y)]
    }

    /// Moves a sample's frame and boxes, if it has them.
    pub fn apply(self, sample: &mut Sample) -> Result<()> {
        if let Ok(frame) = sample.tensor_mut(FRAME) {
            *frame = Self::from_frame(frame.values()?)?.then(self).to_tensor();
        }
        move_boxes(sample, |corners| self.moved(corners), self.bounds.is_some())
    }
}

/// If they may be `cut`, those of which nothing is left go, with their labels.
pub(crate) fn move_boxes(
    sample: &mut Sample,
    moved: impl Fn([f32; 4]) -> [f32; 4],
    cut: bool,
) -> Result<()> {
    let Ok(boxes) = sample.tensor_mut(BOXES) else { return Ok(()) };
    ensure!(matches!(boxes.shape[..], [_, 4]), "`{BOXES}` is {:?}, not [objects, 4]", boxes.shape);
    let boxes = boxes.values_mut::<f32>()?.as_chunks_mut().0;
    boxes.iter_mut().for_each(|corners| *corners = moved(*corners));
    let is_left = |[left, top, right, bottom]: &[f32; 4]| !cut || left < right && top < bottom;
    let kept: Vec<_> = boxes.iter().map(is_left).collect();
    for name in [BOXES, LABELS, CROWDS, OBJECT_IDS] {
        if let Ok(tensor) = sample.tensor_mut(name) {
            ensure!(tensor.shape.first() == Some(&kept.len()), "`{name}` has no row for each box");
            keep_rows(tensor, &kept);
        }
    }
    Ok(())
}

fn keep_rows(tensor: &mut Tensor, kept: &[bool]) {
    let each: usize = tensor.shape[1..].iter().product();
    let mut verdicts = kept.iter().flat_map(|&it| std::iter::repeat_n(it, each));
    with_elements!(&mut tensor.elements, all => all.retain(|_| verdicts.next() == Some(true)));
    tensor.shape[0] = kept.iter().filter(|&&it| it).count();
}

/// One object of a sample in a micro-batch.
#[derive(Clone, Copy)]
pub struct Object {
    pub corners: [f32; 4],
    pub class: usize,
    pub is_crowd: bool,
}

/// An object to train on, whose class a sampler may hide. It is then still no background.
#[derive(Clone, Copy)]
pub struct Target {
    pub corners: [f32; 4],
    pub class: Option<usize>,
    pub is_crowd: bool,
}

/// The objects of a micro-batch's sample that have a class.
pub fn objects(batch: &Batch, sample: usize) -> Result<Vec<Object>> {
    let labelled =
        |Target { corners, class, is_crowd }| Some(Object { corners, class: class?, is_crowd });
    Ok(targets(batch, sample)?.into_iter().filter_map(labelled).collect())
}

/// The objects of a micro-batch's sample, without the padding that follows them.
pub fn targets(batch: &Batch, sample: usize) -> Result<Vec<Target>> {
    let (boxes, labels) =
        (row::<f32>(batch, BOXES, sample)?.as_chunks().0, row::<i64>(batch, LABELS, sample)?);
    ensure!(
        boxes.len() == labels.len(),
        "there are {} boxes and {} labels",
        boxes.len(),
        labels.len()
    );
    let count = match row::<i64>(batch, "labels.lengths", sample) {
        Ok(&[count]) => count as usize,
        // The dataset has done its own padding.
        _ => labels.iter().rposition(|&class| class >= 0).map_or(0, |last| last + 1),
    };
    let crowds = row::<u8>(batch, CROWDS, sample).unwrap_or_default();
    let targets = labels.iter().take(count).enumerate().map(|(nth, &class)| {
        let is_crowd = crowds.get(nth).is_some_and(|&it| it != 0);
        Target { corners: boxes[nth], class: class.try_into().ok(), is_crowd }
    });
    Ok(targets.collect())
}

/// The number of objects that each sample of a micro-batch is padded to.
pub fn capacity(batch: &Batch) -> Result<usize> {
    Ok(batch.tensor(LABELS)?.count() / batch.size.max(1))
}

/// One sample's part of a micro-batch's tensor.
pub fn row<'a, T: Element>(batch: &'a Batch, name: &str, sample: usize) -> Result<&'a [T]> {
    let tensor = batch.tensor(name)?;
    ensure!(
        tensor.shape.first() == Some(&batch.size),
        "`{name}` is {:?}, without a row a sample",
        tensor.shape
    );
    let each = tensor.count() / batch.size;
    Ok(&tensor.values().map_err(|error| error.at(name))?[sample * each..][..each])
}

/// What a single-stage detector makes of one sample: a prediction at each of its points.
pub struct Guesses<'a> {
    pub classes: usize,
    /// A logit for each point and class.
    pub scores: &'a [f32],
    pub boxes: &'a [[f32; 4]],
}

impl<'a> Guesses<'a> {
    /// From `output`, `[batch, points, classes]`, and `output.boxes`, `[batch, points, 4]`.
    pub fn of(batch: &'a Batch, sample: usize, classes: usize) -> Result<Self> {
        let (scores, boxes) =
            (&batch.tensor("output")?.shape, &batch.tensor("output.boxes")?.shape);
        let fits = matches!((&scores[..], &boxes[..]), (&[_, points, scored], &[_, boxed, 4]) if (points, scored) == (boxed, classes));
        ensure!(
            fits,
            "`output` is {scores:?} and `output.boxes` {boxes:?}, not [batch, points, {classes}] and [batch, points, 4]"
        );
        Ok(Self {
            classes,
            scores: row(batch, "output", sample)?,
            boxes: row(batch, "output.boxes", sample)?.as_chunks().0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crop_drops_boxes_outside_it_and_the_frame_undoes_it() -> Result<()> {
        let boxes =
            Tensor::new([3, 4], vec![12f32, 22., 16., 30., 0., 0., 10., 50., 25., 35., 99., 99.])?;
        let mut sample = Sample::default()
            .with(BOXES, boxes)
            .with(LABELS, Tensor::vector(vec![7i64, 8, 9]))
            .with(FRAME, Move::NONE.to_tensor());
        Move::crop([20, 10], [20, 20]).then(Move::resize([20, 20], [10, 40])).apply(&mut sample)?;
        Move { scale: [-1.0, 1.0], shift: [40.0, 0.0], bounds: None }.apply(&mut sample)?;
        assert_eq!(
            sample.tensor(BOXES)?,
            &Tensor::new([2, 4], vec![28f32, 1., 36., 5., 0., 7.5, 10., 10.])?
        );
        assert_eq!(sample.tensor(LABELS)?.values::<i64>()?, [7, 9]);
        assert_eq!(
            Move::from_frame(sample.tensor(FRAME)?.values()?)?.undo([28., 1., 36., 5.]),
            [12., 22., 16., 30.]
        );
        Ok(())
    }
}
