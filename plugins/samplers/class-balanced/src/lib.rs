//! Draws samples with replacement, so that every class comes equally often.

use trainer_data::drawing::{Drawing, Weigher, by_class};
use trainer_data::survey::classes;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The draws in an epoch. By default, as many as the set has samples.
    samples: Option<u64>,
    /// A sample's weight is its class's count to the minus this power, from 0 to 1. At 1, all
    /// classes are equally frequent.
    power: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { samples: None, power: 1.0 }
    }
}

struct Balanced {
    samples: Option<u64>,
    power: f64,
    classes: usize,
}

impl Weigher for Balanced {
    type Config = Config;

    fn open(Config { samples, power }: Config, data: &Description) -> Result<Self> {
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
