//! Gives each point an object or none; then focal loss for the classes, and GIoU for the boxes.

use trainer_sdk::prelude::*;
use trainer_vision::boxes::{Guesses, Object, objects, row};

/// Keeps the ratios of boxes without area finite.
const TINY: f64 = 1e-7;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The focal loss's weight for a class that is there, from 0 to 1. One that is not has
    /// `1 - alpha`.
    alpha: f64,
    /// How far the focal loss discounts easy examples.
    gamma: f64,
    /// The weight of `box_loss`, where `class_loss` has 1.
    box_weight: f32,
    /// How near to an object's centre a point must be to take it, in strides.
    radius: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { alpha: 0.25, gamma: 2.0, box_weight: 2.0, radius: 1.5 }
    }
}

struct Detection {
    config: Config,
    classes: usize,
}

/// Its x, its y, and its map's stride.
type Point = [f32; 3];

fn holds(&Object { corners: [left, top, right, bottom], .. }: &Object, [x, y, _]: Point) -> bool {
    left < x && x < right && top < y && y < bottom
}

fn area([left, top, right, bottom]: [f32; 4]) -> f32 {
    (right - left) * (bottom - top)
}

impl Detection {
    /// An object takes the points inside it that are near its centre, and always the nearest one.
    /// Where two want a point, a nearest one's claim wins, and then the smaller object's.
    fn assign<'a>(&self, objects: &'a [Object], points: &[Point]) -> Vec<Option<&'a Object>> {
        let mut candidates: Vec<_> =
            objects.iter().filter(|it| !it.is_crowd && area(it.corners) > 0.0).collect();
        candidates.sort_by(|a, b| area(b.corners).total_cmp(&area(a.corners)));
        let offsets = |object: &Object, point: &Point| {
            [0, 1].map(|axis| {
                ((object.corners[axis] + object.corners[axis + 2]) / 2.0 - point[axis]).abs()
            })
        };
        let mut owners = vec![None; points.len()];
        for &object in &candidates {
            for (owner, point) in owners.iter_mut().zip(points) {
                let is_near = offsets(object, point)
                    .iter()
                    .all(|&offset| offset < self.config.radius * point[2]);
                *owner = (is_near && holds(object, *point)).then_some(object).or(*owner);
            }
        }
        for &object in &candidates {
            let distance =
                |&at: &usize| offsets(object, &points[at]).iter().map(|it| it * it).sum::<f32>();
            if let Some(nearest) =
                (0..points.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)))
            {
                owners[nearest] = Some(object);
            }
        }
        owners
    }

    /// The loss of one logit, and its gradient.
    fn focal(&self, logit: f32, is_positive: bool) -> (f64, f64) {
        let Config { alpha, gamma, .. } = self.config;
        let (weight, sign) = if is_positive { (alpha, 1.0) } else { (1.0 - alpha, -1.0) };
        let margin = sign * f64::from(logit);
        let nll = (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
        let miss = -(-nll).exp_m1();
        let damped = weight * if gamma == 2.0 { miss * miss } else { miss.powf(gamma) };
        (damped * nll, -sign * damped * (miss + gamma * (1.0 - miss) * nll))
    }
}

/// `1 - GIoU`, and its gradient with respect to the predicted corners.
fn giou(predicted: [f32; 4], truth: [f32; 4]) -> (f64, [f64; 4]) {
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

impl SandboxLoss for Detection {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { alpha, gamma, box_weight, radius } = config;
        ensure!((0.0..=1.0).contains(&alpha), key = "alpha", "{alpha} is not in [0, 1]");
        for (key, value) in
            [("gamma", gamma as f32), ("box_weight", box_weight), ("radius", radius)]
        {
            ensure!(value >= 0.0, key = key, "it cannot be negative");
        }
        Ok(Self { config, classes: crate::classes(data)? })
    }

    fn objective(&self) -> Objective {
        Objective::new(Form::Sandbox).term("class_loss", 1.0, "matches").term(
            "box_loss",
            self.config.box_weight,
            "matches",
        )
    }

    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue> {
        let (mut of_scores, mut of_boxes, mut losses) = (Vec::new(), Vec::new(), Vec::new());
        let (mut class_total, mut box_total, mut matches) = (0.0, 0.0, 0);
        for sample in 0..batch.size {
            let (Guesses { classes, scores, boxes }, objects) =
                (Guesses::of(batch, sample, self.classes)?, objects(batch, sample)?);
            let points: &[Point] = row(batch, "output.points", sample)?.as_chunks().0;
            ensure!(points.len() == boxes.len(), "`output.points` is not [batch, points, 3]");
            let (owners, mut class_loss, mut box_loss) = (self.assign(&objects, points), 0.0, 0.0);
            for (at, owner) in owners.iter().enumerate() {
                for (class, &logit) in scores[at * classes..][..classes].iter().enumerate() {
                    let is_positive = owner.is_some_and(|owner| owner.class == class);
                    // Inside a crowd of the class, neither prediction is wrong.
                    let is_ignored = !is_positive
                        && objects
                            .iter()
                            .any(|it| it.is_crowd && it.class == class && holds(it, points[at]));
                    let (loss, gradient) =
                        if is_ignored { (0.0, 0.0) } else { self.focal(logit, is_positive) };
                    class_loss += loss;
                    of_scores.push(gradient as f32);
                }
                let (loss, gradients) =
                    owner.map(|owner| giou(boxes[at], owner.corners)).unwrap_or_default();
                box_loss += loss;
                of_boxes.extend(gradients.map(|gradient| gradient as f32));
            }
            // An empty scene counts as one, so that a batch of them has a loss too.
            matches += owners.iter().flatten().count().max(1);
            (class_total, box_total) = (class_total + class_loss, box_total + box_loss);
            losses.push(class_loss as f32 + self.config.box_weight * box_loss as f32);
            host::progress();
        }

        let mut value = LossValue::default()
            .total("class_loss", class_total as f32)
            .total("box_loss", box_total as f32)
            .total("matches", matches as f32);
        if want_gradients {
            for (term, output, gradients) in
                [("class_loss", "output", of_scores), ("box_loss", "output.boxes", of_boxes)]
            {
                value = value.gradient(
                    term,
                    output,
                    Tensor::new(&*batch.tensor(output)?.shape, gradients)?,
                );
            }
        }
        Ok(value.per_sample("sample_loss", Tensor::vector(losses)))
    }
}

sandbox_loss!(Detection);
