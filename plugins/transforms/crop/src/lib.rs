//! Crops a field of `[.., height, width]`, which is first padded with zeros.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry::{self, MAX_SIDE};
use trainer_vision::{FieldTransform, OnFields};

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The crop size: one number for both sides, or `[height, width]`.
    #[schemars(example = 8)]
    size: OneOrMany<usize>,
    /// Zeros added on all four sides first.
    #[serde(default)]
    padding: usize,
    /// Takes the middle, as `CenterCrop` does, and not a random place. Zeros fill what a small
    /// image lacks.
    #[serde(default)]
    center: bool,
}

struct Crop {
    size: [usize; 2],
    padding: usize,
    center: bool,
}

impl FieldTransform for Crop {
    type Config = Config;

    fn open(Config { size, padding, center }: Config, field: &mut Field) -> Result<Self> {
        ensure!(padding <= MAX_SIDE, key = "padding", "the padding must be 0 to {MAX_SIDE}");
        let (crop, sides) = (
            Self { size: geometry::size(&size)?, padding, center },
            geometry::described_sides(field)?,
        );
        if let [Some(height), Some(width)] = *sides {
            crop.padded([height, width])?;
        }
        *sides = crop.size.map(Some);
        Ok(crop)
    }

    fn apply(&self, image: &mut Tensor, random: &mut Random) -> Result<Option<Move>> {
        let padded = self.padded(geometry::sides(image)?)?;
        let corner = if self.center {
            [0, 1].map(|axis| half(padded[axis] as isize - self.size[axis] as isize))
        } else {
            geometry::draw_corner(padded, self.size, random).map(|corner| corner as isize)
        };
        let corner = corner.map(|corner| corner - self.padding as isize);
        geometry::cut(image, corner, self.size).map(|()| Some(Move::crop(corner, self.size)))
    }
}

impl Crop {
    fn padded(&self, image: [usize; 2]) -> Result<[usize; 2]> {
        let padded = image.map(|side| side.saturating_add(2 * self.padding));
        ensure!(
            self.center || self.size[0] <= padded[0] && self.size[1] <= padded[1],
            key = "size",
            "a crop of {:?} does not fit an image of {image:?} with padding {}",
            self.size,
            self.padding
        );
        Ok(padded)
    }
}

/// Rounds as torchvision's `CenterCrop` does, which also pads an image that is too small.
fn half(slack: isize) -> isize {
    if slack < 0 { slack / 2 } else { (slack as f64 / 2.0).round_ties_even() as isize }
}

transform!(OnFields<Crop>);

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use trainer_sdk::testing::{classification_data, config, json};

    use super::*;

    #[test]
    fn samples_to_predict_may_lack_a_target_that_is_named() -> Result<()> {
        let mut data = classification_data(&[1, 3, 3], 2);
        data.fields.pop();
        let mut open =
            |field| OnFields::<Crop>::open(config(&json!({"size": 1, "field": field}))?, &mut data);
        assert!(open("target").is_ok() && open("other").is_err());
        Ok(())
    }

    #[test]
    fn a_random_crop_reaches_every_offset_and_a_centre_crop_is_fixed() -> Result<()> {
        for (center, expected) in [(false, HashSet::from_iter(0..9)), (true, HashSet::from([4]))] {
            let mut data = classification_data(&[1, 3, 3], 2);
            let crop =
                OnFields::<Crop>::open(config(&json!({"size": 1, "center": center}))?, &mut data)?;
            assert_eq!(data.field("input")?.fixed_shape(), Some(vec![1, 1, 1]));
            let mut seen = HashSet::new();
            for key in (0..200).map(Key) {
                let image = Tensor::new([1, 3, 3], (0..9u8).collect())?;
                let mut sample = Sample::default().with("input", image);
                crop.map_sample(&mut sample, key)?;
                seen.insert(sample.tensor("input")?.values::<u8>()?[0]);
            }
            assert_eq!(seen, expected);
        }
        Ok(())
    }
}
