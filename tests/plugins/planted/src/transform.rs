//! Flips and shifts an image sideways at random, with its boxes or mask, and standardises it.

use trainer_sdk::prelude::*;

use self::Mistake::*;

/// The longest shift, in pixels.
const SHIFT: i64 = 2;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Mistake {
    /// Bytes are divided by 256 as integers, which leaves every image black.
    IntegerDivision,
    /// There is no epsilon under the standard deviation, so a blank image becomes NaN.
    NoEpsilon,
    /// It reads `target` even from samples to predict.
    NeedsTarget,
    /// A flipped box keeps its order of corners, so its left is beyond its right.
    FlipSwapsCorners,
    /// The image moves, and its boxes stay.
    BoxesLeftBehind,
    /// The mask draws its own flip.
    MaskFlipsAlone,
    /// The pixels that a shift uncovers get class 255, not -100.
    MaskFilledWithVoid,
    /// RGB comes out as BGR.
    SwapsChannels,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Augment {
    mistake: Option<Mistake>,
}

impl Transform for Augment {
    type Config = Self;

    fn open(config: Self, data: &mut Description) -> Result<Self> {
        let input = data.field_mut("input")?;
        ensure!(input.shape.len() == 3, "`input` must be [channels, height, width]");
        input.dtype = Some(DType::Float32);
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        let mut random = key.stream();
        let (flip, shift) = (random.chance(0.5), random.below(2 * SHIFT as u64 + 1) as i64 - SHIFT);
        let input = sample.tensor_mut("input")?;
        let (plane, width) = (input.shape[1] * input.shape[2], input.shape[2]);
        if let (Ok(bytes), true) = (input.values_mut::<u8>(), self.makes(IntegerDivision)) {
            bytes.iter_mut().for_each(|byte| *byte = (u16::from(*byte) / 256) as u8);
        }
        let pixels = input.make_float();
        self.standardise(pixels);
        move_rows(pixels, width, flip, shift, 0.0);
        if self.makes(SwapsChannels) {
            let channels: Vec<_> = pixels.rchunks(plane).flatten().copied().collect();
            pixels.copy_from_slice(&channels);
        }

        if let (Ok(boxes), false) = (sample.tensor_mut("boxes"), self.makes(BoxesLeftBehind)) {
            for [left, _, right, _] in boxes.values_mut::<f32>()?.as_chunks_mut().0 {
                let width = width as f32;
                let sides = match flip {
                    true if self.makes(FlipSwapsCorners) => [width - *left, width - *right],
                    true => [width - *right, width - *left],
                    false => [*left, *right],
                };
                [*left, *right] = sides.map(|side| (side + shift as f32).clamp(0.0, width));
            }
        }

        match sample.tensor_mut("target") {
            Ok(mask) if mask.shape.len() == 2 => {
                let flip = if self.makes(MaskFlipsAlone) { random.chance(0.5) } else { flip };
                let fill = if self.makes(MaskFilledWithVoid) { 255 } else { Field::NO_CLASS };
                move_rows(mask.values_mut()?, width, flip, shift, fill);
                Ok(())
            }
            Err(error) if self.makes(NeedsTarget) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Augment {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    fn standardise(&self, pixels: &mut [f32]) {
        let count = pixels.len() as f32;
        let mean = pixels.iter().sum::<f32>() / count;
        let variance = pixels.iter().map(|pixel| (pixel - mean).powi(2)).sum::<f32>() / count;
        let deviation = (variance + if self.makes(NoEpsilon) { 0.0 } else { 1e-6 }).sqrt();
        pixels.iter_mut().for_each(|pixel| *pixel = (*pixel - mean) / deviation);
    }
}

fn move_rows<T: Copy>(values: &mut [T], width: usize, flip: bool, shift: i64, fill: T) {
    for row in values.chunks_mut(width) {
        let mut old = row.to_vec();
        if flip {
            old.reverse();
        }
        for (column, value) in (0..).zip(row) {
            let source = usize::try_from(column - shift).ok().and_then(|at| old.get(at));
            *value = source.copied().unwrap_or(fill);
        }
    }
}
