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
}

struct Classifier {
    body: ResNet,
    output_shape: Vec<usize>,
}

impl Model for Classifier {
    type Config = Config;

    fn open(Config { depth, outputs }: Config, data: &Description) -> Result<Self> {
        networks::check_input(data)?;
        let is_padded = data.field("input")?.fixed_shape().is_none();
        ensure!(
            !is_padded,
            "`input` varies in size, so padding would count; resize or crop it to one size"
        );
        Ok(Self { body: depth, output_shape: nn::output_shape(outputs, data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let features = self.body.features(graph.input("input")?.float()?, "")?.mean(&[2, 3])?;
        graph.output("output", nn::head(features, "fc", &self.output_shape)?)
    }
}

model!(Classifier);
