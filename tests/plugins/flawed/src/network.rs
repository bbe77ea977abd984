use trainer_sdk::prelude::*;

use crate::{Flaw, Flawed};

impl Model for Flawed {
    type Config = Self;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        config.opened()
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let input = graph.input("input")?.flatten()?;
        let mut output = (nn::linear(input, "head", 4)? + self.call())?;
        match self.flaw {
            Flaw::Unreached => _ = nn::linear(input, "spare", 4)?,
            Flaw::Elastic => {
                let bias = graph.parameter("bias", &[input.size(0)?, 1], Init::Constant(0.0));
                output = (output + bias)?;
            }
            Flaw::NotFinite => output = ((output * 0.0)? / 0.0)?,
            _ => {}
        }
        graph.output("output", output)
    }
}

/// The sum of the outputs' squares, and of their sizes, which has kinks.
impl SandboxLoss for Flawed {
    type Config = Self;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        config.opened()
    }

    fn objective(&self) -> Objective {
        let objective = Objective::new(Form::Sandbox).term("loss", 0.5, "count");
        if self.flaw == Flaw::Coupled { objective.coupled() } else { objective }
    }

    fn compute(&self, batch: &Batch, _want_gradients: bool) -> Result<LossValue> {
        let (output, size) = (batch.tensor("output")?, batch.size as f32);
        let per = if matches!(self.flaw, Flaw::Mean | Flaw::Coupled) { size } else { 1.0 };
        let slip = match self.flaw {
            Flaw::HalfGradient => 0.5,
            Flaw::NearGradient => 1.03,
            _ => 1.0,
        };
        let values = output.values::<f32>()?;
        let sum: f32 = values.iter().map(|x| x * x + x.abs()).sum();
        let sum = if self.flaw == Flaw::NotFinite { f32::NAN } else { sum };
        let sum = if self.flaw == Flaw::Swamped { sum + 1e7 * size } else { sum };
        let far = if self.flaw == Flaw::FarGradient { 1.0 } else { f32::INFINITY };
        let gradients = values
            .iter()
            .map(|x| x.clamp(-far, far))
            .map(|x| slip * (2.0 * x + x.signum()) / per)
            .collect();

        let mut value = LossValue::default().total("loss", sum / per);
        value = value.per_sample("calls", Tensor::vector(vec![self.call(); batch.size]));
        if self.flaw != Flaw::NoCount {
            value = value.total("count", size / per);
        }
        if self.flaw != Flaw::NoGradient {
            value = value.gradient("loss", "output", Tensor::new(output.shape.clone(), gradients)?);
        }
        Ok(value)
    }
}

impl Metric for Flawed {
    type Config = Self;
    type Record = f32;
    type Tally = f64;

    fn open(config: Self, _data: &Description) -> Result<Self> {
        config.opened()
    }

    fn records(&self, batch: &Batch) -> Result<Vec<f32>> {
        let shift =
            self.call() + if self.flaw == Flaw::Neighbourly { batch.size as f32 } else { 0.0 };
        Ok(batch.tensor("output")?.each_row::<f32>()?.map(|row| row[0] + shift).collect())
    }

    fn fold(&self, sum: &mut f64, record: f32) -> Result<()> {
        *sum += f64::from(record);
        Ok(())
    }

    fn finish(&self, sum: f64) -> Result<Vec<Figure>> {
        let sum = if self.flaw == Flaw::NotFinite { f64::INFINITY } else { sum };
        Ok(vec![Figure::new("sum", sum, Better::WhenHigher)])
    }
}
