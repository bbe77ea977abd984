//! Gives each point an object or none; then focal loss for the classes, and GIoU for the boxes.

use trainer_sdk::prelude::*;
use trainer_vision::boxes::{self, Guesses, OBJECT_LOGITS, Target, row, targets};
use trainer_vision::overlap::giou_loss;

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

fn holds(&Target { corners: [left, top, right, bottom], .. }: &Target, [x, y, _]: Point) -> bool {
    left < x && x < right && top < y && y < bottom
}

fn area([left, top, right, bottom]: [f32; 4]) -> f32 {
    (right - left) * (bottom - top)
}

/// From an object's centre, along each axis.
fn offsets(object: &Target, point: &Point) -> [f32; 2] {
    [0, 1].map(|axis| ((object.corners[axis] + object.corners[axis + 2]) / 2.0 - point[axis]).abs())
}

fn nearest(object: &Target, points: &[Point]) -> Option<usize> {
    let distance = |&at: &usize| offsets(object, &points[at]).iter().map(|it| it * it).sum::<f32>();
    (0..points.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)))
}

impl Detection {
    /// An object takes the points inside it that are near its centre, and always the nearest one.
    /// Where two want a point, a nearest one's claim wins, and then the smaller object's.
    fn assign<'a>(&self, objects: &'a [Target], points: &[Point]) -> Vec<Option<&'a Target>> {
        let mut candidates: Vec<_> =
            objects.iter().filter(|it| !it.is_crowd && area(it.corners) > 0.0).collect();
        candidates.sort_by(|a, b| area(b.corners).total_cmp(&area(a.corners)));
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
            if let Some(nearest) = nearest(object, points) {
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
        Ok(Self { config, classes: boxes::classes(data)? })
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
        let (shape, mut object_logits) =
            ([batch.size, boxes::capacity(batch)?, self.classes], Vec::new());
        for sample in 0..batch.size {
            let (Guesses { classes, scores, boxes }, objects) =
                (Guesses::of(batch, sample, self.classes)?, targets(batch, sample)?);
            let points: &[Point] = row(batch, "output.points", sample)?.as_chunks().0;
            ensure!(points.len() == boxes.len(), "`output.points` is not [batch, points, 3]");
            let (owners, mut class_loss, mut box_loss) = (self.assign(&objects, points), 0.0, 0.0);
            for (at, owner) in owners.iter().enumerate() {
                for (class, &logit) in scores[at * classes..][..classes].iter().enumerate() {
                    let is_positive = owner.is_some_and(|owner| owner.class == Some(class));
                    // On an object that may be of the class, or in such a crowd, neither
                    // prediction is wrong.
                    let may_be = |it: &Target| it.class.is_none_or(|own| own == class);
                    let is_in_crowd =
                        |it: &Target| it.is_crowd && may_be(it) && holds(it, points[at]);
                    let is_ignored = !is_positive
                        && (owner.is_some_and(may_be) || objects.iter().any(is_in_crowd));
                    let (loss, gradient) =
                        if is_ignored { (0.0, 0.0) } else { self.focal(logit, is_positive) };
                    class_loss += loss;
                    of_scores.push(gradient as f32);
                }
                let (loss, gradients) =
                    owner.map(|owner| giou_loss(boxes[at], owner.corners)).unwrap_or_default();
                box_loss += loss;
                of_boxes.extend(gradients.map(|gradient| gradient as f32));
            }
            for at in objects.iter().filter_map(|object| nearest(object, points)) {
                object_logits.extend(&scores[at * classes..][..classes]);
            }
            object_logits.resize((sample + 1) * shape[1] * classes, 0f32);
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
        Ok(value
            .per_sample("sample_loss", Tensor::vector(losses))
            .per_sample(OBJECT_LOGITS, Tensor::new(shape, object_logits)?))
    }
}

sandbox_loss!(Detection);
