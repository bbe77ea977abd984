//! Brightness, as torchvision computes it.

use trainer_sdk::Element;

/// A value of an image, from 0 to 255.
pub trait Level: Element + Into<f32> {
    /// What to add first, for [`within`](Self::within) to round.
    const HALF: f32;

    /// Held to the range. A byte drops the fraction.
    fn within(value: f32) -> Self;
}

impl Level for u8 {
    const HALF: f32 = 0.5;

    fn within(value: f32) -> Self {
        value as Self
    }
}

impl Level for f32 {
    const HALF: f32 = 0.0;

    fn within(value: f32) -> Self {
        value.clamp(0.0, 255.0)
    }
}

/// The grey of each pixel of one plane, or of three.
pub fn grey<T: Level>(pixels: &[T], channels: usize) -> Vec<T> {
    if channels == 1 {
        return pixels.to_vec();
    }
    let (red, rest) = pixels.split_at(pixels.len() / 3);
    let (green, blue) = rest.split_at(red.len());
    let weigh = |((&r, &g), &b): ((&T, &T), &T)| {
        T::within(0.2989 * r.into() + 0.587 * g.into() + 0.114 * b.into())
    };
    red.iter().zip(green).zip(blue).map(weigh).collect()
}
