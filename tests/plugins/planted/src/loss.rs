//! Cross-entropy with label smoothing and class weights, for a class a sample, token or pixel.

use trainer_sdk::prelude::*;

use self::Mistake::*;
use crate::Logits;

const SMOOTHING: f64 = 0.1;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// The largest logit is not taken off before `exp`, which overflows above 88.
    NoMaxShift,
    /// The value clamps probabilities at 1e-7, and the gradient does not.
    ClampNotInGradient,
    /// The gradient's loop stops one class short.
    LastClassNoGradient,
    /// The gradient leaves out the weight of the target's class.
    WeightNotInGradient,
    /// The gradient is laid out as `[batch, positions, classes]`.
    GradientChannelsLast,
    /// Ignored targets are in the count.
    CountsIgnored,
    /// The count is kept from 0, as if the loss divided by it.
    CountAtLeastOne,
    /// Ignored targets are masked out of the value, and not out of the gradient.
    IgnoredGetGradient,
    /// The smoothing term is not masked, so padding adds to it.
    SmoothsPadding,
    /// A sample's loss is divided by its padded length.
    SampleLossOverPadding,
    /// The loss of a sample with no target is 0 / 0.
    SampleLossNan,
    /// The samples' losses come out sorted, as `topk` leaves them.
    SampleLossSorted,
    /// The smoothing is a tenth of what is meant.
    WrongSmoothing,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CrossEntropy {
    mistake: Option<Mistake>,
    /// A weight for each class. By default, all are 1.
    weights: Vec<f32>,
}

impl SandboxLoss for CrossEntropy {
    type Config = Self;

    fn open(config: Self, data: &Description) -> Result<Self> {
        let (classes, weights) = (data.field("target")?.classes.len(), &config.weights);
        ensure!(classes > 0, "`target` must have classes");
        let is_valid = weights.len() == classes && weights.iter().all(|&weight| weight > 0.0);
        ensure!(weights.is_empty() || is_valid, key = "weights", "give {classes} above 0");
        Ok(config)
    }

    fn compute(&self, batch: &Batch, _want_gradients: bool) -> Result<LossValue> {
        let logits = Logits::of(batch)?;
        let (targets, Logits { classes, positions, .. }) = (logits.targets(batch)?, &logits);
        let (mut total, mut count, mut sample_losses) = (0.0, 0, Vec::new());
        let mut gradient = vec![0.0; logits.values.len()];
        for sample in 0..batch.size {
            let (mut sum, mut labelled) = (0.0, 0);
            for position in 0..*positions {
                let at = sample * positions + position;
                let target = usize::try_from(targets[at]).ok();
                let (loss, grads) = self.at_position(&logits.at(sample, position), target);
                sum += loss;
                labelled += usize::from(target.is_some());
                for (class, grad) in grads.into_iter().enumerate() {
                    let offset = match self.makes(GradientChannelsLast) {
                        true => at * classes + class,
                        false => logits.offset(sample, class, position),
                    };
                    gradient[offset] = grad as f32;
                }
            }
            total += sum;
            count += if self.makes(CountsIgnored) { *positions } else { labelled };
            let length = match self.mistake {
                Some(SampleLossOverPadding) => *positions,
                Some(SampleLossNan) => labelled,
                _ => labelled.max(1),
            };
            sample_losses.push((sum / length as f64) as f32);
        }
        count = count.max(self.makes(CountAtLeastOne).into());
        if self.makes(SampleLossSorted) {
            sample_losses.sort_by(|a, b| b.total_cmp(a));
        }

        let gradient = Tensor::new(batch.tensor("output")?.shape.clone(), gradient)?;
        let value = LossValue::default().total("loss", total as f32).total("count", count as f32);
        let value = value.per_sample("sample_loss", Tensor::vector(sample_losses));
        Ok(value.gradient("loss", "output", gradient))
    }
}

impl CrossEntropy {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    /// The loss of one token or pixel, and its gradient.
    fn at_position(&self, logits: &[f32], target: Option<usize>) -> (f64, Vec<f64>) {
        let top = match self.makes(NoMaxShift) {
            true => 0.0,
            false => logits.iter().copied().fold(f32::MIN, f32::max),
        };
        let log_sum = f64::from(logits.iter().map(|logit| (logit - top).exp()).sum::<f32>()).ln();
        let log_p: Vec<_> = logits.iter().map(|&logit| f64::from(logit - top) - log_sum).collect();

        // The smoothed one-hot row, which is all 0 where the target is ignored.
        let smoothing = if self.makes(WrongSmoothing) { SMOOTHING / 10.0 } else { SMOOTHING };
        let is_smoothed = target.is_some() || self.makes(SmoothsPadding);
        let floor = f64::from(is_smoothed) * smoothing / logits.len() as f64;
        let wanted = |class| floor + f64::from(target == Some(class)) * (1.0 - smoothing);
        let mass = match self.makes(IgnoredGetGradient) {
            true => 1.0,
            false => (0..logits.len()).map(wanted).sum(),
        };

        let weight = target.and_then(|class| self.weights.get(class)).map_or(1.0, |&it| it.into());
        let scale = if self.makes(WeightNotInGradient) { 1.0 } else { weight };
        let least = if self.makes(ClampNotInGradient) { 1e-7f64.ln() } else { f64::NEG_INFINITY };
        let (mut loss, mut grads) = (0.0, Vec::new());
        for (class, log_p) in log_p.into_iter().enumerate() {
            loss -= weight * wanted(class) * log_p.clamp(least, f64::INFINITY);
            grads.push(scale * (mass * log_p.exp() - wanted(class)));
        }
        if self.makes(LastClassNoGradient) {
            grads.pop();
        }
        (loss, grads)
    }
}
