//! ResNet, with the names of torchvision and timm, so that their weights load both ways.

use trainer_sdk::prelude::*;
use trainer_vision::networks::{self, ResNet};

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The number of layers: 18, 34, 50, 101 or 152.
    #[serde(default)]
    depth: ResNet,
    /// The size of the last layer, `fc`. By default, a score for each class of `target`, or else
    /// `target`'s shape.
    outputs: Option<usize>,
    /// Stochastic depth, as timm's `drop_path_rate`: the probability that a sample skips the last
    /// block. It falls to 0 toward the first.
    #[serde(default)]
    drop_path: f32,
}

struct Classifier {
    body: ResNet,
    drop_path: f32,
    output_shape: Vec<usize>,
}

impl Model for Classifier {
    type Config = Config;

    // As torchvision's do, it takes an image's padding for part of the image.
    const DEPENDS_ON: &[Dependence] = &[Dependence::Padding];

    fn open(Config { depth, outputs, drop_path }: Config, data: &Description) -> Result<Self> {
        ensure!((0.0..1.0).contains(&drop_path), key = "drop_path", "{drop_path} is not in [0, 1)");
        networks::check_input(data)?;
        let is_padded = data.field("input")?.fixed_shape().is_none();
        ensure!(
            !is_padded,
            "`input` varies in size, so padding would count; resize or crop it to one size"
        );
        Ok(Self { body: depth, drop_path, output_shape: nn::output_shape(outputs, data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let images = graph.input("input")?.float()?;
        let features = self.body.stochastic_features(images, "", self.drop_path)?.mean(&[2, 3])?;
        graph.output("output", nn::head(features, "fc", &self.output_shape)?)
    }
}

model!(Classifier);
