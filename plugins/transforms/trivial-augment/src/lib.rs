//! torchvision's `TrivialAugmentWide`: one random operation, of a random magnitude.

use trainer_sdk::prelude::*;
use trainer_vision::augment::{Augmenter, Extremes, Operations, STRONGEST};
use trainer_vision::warp::{Fill, Interpolation, Warp};
use trainer_vision::{FieldTransform, OnFields};

const EXTREMES: Extremes =
    Extremes { shear: 0.99, translate: |_| 32.0, degrees: 135.0, factor: 0.99, bits_dropped: 6.0 };

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    operations: Option<Operations>,
    filter: Interpolation,
    fill: Fill,
}

struct TrivialAugment(Augmenter);

impl FieldTransform for TrivialAugment {
    type Config = Config;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(Config { operations, filter, fill }: Config, field: &mut Field) -> Result<Self> {
        Augmenter::new(field, operations, EXTREMES, (filter, fill)).map(Self)
    }

    fn warp(&self, image: &mut Tensor, random: &mut Random) -> Result<Vec<Warp>> {
        let magnitude = random.below(u64::from(STRONGEST) + 1) as u8;
        self.0.apply(image, magnitude, random).map(Vec::from_iter)
    }
}

transform!(OnFields<TrivialAugment>);
