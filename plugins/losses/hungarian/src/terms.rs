//! The losses of one prediction, each with its gradient.

use trainer_vision::overlap::giou_loss;

/// A logit for each class, and a last one for the background. Cross-entropy over them is the sum of
/// two parts: whether there is an object, and which class it has if there is.
pub struct Logits<'a> {
    all: &'a [f32],
    /// The logarithms of the sums of their exponentials: of all, and of the classes'.
    log_total: f64,
    log_classes: f64,
}

fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = values.clone().fold(f64::NEG_INFINITY, f64::max);
    largest + values.map(|it| (it - largest).exp()).sum::<f64>().ln()
}

impl<'a> Logits<'a> {
    pub fn new(all: &'a [f32]) -> Self {
        let background = all.len() - 1;
        let log_classes = log_sum_exp(all[..background].iter().copied().map(f64::from));
        let log_total = log_sum_exp([log_classes, all[background].into()].into_iter());
        Self { all, log_total, log_classes }
    }

    pub fn of_classes(&self) -> &'a [f32] {
        &self.all[..self.all.len() - 1]
    }

    /// Of that class, or else of any.
    pub fn probability(&self, class: Option<usize>) -> f64 {
        (class.map_or(self.log_classes, |class| self.all[class].into()) - self.log_total).exp()
    }

    /// The softmax of the classes alone, and 0 for the background.
    fn given_object(&self, at: usize) -> f64 {
        self.of_classes().get(at).map_or(0.0, |&it| (f64::from(it) - self.log_classes).exp())
    }

    pub fn object_loss(&self, gradient: &mut [f32]) -> f64 {
        fill(gradient, |at| self.probability(Some(at)) - self.given_object(at));
        self.log_total - self.log_classes
    }

    pub fn background_loss(&self, weight: f64, gradient: &mut [f32]) -> f64 {
        let background = self.all.len() - 1;
        fill(gradient, |at| weight * (self.probability(Some(at)) - f64::from(at == background)));
        weight * (self.log_total - f64::from(self.all[background]))
    }

    pub fn class_loss(&self, class: usize, gradient: &mut [f32]) -> f64 {
        fill(gradient, |at| self.given_object(at) - f64::from(at == class));
        self.log_classes - f64::from(self.all[class])
    }
}

fn fill(gradient: &mut [f32], value: impl Fn(usize) -> f64) {
    gradient.iter_mut().enumerate().for_each(|(at, it)| *it = value(at) as f32);
}

/// The L1 and the GIoU loss of a box. `size` is the image's width and height.
pub fn box_losses(predicted: [f32; 4], truth: [f32; 4], size: [f64; 2]) -> [(f64, [f64; 4]); 2] {
    // As in DETR, the distance is of centres and sides, as fractions of the image.
    let (mut distance, mut gradient) = (0.0, [0.0; 4]);
    let sign = |it: f64| if it == 0.0 { 0.0 } else { it.signum() };
    for axis in 0..2 {
        let [low, high] =
            [axis, axis + 2].map(|at| f64::from(predicted[at]) - f64::from(truth[at]));
        let (centre, side) = ((low + high) / 2.0, high - low);
        distance += (centre.abs() + side.abs()) / size[axis];
        gradient[axis] = (sign(centre) / 2.0 - sign(side)) / size[axis];
        gradient[axis + 2] = (sign(centre) / 2.0 + sign(side)) / size[axis];
    }
    [(distance, gradient), giou_loss(predicted, truth)]
}
