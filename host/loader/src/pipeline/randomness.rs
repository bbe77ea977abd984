//! Whether a transform draws at random, which only trying it can tell.

use trainer_base::Fault;
use trainer_core::{Key, Stage};

use super::{Pipeline, Source};
use crate::Load;

const SAMPLES: usize = 4;
/// The samples among which those are sought that load.
const CANDIDATES: u64 = 32;
/// Keys are tried until about so many bytes have been transformed, within `DRAWS`.
const BYTES: usize = 64 << 20;
const DRAWS: [usize; 2] = [8, 256];

impl Source {
    /// Whether its last transform gives other samples under other keys. One that fails does not.
    pub fn ends_at_random(&self) -> bool {
        let mut pipeline = Pipeline::restartable(self.clone());
        let Ok(length) = pipeline.call(|it| Ok(it.raw.length)) else { return false };
        let of = |places| Load { places, left_out: 1, ..Load::default() };
        let candidates = (0..CANDIDATES).map(|nth| Some(Key(0).permute(length, nth % length)));
        let sound =
            candidates.filter(|&place| pipeline.call(|it| it.load(&of(vec![place]))).is_ok());
        let load = of(sound.take(SAMPLES).collect());
        !load.places.is_empty() && pipeline.call(|it| it.last_varies(&load)).unwrap_or(false)
    }
}

impl Pipeline {
    fn last_varies(&mut self, load: &Load) -> Result<bool, Fault> {
        let (samples, batch, last) = (self.samples(load)?, self.load(load)?, self.steps.len() - 1);
        let bytes: usize = batch.tensors.iter().map(|(_, tensor)| tensor.bytes()).sum();
        let step = &mut self.steps[last];
        let mut draw = |key: Key| {
            let encoded = match step.stage {
                Stage::Either => return Ok(None),
                Stage::Sample => {
                    let keys = Vec::from_iter((0..samples.len() as u64).map(|nth| key.at(nth).0));
                    let made = step.transform.map_samples(samples.clone(), &keys)?;
                    postcard::to_stdvec(&Vec::from_iter(
                        made.iter().map(|it| (&it.tensors, &it.texts)),
                    ))
                }
                Stage::Collate => {
                    postcard::to_stdvec(&step.transform.collate(samples.clone(), key)?)
                }
                Stage::Batch => postcard::to_stdvec(&step.transform.map_batch(batch.clone(), key)?),
            };
            Ok::<_, Fault>(encoded.ok())
        };
        let first = draw(Key(0).at(0))?;
        for nth in 1..(BYTES / bytes.max(1)).clamp(DRAWS[0], DRAWS[1]) {
            if draw(Key(0).at(nth as u64))? != first {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
