//! Every epoch takes the samples in dataset order.

use trainer_sdk::prelude::*;

struct Sequential;

impl Sampler for Sequential {
    type Config = ();

    fn open(_config: (), _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn index(&self, _epoch: &Epoch, position: u64) -> Result<u64> {
        Ok(position)
    }
}

sampler!(Sequential);
