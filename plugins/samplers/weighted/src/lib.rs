//! Draws samples with replacement, by a weight for each sample or each class.

use std::collections::BTreeMap;

use trainer_data::drawing::{Drawing, Weigher, by_class};
use trainer_data::lines::Lines;
use trainer_data::numbers::Numbers;
use trainer_data::survey::classes;
use trainer_data::text::Encoding;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "classes": { "0": 3.0 } }]))]
struct Config {
    /// The draws in an epoch. By default, as many as the set has samples.
    samples: Option<u64>,
    /// A file with a weight for each sample, one a line. Give one of `path`, `classes` and `field`.
    path: Option<String>,
    /// Weights by class name, such as `{ cat = 3.0 }`. Other classes have 1.
    classes: Option<BTreeMap<String, f64>>,
    /// A field that holds each sample's weight as one number, from a dataset of your own.
    field: Option<String>,
    #[serde(default)]
    encoding: Encoding,
}

enum Weights {
    Listed(Vec<f64>),
    ByClass(Vec<f64>),
    InField(String),
}

struct Weighted {
    samples: Option<u64>,
    weights: Weights,
}

impl Weigher for Weighted {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let weights = match (config.path, config.classes, config.field) {
            (Some(path), None, None) => {
                Weights::Listed(read_list(&path, &config.encoding, data.length)?)
            }
            (None, Some(given), None) => Weights::ByClass(of_classes(given, classes(data)?)?),
            (None, None, Some(name)) => {
                let field =
                    data.field(&name).map_err(|error| Error::config("field", error.message))?;
                let is_number =
                    field.dtype.is_some() && field.shape.iter().all(|&size| size == Some(1));
                ensure!(is_number, key = "field", "`{name}` is not one number a sample");
                Weights::InField(name)
            }
            _ => bail!("give one of `path`, `classes` and `field`"),
        };
        Ok(Self { samples: config.samples, weights })
    }

    fn samples(&self) -> Option<u64> {
        self.samples
    }

    fn field(&self) -> Option<&str> {
        match &self.weights {
            Weights::Listed(_) => None,
            Weights::ByClass(_) => Some("target"),
            Weights::InField(name) => Some(name),
        }
    }

    fn weights(&self, values: &[f32], epoch: &Epoch) -> Result<Vec<f64>> {
        Ok(match &self.weights {
            Weights::Listed(weights) => {
                let (listed, length) = (weights.len() as u64, epoch.dataset_length);
                ensure!(listed == length, "there are {listed} weights, and now {length} samples");
                weights.clone()
            }
            Weights::ByClass(weights) => by_class(values, weights),
            Weights::InField(_) => values.iter().copied().map(f64::from).collect(),
        })
    }
}

sampler!(Drawing<Weighted>);

fn read_list(path: &str, encoding: &Encoding, samples: u64) -> Result<Vec<f64>> {
    let (mut weights, mut numbers) = (Vec::new(), Numbers::new(None, ','));
    Lines::for_each(path, encoding, |line, number| {
        if !line.trim().is_empty() {
            let weight = numbers.read_finite(line.trim(), number, "each line has one weight")?;
            ensure!(weight >= 0.0, "a weight cannot be {weight}");
            weights.push(f64::from(weight));
        }
        Ok(())
    })?;
    numbers.finish(path)?;
    ensure!(
        weights.len() as u64 == samples,
        key = "path",
        "{path} has {} weights for {samples} samples",
        weights.len()
    );
    ensure!(
        weights.iter().any(|&weight| weight > 0.0),
        key = "path",
        "every weight in {path} is 0"
    );
    Ok(weights)
}

/// A class that is not named has the weight 1.
fn of_classes(given: BTreeMap<String, f64>, classes: &[String]) -> Result<Vec<f64>> {
    let (places, mut weights): (Vec<_>, _) =
        (classes.iter().cloned().zip(0..).collect(), vec![1.0; classes.len()]);
    for (name, weight) in given {
        let place: usize =
            *find(&places, &name).map_err(|error| Error::config("classes", error.message))?;
        ensure!(weight >= 0.0, key = "classes", "a weight cannot be {weight}");
        weights[place] = weight;
    }
    ensure!(weights.iter().any(|&weight| weight > 0.0), key = "classes", "every weight is 0");
    Ok(weights)
}
