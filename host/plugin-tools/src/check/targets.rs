//! Class targets beside the scores for them, and ways to change either.

use trainer_core::{Batch, Description, Field, Key};

use crate::batches::{numbers, rewrite};

/// How a batch's int64 `target` lines up with its `output`.
#[derive(Clone, Copy)]
pub struct Targets {
    pub classes: usize,
    /// Where `output` has a score for each class, if it does: the elements from one to the next.
    stride: Option<usize>,
    /// The elements of `output` for each element of `target`.
    each: usize,
}

impl Targets {
    /// `None` unless there is a class for each sample, or for each place that has scores.
    pub fn of(batch: &Batch, data: &Description) -> Option<Self> {
        let classes = data.field("target").ok()?.classes.len();
        let (output, target) = (batch.tensor("output").ok()?, batch.tensor("target").ok()?);
        let count = target.values::<i64>().ok()?.len();
        let (size, places) = target.shape.split_first().filter(|_| classes > 0 && count > 0)?;
        let is_second = output.shape == [&[*size, classes], places].concat();
        let is_last = output.shape == [&target.shape[..], &[classes]].concat();
        let stride = match (is_second, is_last) {
            _ if batch.tensor("output.lengths").is_ok() => None,
            (true, false) => Some(count / size),
            (false, true) => Some(1),
            _ => (is_last && places.is_empty()).then_some(1),
        };
        let has_rows =
            places.is_empty() && output.shape.first() == Some(size) && output.count() > 0;
        (stride.is_some() || has_rows).then_some(Self {
            classes,
            stride,
            each: output.count() / count,
        })
    }

    pub fn has_scores(self) -> bool {
        self.stride.is_some()
    }

    /// The element of `target` that an element of `output` is for.
    pub fn place_of(self, element: usize) -> usize {
        let stride = self.stride.unwrap_or(1);
        element / (self.each * stride) * stride + element % stride
    }

    pub fn class_of(self, element: usize) -> Option<usize> {
        self.stride.map(|stride| element / stride % self.classes)
    }

    /// With `class(place)` wherever there was one.
    pub fn relabelled(self, batch: &Batch, class: impl Fn(usize) -> usize) -> Batch {
        with_target(
            batch,
            |place, was| if was < 0.0 { was } else { (class(place) % self.classes) as f64 },
        )
    }

    /// With a few classes, at random.
    pub fn redrawn(self, batch: &Batch, key: Key) -> Batch {
        self.relabelled(batch, |place| (key.bits(place as u64) % 3) as usize)
    }

    /// As from a trained model: one class leads, which is the right one where `is_right(place)`.
    pub fn answered(self, batch: &Batch, is_right: impl Fn(usize) -> bool) -> Batch {
        let (mut batch, targets) = (batch.clone(), target_of(batch));
        if let Some(output) = batch.tensor_mut("output").ok().filter(|_| self.has_scores()) {
            let all = numbers(output);
            let [least, most] = [f64::min, f64::max].map(|it| all.iter().copied().fold(all[0], it));
            let is_probability = least >= 0.0 && most <= 1.0;
            rewrite(output, |element, was| {
                let place = self.place_of(element);
                let class = (targets[place].max(0.0) as usize + usize::from(!is_right(place)))
                    % self.classes;
                let leads = f64::from(self.class_of(element) == Some(class));
                if is_probability {
                    0.4 * was + 0.6 * leads
                } else {
                    was + leads * (most - least + 1.0)
                }
            });
        }
        batch
    }
}

pub fn target_of(batch: &Batch) -> Vec<f64> {
    batch.tensor("target").map_or(Vec::new(), numbers)
}

fn with_target(batch: &Batch, value: impl Fn(usize, f64) -> f64) -> Batch {
    let mut batch = batch.clone();
    batch.tensor_mut("target").into_iter().for_each(|target| rewrite(target, &value));
    batch
}

/// With `label` in those places of `target`, which by default is [`Field::NO_CLASS`].
pub fn ignoring(batch: &Batch, label: Option<i64>, is_ignored: impl Fn(usize) -> bool) -> Batch {
    let label = label.unwrap_or(Field::NO_CLASS) as f64;
    with_target(batch, |place, was| if is_ignored(place) { label } else { was })
}
