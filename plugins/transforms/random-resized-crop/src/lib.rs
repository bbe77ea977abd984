//! Scales a random part of an image to one size, as torchvision's `RandomResizedCrop` does.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::host::images::Filter;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry;
use trainer_vision::{FieldTransform, OnFields};

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The size of the result: one number for both sides, or `[height, width]`.
    #[schemars(example = 8)]
    size: OneOrMany<usize>,
    /// The range of the fraction of the image's area that is cropped.
    #[serde(default = "usual_scale")]
    scale: [f32; 2],
    /// The range of that part's aspect ratio, width over height.
    #[serde(default = "usual_ratio")]
    ratio: [f32; 2],
    /// How pixels are interpolated. `"bilinear"` and `"bicubic"` are antialiased.
    #[serde(default = "bilinear")]
    filter: Filter,
}

fn usual_scale() -> [f32; 2] {
    [0.08, 1.0]
}

fn usual_ratio() -> [f32; 2] {
    [3.0 / 4.0, 4.0 / 3.0]
}

fn bilinear() -> Filter {
    Filter::Bilinear
}

struct ResizedCrop {
    size: [usize; 2],
    scale: [f32; 2],
    ratio: [f32; 2],
    filter: Filter,
}

impl FieldTransform for ResizedCrop {
    type Config = Config;
    const BY_FRAME: bool = true;

    fn open(Config { size, scale, ratio, filter }: Config, field: &mut Field) -> Result<Self> {
        geometry::check_picture(field)?;
        geometry::check_range("scale", scale, 1.0)?;
        geometry::check_range("ratio", ratio, 1000.0)?;
        let size = geometry::size(&size)?;
        *geometry::described_sides(field)? = size.map(Some);
        Ok(Self { size, scale, ratio, filter })
    }

    fn apply(&self, image: &mut Tensor, random: &mut Random) -> Result<Option<Move>> {
        let sides = geometry::sides(image)?;
        let (part, corner) = match geometry::draw_rectangle(sides, self.scale, self.ratio, random) {
            Some(part) => (part, geometry::draw_corner(sides, part, random)),
            None => self.middle(sides),
        };
        let corner = corner.map(|corner| corner as isize);
        geometry::cut(image, corner, part)?;
        geometry::scale(image, self.size, self.filter)?;
        Ok(Some(Move::crop(corner, part).then(Move::resize(part, self.size))))
    }
}

impl ResizedCrop {
    /// The largest central part of an allowed shape, and its corner.
    fn middle(&self, sides: [usize; 2]) -> ([usize; 2], [usize; 2]) {
        let [height, width] = sides.map(|side| side as f32);
        let ratio = (width / height).clamp(self.ratio[0], self.ratio[1]);
        let wanted = [width / ratio, height * ratio];
        let part = [0, 1].map(|axis| (wanted[axis].round() as usize).clamp(1, sides[axis]));
        (part, [0, 1].map(|axis| (sides[axis] - part[axis]) / 2))
    }
}

transform!(OnFields<ResizedCrop>);
