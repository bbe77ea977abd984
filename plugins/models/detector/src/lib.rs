//! A small single-stage detector without anchors: each point of one feature map predicts a class
//! and a box. This file is the model, and the loss that goes with it.

mod loss;

use trainer_sdk::graph::Convolution;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::classes;
use trainer_vision::networks;

/// Nearly every point is background, so every class starts at this probability.
const PRIOR: f32 = 0.01;
/// Of the logarithm of half a box's side over the stride, which keeps every box finite.
const LARGEST_GROWTH: f32 = 8.0;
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

        let (stride, width, size) = ((1 << channels.len()) as f32, x.size(3)?, x.size(0)?);
        let count = x.size(2)? * width;
        let points = (0..count)
            .flat_map(|at| [(at % width) as f32 * stride, (at / width) as f32 * stride, stride]);
        let points = graph.constant(Tensor::new([count, 3], points.collect())?)?;
        let raw_boxes = head(x, "boxes", 4, 0.0)?;
        let centres = ((raw_boxes.slice(2, 0..2)? * stride)? + points.slice(1, 0..2))?;
        let halves = (raw_boxes.slice(2, 2..4)?.minimum(LARGEST_GROWTH)?.exp()? * stride)?;

        graph.output("output", head(x, "classes", self.classes, (PRIOR / (1.0 - PRIOR)).ln())?)?;
        graph.output(
            "output.boxes",
            graph.concat(&[(centres - halves)?, (centres + halves)?], 2)?,
        )?;
        graph.output("output.points", points.broadcast(&[size, count, 3])?)
    }
}

/// A 1×1 convolution, as `[batch, points, outputs]`.
fn head<'g>(x: Value<'g>, name: &str, outputs: usize, bias: f32) -> Result<Value<'g>> {
    let weight = x.graph().parameter(
        &format!("{name}.weight"),
        &[outputs, x.size(1)?, 1, 1],
        Init::Normal((0.0, 0.01)),
    )?;
    let bias = x.graph().parameter(&format!("{name}.bias"), &[outputs], Init::Constant(bias))?;
    let maps = x.conv2d(weight, Some(bias), Convolution::default())?;
    maps.permute(&[0, 2, 3, 1])?.reshape(&[x.size(0)?, x.size(2)? * x.size(3)?, outputs])
}

model!(Detector);
