//! Mirrors a field of `[.., height, width]` at random.

use trainer_sdk::prelude::*;

#[derive(Deserialize)]
#[serde(default)]
struct Flip {
    field: String,
    probability: f32,
    axis: Axis,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Axis {
    Horizontal,
    Vertical,
}

impl Default for Flip {
    fn default() -> Self {
        Self { field: "input".into(), probability: 0.5, axis: Axis::Horizontal }
    }
}

impl Transform for Flip {
    type Config = Self;

    fn open(config: Self, data: &mut Description) -> Result<Self> {
        let Self { ref field, probability, .. } = config;
        let valid = (0.0..=1.0).contains(&probability);
        ensure!(valid, key = "probability", "{probability} is not in [0, 1]");
        let field = data.field_mut(field).map_err(|error| Error::config("field", error.message))?;
        ensure!(
            field.shape.len() >= 2,
            "`{}` has no height and width; the csv dataset takes them as `shape`",
            field.name
        );
        field.columns.clear();
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        // An optional field may be absent.
        let Ok(image) = sample.tensor_mut(&self.field) else { return Ok(()) };
        if let [.., height @ (1..), width @ (1..)] = image.shape[..]
            && key.stream().chance(self.probability)
        {
            with_elements!(&mut image.elements, pixels => mirror(pixels, height, width, self.axis));
        }
        Ok(())
    }
}

fn mirror<T>(pixels: &mut [T], height: usize, width: usize, axis: Axis) {
    pixels.chunks_mut(width).for_each(<[T]>::reverse);
    if let Axis::Vertical = axis {
        // Half a turn of a left-right mirror image is an upside-down one.
        pixels.chunks_mut(height * width).for_each(<[T]>::reverse);
    }
}

transform!(Flip);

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
