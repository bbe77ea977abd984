//! Detects actions in a clip. A 3D-convolutional backbone has two heads: one finds the actors of the
//! key frame, and the other tells each one's action from the RoI features of its box.

use trainer_sdk::graph::{Convolution, RoiAlign};
use trainer_sdk::prelude::*;
use trainer_vision::dense::{self, PRIOR};
use trainer_vision::{boxes, networks};

const MAX_STAGES: usize = 12;
const MAX_ROI_SIZE: usize = 32;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The channels of each stage. It halves the height and the width, and after the first stage
    /// also the frames.
    channels: Vec<usize>,
    /// The number of residual convolutions in each stage but the first.
    blocks: usize,
    /// The height and width of a box's RoI features.
    roi_size: usize,
    /// The hidden width of the action head.
    hidden: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { channels: vec![32, 64, 128, 256], blocks: 1, roi_size: 3, hidden: 256 }
    }
}

struct ActionDetector {
    config: Config,
    classes: usize,
}

/// A 3×3×3 convolution, batch norm and ReLU. Once one frame is left, the kernel has a depth of 1.
fn convolve<'g>(
    x: Value<'g>,
    name: &str,
    channels: usize,
    stride: [usize; 3],
) -> Result<Value<'g>> {
    let depth = if x.size(2)? > 1 { 3 } else { 1 };
    let init = Init::Normal((0.0, (2.0 / (channels as f32 * depth as f32 * 9.0)).sqrt()));
    let shape = [channels, x.size(1)?, depth, 3, 3];
    let weight = x.graph().parameter(&format!("{name}.conv.weight"), &shape, init)?;
    let how = Convolution { stride, padding: [depth / 2, 1, 1], dilation: [1; 3], groups: 1 };
    nn::batch_norm(x.conv3d(weight, None, how)?, &format!("{name}.norm"))?.relu()
}

impl ActionDetector {
    /// One feature map, in which the frames that are left have become channels.
    fn backbone<'g>(&self, clip: Value<'g>) -> Result<Value<'g>> {
        let mut x = convolve(clip, "backbone.0.0", self.config.channels[0], [1, 2, 2])?;
        for (stage, &channels) in self.config.channels.iter().enumerate().skip(1) {
            x = convolve(x, &format!("backbone.{stage}.0"), channels, [2; 3])?;
            for block in 1..=self.config.blocks {
                x = (x + convolve(x, &format!("backbone.{stage}.{block}"), channels, [1; 3]))?;
            }
        }
        x.reshape(&[x.size(0)?, x.size(1)? * x.size(2)?, x.size(3)?, x.size(4)?])
    }

    fn stride(&self) -> f32 {
        (1 << self.config.channels.len()) as f32
    }

    /// For each point: a box, and the logit of there being no actor in it.
    fn box_head<'g>(&self, features: Value<'g>) -> Result<[Value<'g>; 2]> {
        let width = self.config.channels[self.config.channels.len() - 1];
        let x =
            nn::conv2d(features, "box_head.conv", width, [3, 3], Convolution::padded(1))?.relu()?;
        let [boxes, _] = dense::boxes(x, "box_head.boxes", self.stride())?;
        Ok([boxes, dense::head(x, "box_head.background", 1, ((1.0 - PRIOR) / PRIOR).ln())?])
    }

    /// For each box, the logarithm of each action's probability.
    fn action_head<'g>(&self, features: Value<'g>, boxes: Value<'g>) -> Result<Value<'g>> {
        let (size, scale) = (self.config.roi_size, self.stride().recip());
        let how = RoiAlign { size: [size; 2], scale, sampling_ratio: 1, aligned: true };
        let x = features.roi_align(boxes.stop_gradient()?, None, how)?;
        let x = x.reshape(&[x.size(0)?, x.size(1)?, x.size(2)? * size * size])?;
        let x = nn::linear(x, "action_head.hidden", self.config.hidden)?.relu()?;
        nn::linear(x, "action_head.classes", self.classes)?.log_softmax(-1)
    }
}

impl Model for ActionDetector {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { ref channels, roi_size, hidden, .. } = config;
        networks::check_sizes("channels", channels)?;
        networks::check_sizes("hidden", &[hidden])?;
        ensure!(channels.len() <= MAX_STAGES, key = "channels", "it has over {MAX_STAGES} stages");
        ensure!(
            (1..=MAX_ROI_SIZE).contains(&roi_size),
            key = "roi_size",
            "it must be 1 to {MAX_ROI_SIZE}"
        );
        match data.field("input")?.shape[..] {
            [Some(_), Some(_), Some(_), Some(_)] => {}
            [_, _, _, _] => bail!("clips vary in size; resize or crop them to one size"),
            _ => bail!(
                "`input` is not [channels, frames, height, width], as the frames dataset gives it"
            ),
        }
        Ok(Self { config, classes: boxes::classes(data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let features = self.backbone(graph.input("input")?.float()?)?;
        let [boxes, background] = self.box_head(features)?;
        // The actions' probabilities add up to 1, so the softmax of these leaves it to the box head
        // alone whether there is an actor, and to the action head what it does.
        graph.output(
            "output",
            graph.concat(&[self.action_head(features, boxes)?, background], 2)?,
        )?;
        graph.output("output.boxes", boxes)
    }
}

model!(ActionDetector);
