//! Half the squared error up to `delta`, and linear beyond, as `torch.nn.HuberLoss`.

use trainer_sdk::prelude::*;
use trainer_sdk::regression::{check_target, output_and_target, report_mean};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Huber {
    /// The error at which the loss turns from quadratic to linear.
    delta: f32,
}

impl Default for Huber {
    fn default() -> Self {
        Self { delta: 1.0 }
    }
}

impl GraphLoss for Huber {
    type Config = Self;

    fn open(config: Self, data: &Description) -> Result<Self> {
        let is_valid = config.delta > 0.0 && config.delta.is_finite();
        ensure!(is_valid, key = "delta", "delta must be finite, and above 0");
        check_target(data, "huber").map(|()| config)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = output_and_target(graph)?;
        let error = (output - target)?.abs()?;
        let near = error.minimum(self.delta)?;
        report_mean((near * (error - (near * 0.5)))?)
    }
}

graph_loss!(Huber);
