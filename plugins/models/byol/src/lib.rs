//! Bootstrap Your Own Latent: from one view of an image, a network predicts what a moving average
//! of itself makes of another. This file is the model, and the loss that goes with it.

use trainer_sdk::graph::op::Reduce;
use trainer_sdk::prelude::*;
use trainer_vision::networks::{self, ResNet};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The channels of the encoder's stages, each of stride 2. Their last map is averaged.
    channels: Vec<usize>,
    /// The depth of a ResNet encoder in place of those stages: 18, 34, 50, 101 or 152.
    resnet: Option<ResNet>,
    /// The hidden width of the projector and the predictor.
    hidden: usize,
    /// The output width of the projector and the predictor.
    projection: usize,
    /// The decay of the target network's moving average. `moving_averages` can schedule it.
    decay: f32,
    /// Builds a classifier instead: the frozen encoder, then batch norm and a linear layer,
    /// `probe`.
    probe: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            channels: vec![32, 64, 128],
            resnet: None,
            hidden: 512,
            projection: 128,
            decay: 0.99,
            probe: false,
        }
    }
}

struct Byol {
    config: Config,
    /// The shape of a probe's output.
    probe: Option<Vec<usize>>,
}

impl Model for Byol {
    type Config = Config;

    // As torchvision's do, it takes an image's padding for part of the image.
    const DEPENDS_ON: &[Dependence] = &[Dependence::Padding];

    fn open(config: Config, data: &Description) -> Result<Self> {
        networks::check_input(data)?;
        networks::check_sizes("channels", &config.channels)?;
        networks::check_sizes("hidden", &[config.hidden])?;
        networks::check_sizes("projection", &[config.projection])?;
        ensure!(
            (0.0..=1.0).contains(&config.decay),
            key = "decay",
            "{} is not in [0, 1]",
            config.decay
        );
        let shape = data.field("input")?.fixed_shape();
        ensure!(shape.is_some(), "`input` varies in size; resize or crop it to one size");
        let has_view = data.field("view").is_ok_and(|view| view.fixed_shape() == shape);
        ensure!(
            has_view || config.probe,
            "it needs a `view` of `input`'s shape; begin the transforms with {{ plugin = \"copy\", to = \"view\" }}"
        );
        Ok(Self { probe: config.probe.then(|| nn::output_shape(None, data)).transpose()?, config })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let input = graph.input("input")?.float()?;
        if let Some(shape) = &self.probe {
            let features = graph.frozen_part(|| self.encode(input))?;
            // The norm is linear once trained, and saves tuning the learning rate to each encoder's
            // scale.
            return graph.output(
                "output",
                nn::head(nn::batch_norm(features, "probe.0")?, "probe.1", shape)?,
            );
        }
        if graph.mode() == Mode::Predict {
            return graph.output("output", self.encode(input)?);
        }
        // The views go through as one batch: [2 × batch, ..].
        let (size, views) =
            (input.size(0)?, graph.concat(&[input, graph.input("view")?.float()?], 0)?);
        let features = self.encode(views)?;
        let prediction = self.head(self.head(features, "projector")?, "predictor")?;
        let momentum = 1.0 - self.config.decay;
        let projection =
            graph.following("target.", momentum, || self.head(self.encode(views)?, "projector"))?;

        let by_sample = |x| Value::reshape(x, &[2, size, self.config.projection])?.transpose(0, 1);
        graph.output("output", features.slice(0, 0..size)?)?;
        graph.output("prediction", by_sample(prediction)?)?;
        graph.output("projection", by_sample(projection)?.flip(1)?)
    }
}

impl Byol {
    fn encode<'g>(&self, x: Value<'g>) -> Result<Value<'g>> {
        let mut stages = self.config.channels.iter().enumerate();
        let maps = match self.config.resnet {
            Some(resnet) => resnet.features(x, "encoder."),
            None => stages.try_fold(x, |x, (nth, &channels)| {
                networks::stage(x, "encoder.", nth, channels, 2)
            }),
        };
        maps?.mean(&[2, 3])
    }

    /// `nn.Sequential` of a linear layer, batch norm, ReLU and a linear layer.
    fn head<'g>(&self, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        let x = nn::linear(x, &format!("{name}.0"), self.config.hidden)?;
        nn::linear(
            nn::batch_norm(x, &format!("{name}.1"))?.relu()?,
            &format!("{name}.3"),
            self.config.projection,
        )
    }
}

model!(Byol);

/// The mean of `2 - 2 cos` between each `prediction` and its `projection`.
struct Distance;

impl GraphLoss for Distance {
    type Config = ();

    fn open((): (), _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let [prediction, projection] = ["prediction", "projection"].map(|name| {
            let x = graph.input(name)?;
            x / (x * x)?.reduce(Reduce::Sum, &[-1], true)?.maximum(1e-24)?.sqrt()
        });
        let cosines = (prediction? * projection?.stop_gradient())?.sum(&[-1])?;
        trainer_sdk::regression::report_mean((2.0 - (cosines * 2.0)?)?)
    }
}

graph_loss!(Distance);
