//! torchvision's `RandomErasing`: blanks a rectangle of a field of `[.., height, width]`.

use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry;
use trainer_vision::{FieldTransform, OnFields};

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Erase {
    /// The range of the fraction of the image's area that is erased.
    scale: [f32; 2],
    /// The range of that part's aspect ratio, height over width.
    ratio: [f32; 2],
    /// What the part is filled with.
    value: f64,
    /// Fills it with standard normal numbers instead; float32 only.
    noise: bool,
}

impl Default for Erase {
    fn default() -> Self {
        Self { scale: [0.02, 0.33], ratio: [0.3, 3.3], value: 0.0, noise: false }
    }
}

impl FieldTransform for Erase {
    type Config = Self;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(0.5);

    fn open(config: Self, field: &mut Field) -> Result<Self> {
        geometry::check_range("scale", config.scale, 1.0)?;
        geometry::check_range("ratio", config.ratio, 1000.0)?;
        let fits =
            field.dtype != Some(DType::Uint8) || f64::from(config.value as u8) == config.value;
        ensure!(fits, key = "value", "uint8 cannot hold {}", config.value);
        let is_float = field.dtype == Some(DType::Float32);
        ensure!(
            is_float || !config.noise,
            key = "noise",
            "noise needs float32, so this must come after `normalize`"
        );
        geometry::described_sides(field).map(|_| config)
    }

    fn apply(&self, image: &mut Tensor, random: &mut Random) -> Result<Option<Move>> {
        let sides = geometry::sides(image)?;
        // Here torchvision's ratio is of height over width.
        let ratio = [self.ratio[1].recip(), self.ratio[0].recip()];
        let Some(size) = geometry::draw_rectangle(sides, self.scale, ratio, random) else {
            return Ok(None);
        };
        let [top, left] = geometry::draw_corner(sides, size, random);
        with_elements!(&mut image.elements, pixels => {
            let rows = pixels.chunks_mut(sides[0] * sides[1]).flat_map(|plane| plane.chunks_mut(sides[1]).skip(top).take(size[0]));
            for pixel in rows.flat_map(|row| &mut row[left..left + size[1]]) {
                *pixel = Element::from_f64(if self.noise { random.normal().into() } else { self.value });
            }
        });
        Ok(None)
    }
}

transform!(OnFields<Erase>);
