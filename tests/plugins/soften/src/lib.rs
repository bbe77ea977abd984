//! Stacks digits itself, and gives a quarter of each target's probability to the next class.

use trainer_sdk::prelude::*;

const CLASSES: usize = 10;

struct Soften;

impl Transform for Soften {
    type Config = ();
    const STAGE: Stage = Stage::Collate;

    fn open((): (), _: &mut Description) -> Result<Self> {
        Ok(Self)
    }

    fn collate(&self, samples: Vec<Sample>, _: Key) -> Result<Batch> {
        let size = samples.len();
        let (mut inputs, mut targets) = (Vec::new(), vec![0.0f32; size * CLASSES]);
        for (sample, target) in samples.iter().zip(targets.chunks_mut(CLASSES)) {
            inputs.extend_from_slice(sample.tensor("input")?.values::<f32>()?);
            let class = sample.tensor("target")?.values::<i64>()?[0] as usize;
            (target[class], target[(class + 1) % CLASSES]) = (0.75, 0.25);
        }
        Ok(Batch { size, ..Batch::default() }
            .with("input", Tensor::new([size, 1, 8, 8], inputs)?)
            .with("target", Tensor::new([size, CLASSES], targets)?))
    }
}

transform!(Soften);
