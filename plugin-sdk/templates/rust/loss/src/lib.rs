//! The squared hinge loss: over the wrong classes, the sum of
//! `max(0, margin + output[class] - output[target])^2`.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Hinge {
    /// How far the target's score should be above every other.
    margin: f32,
}

impl Default for Hinge {
    fn default() -> Self {
        Self { margin: 1.0 }
    }
}

impl SandboxLoss for Hinge {
    type Config = Self;

    fn open(config: Self, data: &Description) -> Result<Self> {
        ensure!(config.margin >= 0.0, key = "margin", "it cannot be negative");
        data.classes("target")?;
        Ok(config)
    }

    fn compute(&self, batch: &Batch, want_gradients: bool) -> Result<LossValue> {
        let (output, targets) = (batch.tensor("output")?, batch.tensor("target")?.values::<i64>()?);
        let (mut loss, mut count, mut gradient) = (0.0, 0.0, vec![0.0; output.count()]);
        for (nth, (scores, &target)) in output.each_row::<f32>()?.zip(targets).enumerate() {
            if target == Field::NO_CLASS {
                continue;
            }
            ensure!((0..scores.len() as i64).contains(&target), "class {target} has no score");
            let (target, grads) = (target as usize, &mut gradient[nth * scores.len()..]);
            for class in (0..scores.len()).filter(|&class| class != target) {
                // Unlike `max`, `clamp` keeps a NaN, so the host sees a run that has diverged.
                let excess =
                    (self.margin + scores[class] - scores[target]).clamp(0.0, f32::INFINITY);
                loss += excess * excess;
                grads[class] += 2.0 * excess;
                grads[target] -= 2.0 * excess;
            }
            count += 1.0;
        }

        // These are sums, not means: the host divides once it has the whole batch.
        let value = LossValue::default().total("loss", loss).total("count", count);
        if !want_gradients {
            return Ok(value);
        }
        Ok(value.gradient("loss", "output", Tensor::new(output.shape.clone(), gradient)?))
    }
}

sandbox_loss!(Hinge);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, json, scored_batch};

    use super::*;

    #[test]
    fn only_classes_within_the_margin_add_loss() -> Result<()> {
        let hinge = Hinge::open(config(&json!({}))?, &classification_data(&[4], 3))?;
        let batch = scored_batch(&[([2.0, 1.5, 0.0], 0), ([0.0; 3], Field::NO_CLASS)]);
        let value = hinge.compute(&batch, true)?;
        assert_eq!(*find(&value.totals, "loss")?, 0.25);
        assert_eq!(*find(&value.totals, "count")?, 1.0);
        assert_eq!(value.gradients[0].tensor.values::<f32>()?, [-1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
        Ok(())
    }
}
