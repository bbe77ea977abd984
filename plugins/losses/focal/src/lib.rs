//! Softmax focal loss, `-alpha * (1 - p)^gamma * ln(p)`, where `p` is the probability of the
//! target. It computes its own gradient, as a loss with no graph form would.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Focal {
    /// How far easy samples are discounted; 0 is cross-entropy.
    gamma: f64,
    /// A weight for each class. By default, all are 1.
    alpha: Option<Vec<f32>>,
}

impl Default for Focal {
    fn default() -> Self {
        Self { gamma: 2.0, alpha: None }
    }
}

impl SandboxLoss for Focal {
    type Config = Self;

    fn open(config: Self, data: &Description) -> Result<Self> {
        let (gamma, target) = (config.gamma, data.field("target")?);
        ensure!(gamma >= 0.0, key = "gamma", "gamma must be 0 or more, not {gamma}");
        let has_classes = target.dtype == Some(DType::Int64);
        ensure!(has_classes, "focal needs a `target` of classes; for regression, use mse");
        if let Some(alpha) = &config.alpha {
            let valid = alpha.iter().all(|weight| (0.0..f32::INFINITY).contains(weight));
            ensure!(valid, key = "alpha", "weights must be 0 or more");
            let (given, classes) = (alpha.len(), target.classes.len());
            ensure!(given >= classes, key = "alpha", "{given} weights for {classes} classes");
        }
        Ok(config)
    }

    fn objective(&self) -> Objective {
        let objective = Objective::new(Form::Sandbox).term("loss", 1.0, "count");
        objective.metric("accuracy", "count", Better::WhenHigher)
    }

    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue> {
        let (output, target) = (batch.tensor("output")?, batch.tensor("target")?);
        let [size, classes @ (2..), ref rest @ ..] = output.shape[..] else {
            bail!("`output` has shape {:?}, not [batch, two classes or more, ..]", output.shape)
        };
        let (found, wanted) = (&target.shape, [&[size], rest].concat());
        ensure!(
            *found == wanted,
            "`target` is {found:?}, and a class at each position would be {wanted:?}"
        );
        let weights = self.alpha.as_ref().map_or(classes, Vec::len);
        ensure!(weights == classes, key = "alpha", "{weights} weights for {classes} classes");

        let (mut losses, mut gradient) = (vec![0.0; size], vec![0.0; output.count()]);
        let (mut count, mut correct) = (0f64, 0.0);
        let (all, places) = (output.values::<f32>()?, rest.iter().product::<usize>());
        let (mut scores, mut grads) = (vec![0.0; classes], vec![0.0; classes]);
        for (nth, &target) in target.values::<i64>()?.iter().enumerate() {
            if target == Field::NO_CLASS {
                continue;
            }
            let scored = (0..classes as i64).contains(&target);
            ensure!(scored, "`output` scores {classes} classes, and a `target` is {target}");
            let sample = nth / places;
            let at = |class: usize| (sample * classes + class) * places + nth % places;
            (0..classes).for_each(|class| scores[class] = all[at(class)]);
            losses[sample] +=
                f64::from(self.loss_and_gradient(&scores, target as usize, &mut grads));
            (0..classes).for_each(|class| gradient[at(class)] = grads[class]);
            count += 1.0;
            correct += f64::from(first_largest(&scores) == target as usize);
        }

        let losses: Vec<_> = losses.into_iter().map(|loss| loss as f32).collect();
        let mut value = LossValue::default()
            .total("loss", losses.iter().sum())
            .total("accuracy", correct as f32)
            .total("count", count as f32)
            .per_sample("sample_loss", Tensor::vector(losses));
        if want_gradients {
            value = value.gradient("loss", "output", Tensor::new(output.shape.clone(), gradient)?);
        }
        Ok(value)
    }
}

impl Focal {
    fn loss_and_gradient(&self, scores: &[f32], target: usize, gradient: &mut [f32]) -> f32 {
        let largest = f64::from(scores[first_largest(scores)]);
        let shifted = |score: f32| f64::from(score) - largest;
        let log_sum = scores.iter().map(|&score| shifted(score).exp()).sum::<f64>().ln();
        let log_p = shifted(scores[target]) - log_sum;
        let miss = -log_p.exp_m1();
        let alpha = self.alpha.as_ref().map_or(1.0, |alpha| f64::from(alpha[target]));
        let focus = alpha * miss.powf(self.gamma);

        // ln(p) / (1 - p) tends to -1 as p tends to 1.
        let ratio = if miss > 0.0 { log_p / miss } else { -1.0 };
        let by_log_p = focus * (self.gamma * log_p.exp() * ratio - 1.0);
        for (class, (grad, &score)) in gradient.iter_mut().zip(scores).enumerate() {
            let log_p_by_score =
                if class == target { miss } else { -(shifted(score) - log_sum).exp() };
            *grad = (by_log_p * log_p_by_score) as f32;
        }
        (-focus * log_p) as f32
    }
}

fn first_largest(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}

sandbox_loss!(Focal);

#[cfg(test)]
mod tests {
    use super::*;

    fn compute(focal: &Focal, scores: &[f32], targets: &[i64]) -> Result<LossValue> {
        let output = Tensor::new([targets.len(), 3], scores.to_vec())?;
        let batch = Batch { size: targets.len(), ..Batch::default() };
        focal.compute(
            &batch.with("output", output).with("target", Tensor::vector(targets.into())),
            true,
        )
    }

    #[test]
    fn the_gradient_matches_finite_differences() -> Result<()> {
        let targets = [0, Field::NO_CLASS, 2, 1];
        for (seed, gamma) in (0..).zip([0.0, 0.5, 1.0, 2.0, 5.0]) {
            let focal = Focal { gamma, alpha: Some(vec![0.5, 1.0, 2.0]) };
            let scores: Vec<_> = (0..12).map(|at| 2.0 * Key(seed).normal(at)).collect();
            let value = compute(&focal, &scores, &targets)?;
            for (at, grad) in value.gradients[0].tensor.values::<f32>()?.iter().enumerate() {
                let loss_after = |step: f32| {
                    let mut moved = scores.clone();
                    moved[at] += step;
                    find(&compute(&focal, &moved, &targets)?.totals, "loss").copied()
                };
                let estimate = (loss_after(0.01)? - loss_after(-0.01)?) / 0.02;
                assert!((estimate - grad).abs() < 1e-3, "gamma {gamma}: {estimate} and {grad}");
            }
        }
        Ok(())
    }

    #[test]
    fn totals_leave_out_samples_without_a_class() -> Result<()> {
        let totals = compute(&Focal::default(), &[0.0; 9], &[0, 1, Field::NO_CLASS])?.totals;
        assert!((find(&totals, "loss")? - 2.0 * (4.0 / 9.0) * 3f32.ln()).abs() < 1e-6);
        assert_eq!((find(&totals, "accuracy")?, find(&totals, "count")?), (&1.0, &2.0));
        Ok(())
    }

    #[test]
    fn saturated_logits_give_a_finite_loss_and_gradient() -> Result<()> {
        let focal = Focal { gamma: 0.5, alpha: None };
        let value = compute(&focal, &[1e4, 0.0, 0.0, 1e4, 0.0, 0.0], &[0, 1])?;
        assert_eq!(value.gradients[0].tensor.values::<f32>()?, [0.0, 0.0, 0.0, 1.0, -1.0, 0.0]);
        assert_eq!(find(&value.totals, "loss")?, &1e4);
        Ok(())
    }
}
