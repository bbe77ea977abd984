//! torchvision's `RandomRotation`, about the centre and within the image's own size.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::warp::{Affine, Fill, Interpolation, Warp, angles};
use trainer_vision::{FieldTransform, OnFields, geometry};

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The angle, counter-clockwise: a number for up to that either way, or `[min, max]`.
    #[schemars(example = 15)]
    degrees: OneOrMany<f32>,
    #[serde(default)]
    filter: Interpolation,
    #[serde(default)]
    fill: Fill,
}

struct Rotate {
    degrees: [f32; 2],
    filter: Interpolation,
    fill: Fill,
}

impl FieldTransform for Rotate {
    type Config = Config;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(Config { degrees, filter, fill }: Config, field: &mut Field) -> Result<Self> {
        geometry::check_picture(field)?;
        Ok(Self { degrees: angles("degrees", &degrees, 360.0)?, filter, fill })
    }

    fn warp(&self, image: &mut Tensor, random: &mut Random) -> Result<Vec<Warp>> {
        let angle = -f64::from(random.between(self.degrees));
        Ok(vec![Affine { angle, ..Affine::NONE }.apply(image, self.filter, self.fill)?])
    }
}

transform!(OnFields<Rotate>);
