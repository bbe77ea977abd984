//! torchvision's `RandAugment`: a few random operations, all of one magnitude.

use trainer_sdk::prelude::*;
use trainer_vision::augment::{Augmenter, Extremes, Operations, STRONGEST};
use trainer_vision::warp::{Fill, Interpolation, Warp};
use trainer_vision::{FieldTransform, OnFields};

const EXTREMES: Extremes = Extremes {
    shear: 0.3,
    translate: |side| 150.0 / 331.0 * side,
    degrees: 30.0,
    factor: 0.9,
    bits_dropped: 4.0,
};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// How many operations are applied in turn.
    num_ops: u8,
    /// How strong they are, from 0 to 30.
    magnitude: u8,
    operations: Option<Operations>,
    filter: Interpolation,
    fill: Fill,
}

impl Default for Config {
    fn default() -> Self {
        let (operations, filter, fill) = Default::default();
        Self { num_ops: 2, magnitude: 9, operations, filter, fill }
    }
}

struct RandAugment {
    augmenter: Augmenter,
    num_ops: u8,
    magnitude: u8,
}

impl FieldTransform for RandAugment {
    type Config = Config;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(
        Config { num_ops, magnitude, operations, filter, fill }: Config,
        field: &mut Field,
    ) -> Result<Self> {
        ensure!(magnitude <= STRONGEST, key = "magnitude", "it must be 0 to {STRONGEST}");
        Ok(Self {
            augmenter: Augmenter::new(field, operations, EXTREMES, (filter, fill))?,
            num_ops,
            magnitude,
        })
    }

    fn warp(&self, image: &mut Tensor, random: &mut Random) -> Result<Vec<Warp>> {
        (0..self.num_ops)
            .filter_map(|_| self.augmenter.apply(image, self.magnitude, random).transpose())
            .collect()
    }
}

transform!(OnFields<RandAugment>);
