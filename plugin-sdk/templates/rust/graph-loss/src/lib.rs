//! The Brier score: the sum of `(softmax(output) - one_hot(target))^2`.

use trainer_sdk::prelude::*;

struct Brier;

impl GraphLoss for Brier {
    // It has no keys. To add some, name a struct that derives `Deserialize` and `JsonSchema`.
    type Config = ();

    fn open(_config: (), data: &Description) -> Result<Self> {
        data.classes("target")?;
        Ok(Self)
    }

    // This only describes the computation. The host differentiates it and runs it natively.
    fn build(&self, graph: &Graph) -> Result<()> {
        let (output, target) = (graph.input("output")?, graph.input("target")?);
        let error = (output.softmax(-1)? - target.one_hot(output.size(-1)?))?;
        let counts = target.ne(Field::NO_CLASS)?.float()?;
        let losses = ((error * error)?.sum_per_sample()? * counts)?;

        // These are sums, not means: the host divides once it has the whole batch.
        graph.output("loss", losses.sum_all()?)?;
        graph.output("count", counts.sum_all()?)
    }
}

graph_loss!(Brier);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{build_loss, classification_data, scored_batch};

    use super::*;

    #[test]
    fn each_total_is_one_number() -> Result<()> {
        let brier = Brier::open((), &classification_data(&[4], 3))?;
        let outputs = build_loss(&brier, &scored_batch(&[([0.0; 3], 1); 5]))?.output_types();
        assert_eq!(*find(&outputs, "loss")?, TensorType::float([]));
        assert_eq!(*find(&outputs, "count")?, TensorType::float([]));
        Ok(())
    }
}
