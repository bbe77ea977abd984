//! `(x * scale - mean) / std` as float32, with one mean and deviation, or one for each channel.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Deserialize)]
#[serde(default)]
struct Normalize {
    field: String,
    scale: f32,
    mean: OneOrMany<f32>,
    std: OneOrMany<f32>,
}

impl Default for Normalize {
    fn default() -> Self {
        let (mean, std) = (OneOrMany(vec![0.0]), OneOrMany(vec![1.0]));
        Self { field: "input".into(), scale: 1.0, mean, std }
    }
}

impl Transform for Normalize {
    type Config = Self;

    fn open(config: Self, data: &mut Description) -> Result<Self> {
        let Self { field, scale, mean: OneOrMany(mean), std: OneOrMany(std) } = &config;
        ensure!(scale.is_normal(), key = "scale", "the scale must be finite, and not 0");
        ensure!(mean.iter().all(|mean| mean.is_finite()), key = "mean", "a mean must be finite");
        let positive = std.iter().all(|&std| std.is_normal() && std > 0.0);
        ensure!(positive, key = "std", "a deviation must be finite, and above 0");

        let field = data.field_mut(field).map_err(|error| Error::config("field", error.message))?;
        ensure!(field.dtype.is_some(), key = "field", "`{}` is text", field.name);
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
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, _key: Key) -> Result<()> {
        // An optional field may be absent.
        let Ok(tensor) = sample.tensor_mut(&self.field) else { return Ok(()) };
        let (scale, means, deviations) = (self.scale, &self.mean.0, &self.std.0);
        let values = tensor.make_float();
        let channel_size = (values.len() / means.len().max(deviations.len())).max(1);
        let statistics = means.iter().cycle().zip(deviations.iter().cycle());
        for (channel, (&mean, &std)) in values.chunks_mut(channel_size).zip(statistics) {
            for value in channel {
                *value = (*value * scale - mean) / std;
            }
        }
        Ok(())
    }
}

transform!(Normalize);
