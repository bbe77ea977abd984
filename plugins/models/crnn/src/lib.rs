//! Reads a line of text: convolutions, then a bidirectional LSTM along the width.
//!
//! Padding is kept at zero after each stage, so in evaluation it changes no sample's result.

use trainer_sdk::graph::Window;
use trainer_sdk::prelude::*;
use trainer_vision::networks;

/// The stages that halve the width. All of them halve the height.
const NARROWING: usize = 2;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The channels of each stage.
    channels: Vec<usize>,
    /// The LSTM's width in each direction.
    hidden: usize,
    /// The LSTM's depth.
    layers: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { channels: vec![64, 128, 256, 256], hidden: 256, layers: 2 }
    }
}

struct Crnn {
    config: Config,
    characters: usize,
}

impl Model for Crnn {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        networks::check_input(data)?;
        networks::check_sizes("channels", &config.channels)?;
        networks::check_sizes("hidden", &[config.hidden])?;
        networks::check_sizes("layers", &[config.layers])?;
        let Some(height) = data.field("input")?.shape[1] else {
            bail!(
                "`input` varies in height; add the transform {{ plugin = \"resize\", height = 32 }}"
            )
        };
        let stages = config.channels.len();
        ensure!(
            stages <= height.max(1).ilog2() as usize,
            key = "channels",
            "a height of {height} cannot be halved {stages} times"
        );
        let characters = data.field("target")?.classes.len();
        ensure!(characters > 0, "`target` has no characters; give the dataset a `dictionary`");
        Ok(Self { config, characters })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let mut x = graph.input("input")?.float()?;
        let mut widths = match graph.input("input.lengths") {
            Ok(lengths) => lengths.at(1, 2)?.float()?,
            Err(_) => graph.full(&[x.size(0)?], x.size(3)? as f32)?,
        };
        if let lacking @ 1.. = (1usize << NARROWING).saturating_sub(x.size(3)?) {
            x = x.pad(3, 0, lacking, 0.0)?;
        }
        for (nth, &channels) in self.config.channels.iter().enumerate() {
            let size = [2, if nth < NARROWING { 2 } else { 1 }];
            x = networks::stage(x, "", nth, channels, 1)?.max_pool2d(Window {
                size,
                stride: size,
                padding: [0; 2],
            })?;
            widths = (widths / size[1] as f32)?.floor()?.maximum(1.0)?;
            let inside = nn::length_mask(widths.cast(DType::Int64)?, x.size(3)?)?;
            x = (x * inside.unsqueeze(1)?.unsqueeze(1))?;
        }

        let (frames, lengths) = (x.permute(&[0, 3, 1, 2])?, widths.cast(DType::Int64)?);
        let frames = frames.reshape(&[x.size(0)?, x.size(3)?, x.size(1)? * x.size(2)?])?;
        let how = nn::Recurrence {
            hidden: self.config.hidden,
            layers: self.config.layers,
            bidirectional: true,
        };
        let read = nn::lstm(frames, "lstm", how, Some(lengths))?;
        // The last score is the blank's.
        graph.output("output", nn::linear(read, "head", self.characters + 1)?)?;
        graph.output("output.lengths", lengths)
    }
}

model!(Crnn);
