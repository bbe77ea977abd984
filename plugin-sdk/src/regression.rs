//! Helpers for regression losses, which compare `output` with `target` elementwise.

use crate::graph::{Graph, Value};
use crate::{Description, Result, ensure};

/// Refuses a `target` that is not a regression target of fixed shape. `loss` names the plugin.
pub fn check_target(data: &Description, loss: &str) -> Result<()> {
    let target = data.field("target")?;
    ensure!(
        target.classes.is_empty(),
        "`target` holds classes, and {loss} is a regression loss; \
         set task = \"regression\" on the dataset, or use cross-entropy"
    );
    ensure!(target.fixed_shape().is_some(), "`target` varies in size, so padding would count");
    ensure!(!target.optional, "some samples have no `target`, so padding would count");
    Ok(())
}

/// `output` and `target` as float32. They must have one shape, since broadcasting hides mistakes.
pub fn output_and_target(graph: &Graph) -> Result<(Value<'_>, Value<'_>)> {
    let (output, target) = (graph.input("output")?, graph.input("target")?.float()?);
    ensure!(
        output.shape() == target.shape(),
        "`output` has shape {:?} and `target` {:?}; they must be the same",
        output.shape(),
        target.shape()
    );
    Ok((output, target))
}

/// Makes the mean of all of `losses` the loss, and each sample's own mean its `sample_loss`.
pub fn report_mean(losses: Value<'_>) -> Result<()> {
    let (graph, sums) = (losses.graph(), losses.sum_per_sample()?);
    graph.output("loss", sums.sum_all()?)?;
    graph.output("count", graph.scalar(losses.count() as f32)?)?;
    graph.output("sample_loss", (sums / (losses.count() as f32 / sums.count() as f32))?)
}
