//! The mean squared error over all elements, as `torch.nn.MSELoss`.

use trainer_sdk::prelude::*;
use trainer_sdk::regression::{check_target, output_and_target, report_mean};

struct Mse;

impl GraphLoss for Mse {
    type Config = ();

    fn open(_config: (), data: &Description) -> Result<Self> {
        check_target(data, "mse").map(|()| Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = output_and_target(graph)?;
        let error = (output - target)?;
        report_mean((error * error)?)
    }
}

graph_loss!(Mse);
