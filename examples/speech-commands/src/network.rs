//! Convolutions along time, and then the mean over each clip's own frames.

use trainer_sdk::graph::Convolution;
use trainer_sdk::prelude::*;

const KERNEL: usize = 5;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    /// The channels of each layer. Each has twice the dilation of the one before.
    channels: Vec<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self { channels: vec![48; 4] }
    }
}

pub struct Network {
    channels: Vec<usize>,
    classes: usize,
}

impl Model for Network {
    type Config = Config;

    fn open(Config { channels }: Config, data: &Description) -> Result<Self> {
        let is_usable = channels.len() <= 12 && !channels.contains(&0);
        ensure!(is_usable, key = "channels", "give up to 12 widths, each above 0");
        let is_spectrogram = matches!(data.field("input")?.shape[..], [None, Some(_)]);
        ensure!(is_spectrogram, "`input` must be [frames, mels]; add this plugin as a transform");
        Ok(Self { channels, classes: data.classes("target")?.len() })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (mut x, frames) = (graph.input("input")?, graph.input("input.lengths")?.at(1, 0)?);
        // Padding is set to 0 before each layer, or it would leak into the frames beside it.
        let inside = nn::length_mask(frames, x.size(1)?)?.unsqueeze(2)?;
        x = (nn::layer_norm(x, "input_norm")? * inside)?;
        for (nth, &channels) in self.channels.iter().enumerate() {
            let (dilation, padding) = ([1, 1 << nth], [0, (KERNEL / 2) << nth]);
            let how = Convolution { dilation, padding, ..Convolution::default() };
            let image = x.transpose(1, 2)?.unsqueeze(2)?;
            let image = nn::conv2d(image, &format!("conv{nth}"), channels, [1, KERNEL], how)?;
            x = nn::layer_norm(image.squeeze(2)?.transpose(1, 2)?, &format!("norm{nth}"))?;
            x = (x.relu()? * inside)?;
        }
        let mean = (x.sum(&[1])? / inside.sum(&[1]))?;
        graph.output("output", nn::linear(mean, "head", self.classes)?)
    }
}
