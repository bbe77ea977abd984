//! `(x * scale - mean) / std` as float32, with one mean and deviation, or one for each channel.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::{FieldTransform, OnFields};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Normalize {
    /// What values are multiplied by first. `0.00392156862745098` takes bytes to the range from 0
    /// to 1.
    scale: f32,
    /// What is subtracted next: one number, or one for each channel or column.
    mean: OneOrMany<f32>,
    /// What the result is divided by, above 0: one number, or one for each channel or column.
    std: OneOrMany<f32>,
}

impl Default for Normalize {
    fn default() -> Self {
        let (mean, std) = (OneOrMany(vec![0.0]), OneOrMany(vec![1.0]));
        Self { scale: 1.0, mean, std }
    }
}

impl FieldTransform for Normalize {
    type Config = Self;

    const STAGE: Stage = Stage::Either;
    const HAS_GRAPH: bool = true;

    fn open(config: Self, field: &mut Field) -> Result<Self> {
        let Self { scale, mean: OneOrMany(mean), std: OneOrMany(std) } = &config;
        ensure!(scale.is_normal(), key = "scale", "the scale must be finite, and not 0");
        ensure!(mean.iter().all(|mean| mean.is_finite()), key = "mean", "a mean must be finite");
        let positive = std.iter().all(|&std| std.is_normal() && std > 0.0);
        ensure!(positive, key = "std", "a standard deviation must be finite, and above 0");

        let channels = field.shape.first().copied().flatten().unwrap_or(1).max(1);
        for (key, given) in [("mean", mean.len()), ("std", std.len())] {
            ensure!(
                given == 1 || given == channels,
                key = key,
                "{given} values for {channels} channels; give one, or one a channel"
            );
        }
        field.dtype = Some(DType::Float32);
        field.classes.clear();
        host::attributes::set_field(&field.name, &Default::default())?;
        Ok(config)
    }

    fn apply(&self, tensor: &mut Tensor, _random: &mut Random) -> Result<Option<Move>> {
        self.normalize(tensor, 1);
        Ok(None)
    }

    fn apply_to_batch(&self, tensor: &mut Tensor) -> Result<()> {
        self.normalize(tensor, tensor.shape.first().copied().unwrap_or(1));
        Ok(())
    }

    fn apply_in_graph<'g>(&self, graph: &'g Graph, batch: Value<'g>) -> Result<Value<'g>> {
        let by_channel = |values: &[f32]| match values {
            &[only] => graph.scalar(only),
            _ => {
                let shape = [vec![values.len()], vec![1; batch.shape().len() - 2]].concat();
                graph.constant(Tensor::new(shape, values.to_vec())?)
            }
        };
        ((batch.float()? * self.scale)? - by_channel(&self.mean.0)?)? / by_channel(&self.std.0)?
    }
}

impl Normalize {
    fn normalize(&self, tensor: &mut Tensor, samples: usize) {
        let (scale, means, deviations) = (self.scale, &self.mean.0, &self.std.0);
        let values = tensor.make_float();
        let channels = samples.max(1) * means.len().max(deviations.len());
        let channel_size = (values.len() / channels).max(1);
        let statistics = means.iter().cycle().zip(deviations.iter().cycle());
        for (channel, (&mean, &std)) in values.chunks_mut(channel_size).zip(statistics) {
            let normalize = |value: &mut f32| *value = (*value * scale - mean) / std;
            // Each iteration of a loop checks the deadline, so each does a lot of work.
            let (runs, rest) = channel.as_chunks_mut::<16>();
            runs.iter_mut().for_each(|run| run.iter_mut().for_each(normalize));
            rest.iter_mut().for_each(normalize);
        }
    }
}

transform!(OnFields<Normalize>);
