//! Blends each sample of a micro-batch with the one before it, and their targets alike.

use trainer_sdk::mixing::{Config, Mixer, blend};
use trainer_sdk::prelude::*;

struct Mixup(Mixer);

impl Transform for Mixup {
    type Config = Config;
    const STAGE: Stage = Stage::Batch;

    fn open(config: Config, data: &mut Description) -> Result<Self> {
        let mixer = Mixer::new(config, data)?;
        data.field_mut(&mixer.config.field)?.dtype = Some(DType::Float32);
        Ok(Self(mixer))
    }

    fn map_batch(&self, batch: &mut Batch, key: Key) -> Result<()> {
        let kept = self.0.draw(&mut key.stream());
        blend(batch.tensor_mut(&self.0.config.field)?, kept);
        self.0.mix_targets(batch, kept)
    }
}

transform!(Mixup);
