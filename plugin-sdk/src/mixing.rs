//! Helpers for mixup and cutmix, which mix each sample of a micro-batch with the one before it.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Batch, DType, Description, Error, Random, Result, Tensor, ensure, host};

/// The keys of such a transform.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    /// The field that is mixed, beside `target`.
    pub field: String,
    /// The mixing weight, lambda, is drawn from Beta(`alpha`, `alpha`); a small `alpha` mixes
    /// little.
    pub alpha: f32,
    /// The probability that a micro-batch is mixed at all.
    pub probability: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { field: "input".into(), alpha: 1.0, probability: 1.0 }
    }
}

/// Draws mixing weights, and mixes targets.
pub struct Mixer {
    /// As it was given.
    pub config: Config,
    /// None for a regression target.
    classes: usize,
}

impl Mixer {
    /// The field and `target` must each have one shape in every sample.
    pub fn new(config: Config, data: &Description) -> Result<Self> {
        let Config { ref field, alpha, probability } = config;
        ensure!((1e-3..=1e3).contains(&alpha), key = "alpha", "{alpha} is not in [0.001, 1000]");
        let is_chance = (0.0..=1.0).contains(&probability);
        ensure!(is_chance, key = "probability", "{probability} is not in [0, 1]");
        let field = data.field(field).map_err(|error| Error::config("field", error.message))?;
        let Ok(target) = data.field("target") else {
            ensure!(
                data.field("boxes").is_err(),
                "images and clips with `boxes` cannot be mixed; leave this transform out"
            );
            // Samples to predict have none.
            host::warn("the samples have no `target`, so they are not mixed");
            return Ok(Self { config: Config { probability: 0.0, ..config }, classes: 0 });
        };
        let is_plain = target.classes.is_empty() || target.shape.is_empty();
        ensure!(
            is_plain,
            "`target` has many classes a sample, as a mask does; only one can be mixed"
        );
        for field in [field, target] {
            let is_regular =
                field.dtype.is_some() && !field.optional && field.fixed_shape().is_some();
            ensure!(is_regular, "`{}` must be numbers of one shape in every sample", field.name);
        }
        Ok(Self { config, classes: target.classes.len() })
    }

    /// Lambda: the weight that each sample keeps. It is 1 if the micro-batch is left alone.
    pub fn draw(&self, random: &mut Random) -> f32 {
        if !random.chance(self.config.probability) {
            return 1.0;
        }
        let [ours, theirs] = [(); 2].map(|()| log_gamma_draw(random, self.config.alpha.into()));
        (1.0 / (1.0 + (theirs - ours).exp())) as f32
    }

    /// Classes become probabilities, even if all is kept, so that a run needs one plan.
    pub fn mix_targets(&self, batch: &mut Batch, kept: f32) -> Result<()> {
        let size = batch.size;
        let Ok(target) = batch.tensor_mut("target") else { return Ok(()) };
        if self.classes > 0 && target.dtype() != DType::Float32 {
            let mut chances = vec![0f32; size * self.classes];
            for (row, &class) in chances.chunks_mut(self.classes).zip(&*target.make_float()) {
                // A sample without a class has no probability anywhere.
                if class >= 0.0
                    && let Some(chance) = row.get_mut(class as usize)
                {
                    *chance = 1.0;
                }
            }
            *target = Tensor::new([size, self.classes], chances)?;
        }
        blend(target, kept);
        Ok(())
    }
}

/// Each sample's elements, beside those of the one before it. The first gets the last one's.
pub fn with_partners<T: Copy>(
    elements: &mut [T],
    samples: usize,
) -> impl Iterator<Item = (&mut T, T)> {
    let mut partners = elements.to_vec();
    partners.rotate_right(elements.len() / samples.max(1));
    elements.iter_mut().zip(partners)
}

/// Makes each sample `kept` of itself and the rest of its partner, as float32.
pub fn blend(tensor: &mut Tensor, kept: f32) {
    let samples = tensor.shape.first().copied().unwrap_or(1);
    for (own, partner) in with_partners(tensor.make_float(), samples) {
        *own = *own * kept + partner * (1.0 - kept);
    }
}

/// The logarithm of a draw from Gamma(`shape`), by Marsaglia and Tsang's method. The draw itself
/// would underflow for a small shape.
fn log_gamma_draw(random: &mut Random, shape: f64) -> f64 {
    let log_uniform = |random: &mut Random| (1.0 - f64::from(random.uniform())).ln();
    let d = shape + 1.0 - 1.0 / 3.0;
    loop {
        let normal = f64::from(random.normal());
        let cube = (1.0 + normal / (9.0 * d).sqrt()).powi(3);
        if cube > 0.0 && log_uniform(random) < normal * normal / 2.0 + d * (1.0 - cube + cube.ln())
        {
            // That is a draw for `shape + 1`, which this term brings down.
            return (d * cube).ln() + log_uniform(random) / shape;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;
    use crate::testing::classification_data;

    fn mixer(alpha: f32) -> Mixer {
        Mixer::new(Config { alpha, ..Config::default() }, &classification_data(&[1], 3)).unwrap()
    }

    #[test]
    fn mixing_weights_have_the_mean_and_variance_of_the_beta_distribution() {
        for alpha in [0.001, 0.2, 1.0, 8.0] {
            let (mixer, mut random) = (mixer(alpha), Key(1).stream());
            let shares: Vec<_> = (0..40_000).map(|_| f64::from(mixer.draw(&mut random))).collect();
            let moment = |power| shares.iter().map(|it| (it - 0.5).powi(power)).sum::<f64>() / 4e4;
            let variance = 1.0 / (8.0 * f64::from(alpha) + 4.0);
            assert!(moment(1).abs() < 0.01 && (moment(2) / variance - 1.0).abs() < 0.03, "{alpha}");
        }
    }

    #[test]
    fn samples_without_a_target_are_left_alone() -> Result<()> {
        let mut data = classification_data(&[1], 3);
        data.fields.pop();
        let mixer = Mixer::new(Config::default(), &data)?;
        assert_eq!(mixer.draw(&mut Key(1).stream()), 1.0);
        mixer.mix_targets(&mut Batch::default(), 1.0)
    }

    #[test]
    fn classes_become_probabilities() -> Result<()> {
        let classes = Tensor::vector(vec![2i64, 0, -100]);
        let mut batch = Batch { size: 3, ..Batch::default() }.with("target", classes);
        mixer(1.0).mix_targets(&mut batch, 0.75)?;
        let expected = [0.0, 0.0, 0.75, 0.75, 0.0, 0.25, 0.25, 0.0, 0.0];
        assert_eq!(batch.tensor("target")?.values::<f32>()?, expected);
        Ok(())
    }
}
