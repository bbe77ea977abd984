//! Adds normal noise to `input`.

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Noise {
    /// The standard deviation of the noise.
    deviation: f32,
}

impl Default for Noise {
    fn default() -> Self {
        Self { deviation: 0.1 }
    }
}

impl Transform for Noise {
    type Config = Self;

    fn open(config: Self, data: &mut Description) -> Result<Self> {
        ensure!(config.deviation >= 0.0, key = "deviation", "it cannot be negative");
        data.field_mut("input")?.dtype = Some(DType::Float32);
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        // Drawing only from `key` makes a run repeat, whichever thread gets the sample.
        let mut random = key.stream();
        for value in sample.tensor_mut("input")?.make_float() {
            *value += self.deviation * random.normal();
        }
        Ok(())
    }
}

transform!(Noise);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, config, json};

    use super::*;

    #[test]
    fn the_noise_follows_the_key() -> Result<()> {
        let noise = Noise::open(config(&json!({}))?, &mut classification_data(&[4], 2))?;
        let noisy = |key| {
            let mut sample = Sample::default().with("input", Tensor::vector(vec![0f32; 4]));
            noise.map_sample(&mut sample, key).map(|()| sample)
        };
        assert_eq!(noisy(Key(1))?, noisy(Key(1))?);
        assert_ne!(noisy(Key(1))?, noisy(Key(2))?);
        Ok(())
    }
}
