//! Rotating, shifting, scaling and shearing an image within its own size, as torchvision's `affine`
//! does.

use std::mem;

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

use crate::boxes::{FRAME, Move, move_boxes};
use crate::geometry;
use crate::masks::MASK;

/// How pixels are interpolated.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interpolation {
    #[default]
    Nearest,
    Bilinear,
}

/// The level, from 0 to 255, of what lay outside the image.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Fill(u8);

/// The arguments of torchvision's `affine`. Pairs are `[x, y]`, and angles are in degrees.
#[derive(Clone, Copy)]
pub struct Affine {
    /// Clockwise.
    pub angle: f64,
    pub translate: [f64; 2],
    pub scale: f64,
    pub shear: [f64; 2],
    /// As fractions of the width and the height.
    pub centre: [f64; 2],
}

impl Affine {
    pub const NONE: Self =
        Self { angle: 0.0, translate: [0.0; 2], scale: 1.0, shear: [0.0; 2], centre: [0.5; 2] };

    pub fn apply(
        self,
        image: &mut Tensor,
        filter: Interpolation,
        Fill(fill): Fill,
    ) -> Result<Warp> {
        let [height, width] = geometry::sides(image)?.map(|side| side as f64);
        let [angle, across, down] = [self.angle, self.shear[0], self.shear[1]].map(f64::to_radians);
        // The columns of a rotation that follows a vertical shear, and then a horizontal one.
        let first = [(angle - down).cos(), (angle - down).sin()].map(|it| it / down.cos());
        let second =
            [-first[0] * across.tan() - angle.sin(), -first[1] * across.tan() + angle.cos()];
        let centre = [self.centre[0] * width, self.centre[1] * height];
        let rows = [0, 1].map(|axis| {
            let [a, b] = [first[axis], second[axis]].map(|it| it * self.scale);
            [a, b, centre[axis] + self.translate[axis] - a * centre[0] - b * centre[1]]
        });
        let (warp, is_bilinear) =
            (Warp { rows, bounds: [width, height] }, filter == Interpolation::Bilinear);
        let old = mem::replace(image, Tensor::scalar(0u8));
        *image = images::warp(old, warp.inverse(), is_bilinear, fill.into())?;
        Ok(warp)
    }
}

/// Where an [`Affine`] has taken an image's coordinates.
pub struct Warp {
    rows: [[f64; 3]; 2],
    bounds: [f64; 2],
}

impl Warp {
    fn inverse(&self) -> [f64; 6] {
        let [[a, b, c], [d, e, f]] = self.rows;
        [e, -b, b * f - c * e, -d, a, c * d - a * f].map(|it| it / (a * e - b * d))
    }

    /// Moves a sample's mask, frame and boxes. A box becomes the least one around its moved
    /// corners.
    pub(crate) fn follow(&self, sample: &mut Sample, has_mask: bool) -> Result<()> {
        if has_mask && let Ok(mask) = sample.tensor_mut(MASK) {
            let sides = geometry::sides(mask)?;
            let plane = Tensor::new([1, sides[0], sides[1]], mask.make_float().to_vec())?;
            let moved = images::warp(plane, self.inverse(), false, Field::NO_CLASS as f32)?;
            *mask =
                Tensor::new(sides, moved.values::<f32>()?.iter().map(|&it| it as i64).collect())?;
        }
        if let Ok(frame) = sample.tensor_mut(FRAME) {
            let [[a, b, c], [d, e, f]] = self.rows.map(|row| row.map(|it| it as f32));
            let scale = if b == 0.0 && d == 0.0 { [a, e] } else { [f32::NAN; 2] };
            *frame = Move::from_frame(frame.values()?)?
                .then(Move { scale, shift: [c, f], bounds: None })
                .to_tensor();
        }
        let moved = |corners: [f32; 4]| {
            let [left, top, right, bottom] = corners.map(f64::from);
            let [[left, right], [top, bottom]] = [0, 1].map(|axis| {
                let [a, b, c] = self.rows[axis];
                let ends = [f64::min, f64::max]
                    .map(|end| end(a * left, a * right) + end(b * top, b * bottom) + c);
                ends.map(|it| it.clamp(0.0, self.bounds[axis]) as f32)
            });
            [left, top, right, bottom]
        };
        move_boxes(sample, moved, true)
    }
}

/// A config key of degrees: one number for either way, or a range.
pub fn angles(key: &str, OneOrMany(given): &OneOrMany<f32>, most: f32) -> Result<[f32; 2]> {
    let [low, high] = match given[..] {
        [reach] => [-reach, reach],
        [low, high] => [low, high],
        _ => bail!(key = key, "give one number, or a lower and an upper bound"),
    };
    let fits = -most <= low && low <= high && high <= most;
    ensure!(fits, key = key, "{low} to {high} is not a range within {most} degrees of 0");
    Ok([low, high])
}
