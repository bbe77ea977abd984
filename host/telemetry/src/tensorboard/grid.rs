//! Lays out a batch of images as one picture.

use super::histogram::finite_range;

const SAMPLES: usize = 16;
/// A larger sample is thinned until its longer side fits.
const SIDE: usize = 256;
/// White pixels between samples.
const GAP: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Picture {
    pub width: usize,
    pub height: usize,
    /// 1 or 3.
    pub channels: usize,
    /// Row after row, with a pixel's channels together.
    pub pixels: Vec<u8>,
}

/// The first 16 samples of a batch `[n, c, h, w]`, with their least value black and their greatest
/// white. None unless they are images: 1 or 3 channels, and more than one row and column.
pub fn image_grid(shape: &[usize], values: &[f32]) -> Option<Picture> {
    let &[samples @ (1..), channels @ (1 | 3), rows @ (2..), columns @ (2..)] = shape else {
        return None;
    };
    let (samples, plane) = (samples.min(SAMPLES), rows.checked_mul(columns)?);
    let values = values.get(..plane.checked_mul(samples * channels)?)?;
    let (min, max) = finite_range(values).unwrap_or_default();
    // The cast makes NaN black, and so a batch of one value too.
    let shade = |value: f32| ((f64::from(value) - min) / (max - min) * 255.0).round() as u8;

    let stride = rows.max(columns).div_ceil(SIDE);
    let (tile_height, tile_width) = (rows.div_ceil(stride), columns.div_ceil(stride));
    let across = (samples - 1).isqrt() + 1;
    let width = across * (tile_width + GAP) - GAP;
    let height = samples.div_ceil(across) * (tile_height + GAP) - GAP;
    let mut pixels = vec![u8::MAX; width * height * channels];
    for (index, plane) in values.chunks(plane).enumerate() {
        let (sample, channel) = (index / channels, index % channels);
        let top = sample / across * (tile_height + GAP);
        let left = sample % across * (tile_width + GAP);
        for (y, row) in (top..).zip(plane.chunks(columns).step_by(stride)) {
            for (x, &value) in (left..).zip(row.iter().step_by(stride)) {
                pixels[(y * width + x) * channels + channel] = shade(value);
            }
        }
    }
    Some(Picture { width, height, channels, pixels })
}
