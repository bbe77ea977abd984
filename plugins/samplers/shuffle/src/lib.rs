//! Every epoch takes the samples in a fresh order, which is computed on demand and never stored.

use trainer_sdk::prelude::*;

struct Shuffle;

impl Sampler for Shuffle {
    type Config = ();

    fn open(_config: (), _data: &Description) -> Result<Self> {
        Ok(Self)
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        let length = epoch.dataset_length;
        ensure!(position < length, "an epoch of {length} samples has no position {position}");
        Ok(epoch.key.permute(length, position))
    }
}

sampler!(Shuffle);
