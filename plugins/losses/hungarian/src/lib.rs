//! DETR's set loss: each object is matched to one prediction, and the rest are background. An object
//! whose class is hidden is matched and trained as one of any class.

mod assignment;
mod terms;

use trainer_sdk::prelude::*;
use trainer_vision::boxes::{self, Guesses, OBJECT_LOGITS, Target, row};

use crate::terms::{Logits, box_losses};

/// In one sample. Matching takes up to objects² × predictions steps.
const MAX_OBJECTS: usize = 1000;

/// Each term, and the output that it is of.
const TERMS: [(&str, &str); 4] = [
    ("object_loss", "output"),
    ("class_loss", "output"),
    ("l1_loss", "output.boxes"),
    ("giou_loss", "output.boxes"),
];

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The weight of `class_loss`, where `object_loss` has 1. Raise it if few objects have labels.
    class_weight: f32,
    /// The weight of `l1_loss`, also in the cost of a match.
    l1_weight: f32,
    /// The weight of `giou_loss`, also in the cost of a match.
    giou_weight: f32,
    /// The weight in `object_loss` of a prediction that has no object: DETR's `eos_coef`.
    background_weight: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { class_weight: 1.0, l1_weight: 5.0, giou_weight: 2.0, background_weight: 0.1 }
    }
}

struct Hungarian {
    config: Config,
    classes: usize,
}

/// One sample's predictions and objects.
struct Scene<'a> {
    logits: Vec<Logits<'a>>,
    boxes: &'a [[f32; 4]],
    targets: Vec<Target>,
    /// The image's width and height, without padding.
    size: [f64; 2],
}

impl<'a> Scene<'a> {
    fn of(batch: &'a Batch, sample: usize, classes: usize) -> Result<Self> {
        let Guesses { scores, boxes, .. } = Guesses::of(batch, sample, classes + 1)
            .map_err(|error| error.at("with a last class for the background"))?;
        let targets = boxes::targets(batch, sample)?;
        if let Some(class) = targets.iter().filter_map(|it| it.class).find(|&it| it >= classes) {
            bail!("an object has class {class}, and there are only {classes}");
        }
        let shape = match row::<i64>(batch, "input.lengths", sample) {
            Ok(lengths) => lengths.iter().map(|&it| it as usize).collect(),
            Err(_) => batch.tensor("input")?.shape.clone(),
        };
        let [.., height @ (1..), width @ (1..)] = shape[..] else {
            bail!("`input` is {shape:?}, which has no height and width")
        };
        let logits = scores.chunks(classes + 1).map(Logits::new).collect();
        Ok(Self { logits, boxes, targets, size: [width as f64, height as f64] })
    }
}

impl Hungarian {
    /// In the order of [`TERMS`].
    fn weights(&self) -> [f32; 4] {
        [1.0, self.config.class_weight, self.config.l1_weight, self.config.giou_weight]
    }

    /// Each target's prediction. A crowd has none.
    fn assign(&self, Scene { logits, boxes, targets, size }: &Scene) -> Result<Vec<Option<usize>>> {
        let objects = Vec::from_iter(targets.iter().filter(|it| !it.is_crowd));
        ensure!(
            objects.len() <= MAX_OBJECTS,
            "a sample has {} objects, and at most {MAX_OBJECTS} can be matched; use smaller crops",
            objects.len()
        );
        ensure!(
            objects.len() <= boxes.len(),
            "a sample has {} objects, and the model makes only {} predictions",
            objects.len(),
            boxes.len()
        );
        let [.., l1_weight, giou_weight] = self.weights().map(f64::from);
        let cost = |object: &Target, at: usize| {
            let [(l1, _), (giou, _)] = box_losses(boxes[at], object.corners, *size);
            let cost = l1_weight * l1 + giou_weight * giou - logits[at].probability(object.class);
            // Outputs that are not finite are the host's to deal with, and must not stall this.
            if cost.is_finite() { cost } else { 0.0 }
        };
        let costs = objects.iter().flat_map(|it| (0..boxes.len()).map(|at| cost(it, at)));
        let mut matches = assignment::solve(&Vec::from_iter(costs), boxes.len()).into_iter();
        Ok(targets.iter().map(|it| if it.is_crowd { None } else { matches.next() }).collect())
    }

    /// One sample's total of each term. Each term's gradient is appended to its list.
    fn losses(
        &self,
        scene: &Scene,
        matches: &[Option<usize>],
        gradients: &mut [Vec<f32>; 4],
    ) -> [f64; 4] {
        let mut owners = vec![None; scene.boxes.len()];
        for (target, at) in scene.targets.iter().zip(matches) {
            at.inspect(|&at| owners[at] = Some(target));
        }
        let (mut totals, [of_object, of_class, of_boxes @ ..]) = ([0.0; 4], gradients);
        for ((logits, &corners), owner) in scene.logits.iter().zip(scene.boxes).zip(owners) {
            let [of_object, of_class] = [&mut *of_object, &mut *of_class].map(|all| {
                let start = all.len();
                all.resize(start + self.classes + 1, 0.0);
                &mut all[start..]
            });
            totals[0] += match owner {
                Some(_) => logits.object_loss(of_object),
                None => logits.background_loss(self.config.background_weight.into(), of_object),
            };
            if let Some(class) = owner.and_then(|it| it.class) {
                totals[1] += logits.class_loss(class, of_class);
            }
            let of_box = owner.map(|it| box_losses(corners, it.corners, scene.size));
            for (nth, (loss, gradient)) in of_box.unwrap_or_default().into_iter().enumerate() {
                totals[2 + nth] += loss;
                of_boxes[nth].extend(gradient.map(|it| it as f32));
            }
        }
        totals
    }
}

impl SandboxLoss for Hungarian {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        for (key, weight) in [
            ("class_weight", config.class_weight),
            ("l1_weight", config.l1_weight),
            ("giou_weight", config.giou_weight),
            ("background_weight", config.background_weight),
        ] {
            ensure!(
                weight.is_finite() && weight >= 0.0,
                key = key,
                "it must be finite, and not negative"
            );
        }
        Ok(Self { config, classes: boxes::classes(data)? })
    }

    fn objective(&self) -> Objective {
        let terms = TERMS.into_iter().zip(self.weights());
        terms.fold(Objective::new(Form::Sandbox), |all, ((name, _), weight)| {
            all.term(name, weight, "objects")
        })
    }

    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue> {
        let (capacity, classes) = (boxes::capacity(batch)?, self.classes);
        let (mut totals, mut gradients, mut objects) = ([0.0; 4], <[Vec<f32>; 4]>::default(), 0);
        let mut assigned = vec![-1; batch.size * capacity];
        let (mut object_logits, mut sample_losses) =
            (vec![0f32; assigned.len() * classes], Vec::new());
        for sample in 0..batch.size {
            let scene = Scene::of(batch, sample, classes)?;
            let matches = self.assign(&scene)?;
            let own = self.losses(&scene, &matches, &mut gradients);
            totals.iter_mut().zip(own).for_each(|(total, own)| *total += own);
            sample_losses.push(
                own.iter().zip(self.weights()).map(|(&it, weight)| it as f32 * weight).sum::<f32>(),
            );
            // An empty scene counts as one, so that a batch of them has a loss too.
            objects += matches.iter().flatten().count().max(1);
            for (place, at) in (sample * capacity..).zip(matches) {
                let Some(at) = at else { continue };
                assigned[place] = at as i64;
                object_logits[place * classes..][..classes]
                    .copy_from_slice(scene.logits[at].of_classes());
            }
        }

        let mut value = LossValue::default().total("objects", objects as f32);
        for (((term, output), total), gradient) in TERMS.into_iter().zip(totals).zip(gradients) {
            value = value.total(term, total as f32);
            if want_gradients {
                value = value.gradient(
                    term,
                    output,
                    Tensor::new(&*batch.tensor(output)?.shape, gradient)?,
                );
            }
        }
        Ok(value
            .per_sample("sample_loss", Tensor::vector(sample_losses))
            .per_sample("assignment", Tensor::new([batch.size, capacity], assigned)?)
            .per_sample(
                OBJECT_LOGITS,
                Tensor::new([batch.size, capacity, classes], object_logits)?,
            ))
    }
}

sandbox_loss!(Hungarian);
