//! The mean squared error over all elements, as `torch.nn.MSELoss`.

use trainer_sdk::prelude::*;

struct Mse;

impl GraphLoss for Mse {
    type Config = ();

    fn open(_config: (), data: &Description) -> Result<Self> {
        let target = data.field("target")?;
        ensure!(
            target.classes.is_empty(),
            "`target` holds classes, and mse needs quantities; \
             set task = \"regression\" on the dataset, or use cross-entropy"
        );
        ensure!(target.fixed_shape().is_some(), "`target` varies in size, so padding would count");
        ensure!(!target.optional, "some samples have no `target`, so padding would count");
        Ok(Self)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = (graph.input("output")?, graph.input("target")?.float()?);
        ensure!(
            output.shape() == target.shape(),
            "`output` has shape {:?} and `target` {:?}; they must be the same",
            output.shape(),
            target.shape()
        );
        let error = (output - target)?;
        let sums = (error * error)?.sum_per_sample()?;
        graph.output("loss", sums.sum_all()?)?;
        graph.output("count", graph.scalar(target.count() as f32)?)?;
        graph.output("sample_loss", (sums / (target.count() as f32 / sums.count() as f32))?)
    }
}

graph_loss!(Mse);
