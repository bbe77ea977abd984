//! A linear model, a squared error, and a metric that shows which samples it was given.

use trainer_sdk::prelude::*;

use crate::{Act, Method, Unruly};

/// `at` is a micro-batch's size.
impl Model for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let input = graph.input("input")?;
        let lies = self.act(Method::Main, &[input.size(0)? as u64])? == Act::Lie;
        let mut output = nn::linear(input, if lies { "other" } else { "layer" }, 2)?;
        if self.spares {
            graph.parameter("unused", &[2], Init::Constant(3.0))?;
            output = (output * graph.frozen("frozen", &[2], Init::Constant(1.0))?)?;
        }
        graph.output("output", output)
    }
}

/// `at` is the index of any sample in the micro-batch, here and for the metric.
impl SandboxLoss for Unruly {
    type Config = Self;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    /// Half the squared distance from the one-hot class. A sample counts as one to five tokens.
    fn compute(&self, batch: &Batch, is_training: bool) -> Result<LossValue> {
        let indices = indices(batch)?;
        let act = self.act(Method::Main, &indices)?;
        if is_training {
            self.tell(batch.tensor("input")?)?;
        }
        let (mut loss, mut count, mut gradient) = (0.0, 0.0, Vec::new());
        for (index, row) in indices.iter().zip(batch.tensor("output")?.values::<f32>()?.chunks(2)) {
            let tokens = (1 + index % 5) as f32;
            for (class, score) in (0..).zip(row) {
                let error = score - f32::from(class == index % 2);
                loss += tokens * error * error / 2.0;
                gradient.push(tokens * error);
            }
            count += tokens;
        }
        match act {
            Act::Lie => gradient.resize(99 * 2, 0.0),
            Act::Spoil => gradient[0] = f32::NAN,
            _ => {}
        }
        let gradient = Tensor::new([gradient.len() / 2, 2], gradient)?;
        let totals = LossValue::default().total("loss", loss).total("count", count);
        Ok(totals.gradient("loss", "output", gradient))
    }
}

impl Metric for Unruly {
    type Config = Self;
    type Record = u64;
    type Tally = Vec<u64>;

    fn open(config: Self, _: &Description) -> Result<Self> {
        Ok(config)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<u64>> {
        let mut records = indices(batch)?;
        if self.act(Method::Main, &records)? == Act::Lie {
            records.push(0);
        }
        Ok(records)
    }

    fn fold(&self, tally: &mut Vec<u64>, index: u64) -> Result<()> {
        self.act(Method::Fold, &[index])?;
        ensure!(tally.last() < Some(&index), "sample {index} is out of order, or came twice");
        tally.push(index);
        Ok(())
    }

    fn finish(&self, tally: Vec<u64>) -> Result<Vec<Figure>> {
        self.act(Method::Finish, &[0])?;
        Ok(vec![
            Figure::new("folded", tally.len() as f64, Better::WhenHigher),
            Figure::new("index_sum", tally.iter().sum::<u64>() as f64, Better::WhenHigher),
        ])
    }
}

fn indices(batch: &Batch) -> Result<Vec<u64>> {
    Ok(batch.tensor("input")?.values::<f32>()?.chunks(2).map(|row| row[0] as u64).collect())
}
