//! Mirrors a field of `[.., height, width]` at random.

use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry;
use trainer_vision::{FieldTransform, OnFields};

#[derive(Deserialize, JsonSchema)]
struct Flip {
    /// `"horizontal"` mirrors left to right, and `"vertical"` top to bottom.
    #[serde(default)]
    axis: Axis,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Axis {
    #[default]
    Horizontal,
    Vertical,
}

impl FieldTransform for Flip {
    type Config = Self;
    const PROBABILITY: Option<f32> = Some(0.5);

    fn open(config: Self, field: &mut Field) -> Result<Self> {
        geometry::described_sides(field).map(|_| config)
    }

    fn apply(&self, image: &mut Tensor, _random: &mut Random) -> Result<Option<Move>> {
        let [height, width] = geometry::sides(image)?;
        with_elements!(&mut image.elements, pixels => mirror(pixels, height, width, self.axis));
        let (scale, shift) = match self.axis {
            Axis::Horizontal => ([-1.0, 1.0], [width as f32, 0.0]),
            Axis::Vertical => ([1.0, -1.0], [0.0, height as f32]),
        };
        Ok(Some(Move { scale, shift, bounds: None }))
    }
}

fn mirror<T>(pixels: &mut [T], height: usize, width: usize, axis: Axis) {
    pixels.chunks_mut(width).for_each(<[T]>::reverse);
    if let Axis::Vertical = axis {
        // Half a turn of a left-right mirror image is an upside-down one.
        pixels.chunks_mut(height * width).for_each(<[T]>::reverse);
    }
}

transform!(OnFields<Flip>);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_channel_is_mirrored_on_its_own() {
        for (axis, expected) in
            [(Axis::Horizontal, b"cbafedihglkj"), (Axis::Vertical, b"defabcjklghi")]
        {
            let mut pixels = *b"abcdefghijkl";
            mirror(&mut pixels, 2, 3, axis);
            assert_eq!(&pixels, expected);
        }
    }
}
