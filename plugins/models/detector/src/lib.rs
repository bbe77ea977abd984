//! A small single-stage detector without anchors: each point of one feature map predicts a class
//! and a box. This file is the model, and the loss that goes with it.

mod loss;

use trainer_sdk::prelude::*;
use trainer_vision::boxes::classes;
use trainer_vision::dense::{self, PRIOR};
use trainer_vision::networks;

const MAX_STAGES: usize = 12;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The channels of each stage of stride 2.
    channels: Vec<usize>,
    /// The number of residual stages after those.
    blocks: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { channels: vec![32, 64, 128], blocks: 4 }
    }
}

struct Detector {
    config: Config,
    classes: usize,
}

impl Model for Detector {
    type Config = Config;

    // As torchvision's do, it takes an image's padding for part of the image.
    const DEPENDS_ON: &[Dependence] = &[Dependence::Padding];

    fn open(config: Config, data: &Description) -> Result<Self> {
        networks::check_input(data)?;
        networks::check_sizes("channels", &config.channels)?;
        ensure!(
            config.channels.len() <= MAX_STAGES,
            key = "channels",
            "there can be at most {MAX_STAGES} stages"
        );
        let is_padded = data.field("input")?.fixed_shape().is_none();
        ensure!(
            !is_padded,
            "`input` varies in size, so padding would count; resize or crop it to one size"
        );
        Ok(Self { config, classes: classes(data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (Config { channels, blocks }, mut x) = (&self.config, graph.input("input")?.float()?);
        for (nth, &channels) in channels.iter().enumerate() {
            x = networks::stage(x, "", nth, channels, 2)?;
        }
        for block in 0..*blocks {
            x = (x + networks::stage(x, "", channels.len() + block, x.size(1)?, 1))?;
        }

        let [boxes, points] = dense::boxes(x, "boxes", (1 << channels.len()) as f32)?;
        let bias = (PRIOR / (1.0 - PRIOR)).ln();
        graph.output("output", dense::head(x, "classes", self.classes, bias)?)?;
        graph.output("output.boxes", boxes)?;
        graph.output("output.points", points.broadcast(&[x.size(0)?, points.size(0)?, 3])?)
    }
}

model!(Detector);
