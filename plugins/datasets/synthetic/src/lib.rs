//! Samples made from the seed, with no file behind them.

use trainer_data::Maskable;
use trainer_data::labels::{MAX_CLASSES, numbered};
use trainer_sdk::prelude::*;
use trainer_sdk::{MAX_AXES, MAX_ELEMENTS};

/// The same in every set, so that what is learnt on one holds on another.
const PATTERNS: Key = Key(0);

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The number of samples.
    length: u64,
    /// The shape of `input`.
    shape: Vec<usize>,
    /// The number of classes.
    classes: usize,
    /// The weight of the class's pattern in a sample, from 0 to 1. At 0 there is nothing to learn.
    signal: f32,
    /// Gives sequences of token ids below `classes` instead, each followed by a fixed successor
    /// with probability `signal`.
    tokens: bool,
    /// Gives `input` as uint8 from 0 to 255, as an image is decoded, and not as float32 from -1 to 1.
    bytes: bool,
    /// Gives `target` as a float, the class index, for regression.
    quantity: bool,
}

impl Default for Config {
    fn default() -> Self {
        let (tokens, bytes, quantity) = Default::default();
        Self { length: 1000, shape: vec![16], classes: 10, signal: 0.5, tokens, bytes, quantity }
    }
}

struct Synthetic {
    config: Config,
    count: u64,
    key: Key,
}

impl Dataset for Synthetic {
    type Config = Config;

    fn open(config: Config, role: &Role) -> Result<Self> {
        let Config { length, ref shape, classes, signal, tokens, bytes, quantity } = config;
        ensure!(length > 0, key = "length", "it must be at least 1");
        ensure!(
            (1..=MAX_CLASSES).contains(&classes),
            key = "classes",
            "there must be 1 to {MAX_CLASSES}"
        );
        ensure!((0.0..=1.0).contains(&signal), key = "signal", "{signal} is not in [0, 1]");
        let count = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
        let is_sane = shape.len() < MAX_AXES && (1..=MAX_ELEMENTS as u64 / 8).contains(&count);
        ensure!(is_sane, key = "shape", "{shape:?} is empty, or too large");
        ensure!(!tokens || shape.len() == 1, key = "shape", "tokens have one dimension");
        ensure!(
            !(tokens && (bytes || quantity)),
            key = "tokens",
            "it cannot be combined with `bytes` or `quantity`"
        );
        Ok(Self { config, count, key: role.key })
    }

    fn describe(&self) -> Result<Description> {
        let Config { length, ref shape, classes, tokens, bytes, quantity, .. } = self.config;
        let fields = if tokens {
            ["input", "target"]
                .map(|name| Field::tensor(name, DType::Int64, shape).of_classes(numbered(classes)))
        } else {
            [
                Field::tensor("input", if bytes { DType::Uint8 } else { DType::Float32 }, shape),
                match quantity {
                    true => Field::tensor("target", DType::Float32, &[1]),
                    false => Field::class("target", numbered(classes)),
                },
            ]
        };
        Ok(Description { length, fields: fields.into() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let (Config { shape, signal, tokens, bytes, quantity, .. }, classes) =
            (&self.config, self.config.classes as u64);
        let mut random = self.key.at(index).stream();
        let mut class = random.below(classes);
        let (input, target) = if *tokens {
            // Each token has a most likely successor.
            let mut ids = vec![class as i64];
            ids.extend((0..self.count).map(|_| {
                class = if random.chance(*signal) {
                    PATTERNS.permute(classes, class)
                } else {
                    random.below(classes)
                };
                class as i64
            }));
            (Tensor::vector(ids[..ids.len() - 1].to_vec()), Tensor::vector(ids[1..].to_vec()))
        } else {
            let pattern = PATTERNS.at(class);
            let value =
                |at| 2.0 * (signal * pattern.uniform(at) + (1.0 - signal) * random.uniform()) - 1.0;
            let values = (0..self.count).map(value);
            let input = match bytes {
                true => {
                    Tensor::new(&**shape, values.map(|it| (128.0 * (it + 1.0)) as u8).collect())
                }
                false => Tensor::new(&**shape, values.collect()),
            };
            let target = match quantity {
                true => Tensor::vector(vec![class as f32]),
                false => Tensor::scalar(class as i64),
            };
            (input?, target)
        };
        Ok(Sample::default().with("input", input).with("target", target))
    }
}

dataset!(Maskable<Synthetic>);
