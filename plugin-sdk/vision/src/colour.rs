//! Changes of colour, as torchvision computes them. Pixels come a channel after another.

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

fn blend<T: Level>(pixel: &mut T, other: f32, factor: f32) {
    *pixel = T::within(factor * (*pixel).into() + (1.0 - factor) * other);
}

pub fn adjust_brightness<T: Level>(pixels: &mut [T], factor: f32) {
    pixels.iter_mut().for_each(|pixel| blend(pixel, 0.0, factor));
}

pub fn adjust_contrast<T: Level>(pixels: &mut [T], channels: usize, factor: f32) {
    let grey = grey(pixels, channels);
    let mean = grey.iter().copied().map(T::to_f64).sum::<f64>() / grey.len() as f64;
    pixels.iter_mut().for_each(|pixel| blend(pixel, mean as f32, factor));
}

pub fn adjust_saturation<T: Level>(pixels: &mut [T], channels: usize, factor: f32) {
    if channels > 1 {
        let grey = grey(pixels, channels);
        for plane in pixels.chunks_mut(grey.len()) {
            plane
                .iter_mut()
                .zip(&grey)
                .for_each(|(pixel, &grey)| blend(pixel, grey.into(), factor));
        }
    }
}

/// For one channel. Its border stays as it is.
pub fn adjust_sharpness(plane: &mut [u8], width: usize, factor: f32) {
    let (old, mut columns) = (plane.to_vec(), Vec::new());
    for (rows, new) in old.windows(3 * width).step_by(width).zip(plane.chunks_mut(width).skip(1)) {
        let (above, rest) = rows.split_at(width);
        let (own, below) = rest.split_at(width);
        columns.clear();
        columns.extend(
            above
                .iter()
                .zip(own)
                .zip(below)
                .map(|((&a, &b), &c)| [a, b, c].map(u16::from).iter().sum::<u16>()),
        );
        let around = columns.iter().zip(&columns[1..]).zip(&columns[width.min(2)..]);
        for (pixel, ((left, middle), right)) in new[1..].iter_mut().zip(around) {
            let blurred = (left + middle + right + 4 * u16::from(*pixel) + 6) / 13;
            blend(pixel, blurred.into(), factor);
        }
    }
}

/// Stretches one channel to the whole range.
pub fn autocontrast(plane: &mut [u8]) {
    let (low, high) =
        plane.iter().fold((u8::MAX, 0), |(low, high), &it| (low.min(it), high.max(it)));
    if low < high {
        let step = f32::from(high - low) * (1.0 / 255.0);
        look_up(plane, std::array::from_fn(|level| ((level as f32 - f32::from(low)) / step) as u8));
    }
}

/// Flattens one channel's histogram.
pub fn equalize(plane: &mut [u8]) {
    let mut counts = [0; 256];
    plane.iter().for_each(|&level| counts[usize::from(level)] += 1);
    let brightest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    if let step @ 1.. = (plane.len() - brightest) / 255 {
        let mut darker = step / 2;
        look_up(
            plane,
            counts.map(|count| {
                darker += count;
                ((darker - count) / step).min(255) as u8
            }),
        );
    }
}

fn look_up(plane: &mut [u8], table: [u8; 256]) {
    // Each iteration of a loop checks the deadline, so each does a lot of work.
    let (runs, rest) = plane.as_chunks_mut::<16>();
    runs.iter_mut().for_each(|run| *run = run.map(|level| table[usize::from(level)]));
    rest.iter_mut().for_each(|level| *level = table[usize::from(*level)]);
}
