//! torchvision's `RandomAffine`.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::warp::{Affine, Fill, Interpolation, Warp, angles};
use trainer_vision::{FieldTransform, OnFields, geometry};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("examples" = [{ "degrees": 15, "translate": [0.1, 0.1] }]))]
struct Config {
    /// The angle, clockwise: a number for up to that either way, or `[min, max]`.
    degrees: OneOrMany<f32>,
    /// The largest shifts, as fractions of the width and of the height.
    translate: [f32; 2],
    /// The range of the scale.
    scale: [f32; 2],
    /// The horizontal shear, in degrees, given as the angle is.
    shear: OneOrMany<f32>,
    /// The vertical shear, likewise.
    shear_y: OneOrMany<f32>,
    filter: Interpolation,
    fill: Fill,
}

impl Default for Config {
    fn default() -> Self {
        let ([degrees, shear, shear_y], (filter, fill)) =
            ([(); 3].map(|()| OneOrMany(vec![0.0])), Default::default());
        Self { degrees, translate: [0.0; 2], scale: [1.0; 2], shear, shear_y, filter, fill }
    }
}

struct RandomAffine {
    config: Config,
    degrees: [f32; 2],
    shears: [[f32; 2]; 2],
}

impl FieldTransform for RandomAffine {
    type Config = Config;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(config: Config, field: &mut Field) -> Result<Self> {
        geometry::check_picture(field)?;
        geometry::check_range("scale", config.scale, 1000.0)?;
        let are_fractions = config.translate.iter().all(|it| (0.0..=1.0).contains(it));
        ensure!(are_fractions, key = "translate", "each must be in [0, 1]");
        let shears =
            [angles("shear", &config.shear, 89.0)?, angles("shear_y", &config.shear_y, 89.0)?];
        Ok(Self { degrees: angles("degrees", &config.degrees, 360.0)?, shears, config })
    }

    fn warp(&self, image: &mut Tensor, random: &mut Random) -> Result<Vec<Warp>> {
        let (Config { translate, scale, filter, fill, .. }, [height, width]) =
            (&self.config, geometry::sides(image)?);
        let mut draw = |range| f64::from(random.between(range));
        let shifts = [translate[0] * width as f32, translate[1] * height as f32];
        let affine = Affine {
            angle: draw(self.degrees),
            translate: shifts.map(|most| draw([-most, most]).round()),
            scale: draw(*scale),
            shear: self.shears.map(draw),
            ..Affine::NONE
        };
        Ok(vec![affine.apply(image, *filter, *fill)?])
    }
}

transform!(OnFields<RandomAffine>);
