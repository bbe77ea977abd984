use trainer_sdk::prelude::*;

use crate::{Flaw, Flawed};

impl Dataset for Flawed {
    type Config = Self;

    fn open(config: Self, _role: &Role) -> Result<Self> {
        config.opened()
    }

    fn describe(&self) -> Result<Description> {
        let length = if self.flaw == Flaw::Caches { 1 << 30 } else { 50 };
        Ok(Description { length, fields: vec![Field::tensor("input", DType::Float32, &[2])] })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        if self.flaw == Flaw::Caches {
            self.cache.borrow_mut().insert(index);
        }
        let width = if self.flaw == Flaw::Misdescribed && index == 49 { 3 } else { 2 };
        let is_off = self.has_unnamed.replace(true) && self.flaw == Flaw::StacksOtherwise;
        let input = Tensor::vector(vec![index as f32 + self.call() + f32::from(is_off); width]);
        Ok(Sample::default().with("input", input))
    }

    fn name(&self, index: u64) -> Result<String> {
        self.has_unnamed.set(false);
        Ok(format!("sample {index}"))
    }

    fn peek(&self, index: u64, _fields: &[String]) -> Result<Sample> {
        self.get(if self.flaw == Flaw::PeeksOtherwise { 0 } else { index })
    }
}

impl Transform for Flawed {
    type Config = Self;

    const STAGE: Stage = Stage::Either;
    const HAS_GRAPH: bool = true;

    fn open(config: Self, data: &mut Description) -> Result<Self> {
        if config.flaw == Flaw::Misdescribed {
            data.field_mut("input")?.dtype = Some(DType::Uint8);
        }
        if config.flaw == Flaw::Ragged {
            data.field_mut("input")?.shape[0] = None;
        }
        config.opened()
    }

    fn map_sample(&self, sample: &mut Sample, _key: Key) -> Result<()> {
        self.map_row(sample.tensor_mut("input")?.make_float())
    }

    fn map_batch(&self, batch: &mut Batch, _key: Key) -> Result<()> {
        ensure!(self.flaw != Flaw::Ragged, "the host has to pad these");
        let (size, values) = (batch.size, batch.tensor_mut("input")?.make_float());
        for row in values.chunks_mut(values.len() / size) {
            self.map_row(row)?;
            row[0] += f32::from(self.flaw == Flaw::TwoMinded);
        }
        Ok(())
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let offset = f32::from(self.flaw == Flaw::GraphDiffers);
        graph.output("input", (graph.input("input")?.float()? + offset)?)
    }
}

impl Flawed {
    fn map_row(&self, row: &mut [f32]) -> Result<()> {
        ensure!(self.flaw != Flaw::Chokes || !(36.0..40.0).contains(&row[0]), "it sticks");
        row[0] += self.call();
        Ok(())
    }
}
