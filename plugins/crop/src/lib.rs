//! Cuts a window out of a field of `[.., height, width]`, which is first padded with zeros.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

/// Keeps the area of a window within 32 bits.
const MAX_SIDE: usize = 1 << 15;

#[derive(Deserialize)]
struct Config {
    field: Option<String>,
    size: OneOrMany<usize>,
    #[serde(default)]
    padding: usize,
    #[serde(default)]
    center: bool,
}

/// Pairs are `[vertical, horizontal]`.
struct Crop {
    field: String,
    size: [usize; 2],
    padding: usize,
    center: bool,
}

impl Transform for Crop {
    type Config = Config;

    fn open(
        Config { field, size, padding, center }: Config,
        data: &mut Description,
    ) -> Result<Self> {
        let size = match size.0[..] {
            [side] => [side; 2],
            [height, width] => [height, width],
            _ => bail!(key = "size", "give one number, or [height, width]"),
        };
        let valid = size.iter().all(|side| (1..=MAX_SIDE).contains(side));
        ensure!(valid, key = "size", "a side must be 1 to {MAX_SIDE}");
        ensure!(padding <= MAX_SIDE, key = "padding", "the padding must be 0 to {MAX_SIDE}");
        let crop = Self { field: field.unwrap_or_else(|| "input".into()), size, padding, center };

        let field =
            data.field_mut(&crop.field).map_err(|error| Error::config("field", error.message))?;
        let Some(sides) = field.shape.last_chunk_mut() else {
            bail!(
                "`{}` has no height and width; the csv dataset takes them as `shape`",
                crop.field
            );
        };
        if let [Some(height), Some(width)] = *sides {
            crop.slack([height, width])?;
        }
        *sides = size.map(Some);
        field.columns.clear();
        Ok(crop)
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        // An optional field may be absent.
        let Ok(image) = sample.tensor_mut(&self.field) else { return Ok(()) };
        let Some(sides @ [(1..), (1..)]) = image.shape.last_chunk_mut() else {
            bail!("shape {:?} is not that of an image", image.shape);
        };
        let mut random = key.stream();
        let corner = self.slack(*sides)?.map(|slack| {
            if self.center { half_to_even(slack) } else { random.below(slack as u64 + 1) as usize }
        });
        with_elements!(&mut image.elements, pixels => *pixels = self.cut(pixels, *sides, corner));
        *sides = self.size;
        Ok(())
    }
}

impl Crop {
    /// How far the window can move inside the padded image.
    fn slack(&self, image: [usize; 2]) -> Result<[usize; 2]> {
        let padded = image.map(|side| side.saturating_add(2 * self.padding));
        ensure!(
            self.size[0] <= padded[0] && self.size[1] <= padded[1],
            key = "size",
            "a window of {:?} does not fit an image of {image:?} with padding {}",
            self.size,
            self.padding
        );
        Ok([padded[0] - self.size[0], padded[1] - self.size[1]])
    }

    /// The window whose corner is at `[top, left]` of the padded image.
    fn cut<T: Element>(&self, pixels: &[T], image: [usize; 2], [top, left]: [usize; 2]) -> Vec<T> {
        let ([height, width], [rows, columns], padding) = (image, self.size, self.padding);
        let planes = pixels.chunks_exact(height * width);
        let mut window = vec![T::default(); planes.len().saturating_mul(rows * columns)];
        for (plane, cut) in planes.zip(window.chunks_exact_mut(rows * columns)) {
            let from = plane.chunks_exact(width).skip(top.saturating_sub(padding));
            let into = cut.chunks_exact_mut(columns).skip(padding.saturating_sub(top));
            for (from, into) in from.zip(into) {
                let from = &from[left.saturating_sub(padding).min(width)..];
                let into = &mut into[padding.saturating_sub(left).min(columns)..];
                let overlap = from.len().min(into.len());
                into[..overlap].copy_from_slice(&from[..overlap]);
            }
        }
        window
    }
}

/// Rounds as Python does, which places the window where torchvision's `CenterCrop` does.
fn half_to_even(slack: usize) -> usize {
    (slack as f64 / 2.0).round_ties_even() as usize
}

transform!(Crop);

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use trainer_sdk::testing::{classification_data, config, json};

    use super::*;

    #[test]
    fn a_window_is_part_of_the_padded_image() {
        for seed in 0..2000 {
            let mut random = Key(seed).stream();
            let mut below = |bound: usize| random.below(bound as u64) as usize;
            let ([height, width], padding) = ([1 + below(5), 1 + below(5)], below(4));
            let size = [height, width].map(|side| 1 + below(side + 2 * padding));
            let crop = Crop { field: String::new(), size, padding, center: false };
            let [top, left] = crop.slack([height, width]).unwrap().map(|slack| below(slack + 1));
            let pixels: Vec<u8> = (1..).take(2 * height * width).collect();
            for (at, pixel) in
                crop.cut(&pixels, [height, width], [top, left]).into_iter().enumerate()
            {
                let y = (top + at / size[1] % size[0]).wrapping_sub(padding);
                let x = (left + at % size[1]).wrapping_sub(padding);
                let plane = at / (size[0] * size[1]);
                let inside = y < height && x < width;
                assert_eq!(
                    pixel,
                    if inside { pixels[(plane * height + y) * width + x] } else { 0 }
                );
            }
        }
    }

    #[test]
    fn a_random_window_reaches_every_place_and_a_centred_one_stays() -> Result<()> {
        for (center, expected) in [(false, HashSet::from_iter(0..9)), (true, HashSet::from([4]))] {
            let mut data = classification_data(&[1, 3, 3], 2);
            let crop = Crop::open(config(&json!({"size": 1, "center": center}))?, &mut data)?;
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
