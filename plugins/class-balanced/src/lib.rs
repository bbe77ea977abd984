//! Draws samples with replacement, so that every class comes equally often.

use trainer_data::drawing::{Drawing, Weigher, by_class};
use trainer_data::survey::classes;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    samples: Option<u64>,
    power: Option<f64>,
}

struct Balanced {
    samples: Option<u64>,
    power: f64,
    classes: usize,
}

impl Weigher for Balanced {
    type Config = Config;

    fn open(Config { samples, power }: Config, data: &Description) -> Result<Self> {
        let power = power.unwrap_or(1.0);
        ensure!((0.0..=1.0).contains(&power), key = "power", "{power} is not in [0, 1]");
        Ok(Self { samples, power, classes: classes(data)?.len() })
    }

    fn samples(&self) -> Option<u64> {
        self.samples
    }

    fn field(&self) -> Option<&str> {
        Some("target")
    }

    fn weights(&self, classes: &[f32], _epoch: &Epoch) -> Result<Vec<f64>> {
        let mut counts = vec![0.0f64; self.classes];
        classes
            .iter()
            .filter(|&&class| class >= 0.0)
            .for_each(|&class| counts[class as usize] += 1.0);
        Ok(by_class(
            classes,
            &counts.iter().map(|count| count.powf(-self.power)).collect::<Vec<_>>(),
        ))
    }
}

sampler!(Drawing<Balanced>);
