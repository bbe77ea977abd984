//! A small plugin of each kind. Each is correct, but for the one mistake that `mistake` names.
//! `mistakes.toml` lists them, with the config under which each takes effect.

mod dataset;
mod loss;
mod metric;
mod model;
mod sampler;
mod scheduler;
mod transform;

use trainer_sdk::prelude::*;

dataset!(dataset::Generated);
transform!(transform::Augment);
sampler!(sampler::Pruning);
model!(model::Classifier);
sandbox_loss!(loss::CrossEntropy);
metric!(metric::Accuracy);
scheduler!(scheduler::Cooldown);

/// `output` as `[batch, classes, positions]`. A position is a token, a pixel or the whole sample.
struct Logits<'a> {
    values: &'a [f32],
    classes: usize,
    positions: usize,
}

impl<'a> Logits<'a> {
    fn of(batch: &'a Batch) -> Result<Self> {
        let output = batch.tensor("output")?;
        let &[_, classes @ 2..=usize::MAX, ref rest @ ..] = &output.shape[..] else {
            bail!("`output` is {:?}, not [batch, classes, ..]", output.shape);
        };
        Ok(Self { values: output.values()?, classes, positions: rest.iter().product() })
    }

    fn offset(&self, sample: usize, class: usize, position: usize) -> usize {
        (sample * self.classes + class) * self.positions + position
    }

    fn at(&self, sample: usize, position: usize) -> Vec<f32> {
        (0..self.classes).map(|class| self.values[self.offset(sample, class, position)]).collect()
    }

    /// `target`, once it is sure that each position has one, and each class a logit.
    fn targets(&self, batch: &'a Batch) -> Result<&'a [i64]> {
        let targets = batch.tensor("target")?.values::<i64>()?;
        ensure!(targets.len() == batch.size * self.positions, "`target` does not fit `output`");
        for &target in targets.iter().filter(|&&target| target != Field::NO_CLASS) {
            ensure!((0..self.classes as i64).contains(&target), "class {target} has no logit");
        }
        Ok(targets)
    }
}
