//! The mean absolute error over all elements, as `torch.nn.L1Loss`.

use trainer_sdk::prelude::*;
use trainer_sdk::regression::{check_target, output_and_target, report_mean};

struct L1;

impl GraphLoss for L1 {
    type Config = ();

    fn open(_config: (), data: &Description) -> Result<Self> {
        check_target(data, "l1").map(|()| Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = output_and_target(graph)?;
        report_mean((output - target)?.abs()?)
    }
}

graph_loss!(L1);
