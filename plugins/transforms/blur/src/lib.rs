//! torchvision's `GaussianBlur`, with mirrored edges.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::geometry;
use trainer_vision::{FieldTransform, OnFields};

const LARGEST_KERNEL: usize = 255;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The kernel size in pixels: odd, and at most 255.
    #[schemars(example = 3)]
    kernel: usize,
    /// Its standard deviation: one number, or the bounds to draw it from.
    #[serde(default = "usual_sigma")]
    sigma: OneOrMany<f32>,
}

fn usual_sigma() -> OneOrMany<f32> {
    OneOrMany(vec![0.1, 2.0])
}

struct Blur {
    kernel: usize,
    sigma: [f32; 2],
}

impl FieldTransform for Blur {
    type Config = Config;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(Config { kernel, sigma }: Config, field: &mut Field) -> Result<Self> {
        ensure!(
            kernel % 2 == 1 && kernel <= LARGEST_KERNEL,
            key = "kernel",
            "it must be odd, and at most {LARGEST_KERNEL}"
        );
        let sigma = match sigma.0[..] {
            [only] => [only; 2],
            [low, high] => [low, high],
            _ => bail!(key = "sigma", "give one number, or a lower and an upper bound"),
        };
        geometry::check_range("sigma", sigma, 1000.0)?;
        ensure!(field.classes.is_empty(), key = "field", "`{}` holds classes", field.name);
        geometry::described_sides(field).map(|_| Self { kernel, sigma })
    }

    fn apply(&self, image: &mut Tensor, random: &mut Random) -> Result<Option<Move>> {
        let ([height, width], sigma) = (geometry::sides(image)?, random.between(self.sigma));
        let distances = (0..self.kernel).map(|tap| (tap as f32 - (self.kernel / 2) as f32) / sigma);
        let bell: Vec<_> = distances.map(|distance| (-0.5 * distance * distance).exp()).collect();
        let total: f32 = bell.iter().sum();
        let taps: Vec<_> = bell.iter().map(|tap| tap / total).collect();
        with_elements!(&mut image.elements, pixels => {
            pixels.chunks_mut(height * width).for_each(|plane| blur(plane, width, &taps));
        });
        Ok(None)
    }
}

transform!(OnFields<Blur>);

/// The place on an axis that `padded` shows, when `reach` mirrored places come first.
fn mirrored(padded: usize, reach: usize, size: usize) -> usize {
    let period = (2 * size - 2).max(1);
    let place = padded.abs_diff(reach) % period;
    place.min(period - place)
}

fn blur<T: Element>(plane: &mut [T], width: usize, taps: &[f32]) {
    let (height, reach) = (plane.len() / width, taps.len() / 2);
    let add = |sums: &mut [f32], tap: f32, values: &[f32]| {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += tap * value)
    };
    let mut across = vec![0.0; plane.len()];
    for (row, sums) in plane.chunks(width).zip(across.chunks_mut(width)) {
        let padded: Vec<_> = (0..width + 2 * reach)
            .map(|at| row[mirrored(at, reach, width)].to_f64() as f32)
            .collect();
        taps.iter().enumerate().for_each(|(at, &tap)| add(sums, tap, &padded[at..]));
    }
    for (y, row) in plane.chunks_mut(width).enumerate() {
        let mut sums = vec![0.0; width];
        taps.iter().enumerate().for_each(|(at, &tap)| {
            add(&mut sums, tap, &across[mirrored(y + at, reach, height) * width..])
        });
        let rounded =
            |sum: f32| if T::DTYPE == DType::Float32 { sum } else { sum.round_ties_even() };
        row.iter_mut().zip(sums).for_each(|(pixel, sum)| *pixel = T::from_f64(rounded(sum).into()));
    }
}
