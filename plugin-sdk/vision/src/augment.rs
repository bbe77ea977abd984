//! The operations that RandAugment and TrivialAugment draw from, as torchvision has them.

use trainer_sdk::prelude::*;

use crate::warp::{Affine, Fill, Interpolation, Warp};
use crate::{colour, geometry};

/// Magnitudes run from 0 to this.
pub const STRONGEST: u8 = 30;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Operation {
    Identity,
    ShearX,
    ShearY,
    TranslateX,
    TranslateY,
    Rotate,
    Brightness,
    Color,
    Contrast,
    Sharpness,
    Posterize,
    Solarize,
    AutoContrast,
    Equalize,
}

/// The operations to draw from. By default, all.
#[derive(Deserialize, JsonSchema)]
pub struct Operations(Vec<Operation>);

/// What the operations do at the strongest magnitude.
pub struct Extremes {
    pub shear: f64,
    /// In pixels, for a side of that length.
    pub translate: fn(f64) -> f64,
    pub degrees: f64,
    /// How far from 1 a factor is.
    pub factor: f64,
    pub bits_dropped: f64,
}

pub struct Augmenter {
    operations: Vec<Operation>,
    extremes: Extremes,
    filter: Interpolation,
    fill: Fill,
}

impl Augmenter {
    pub fn new(
        field: &Field,
        operations: Option<Operations>,
        extremes: Extremes,
        (filter, fill): (Interpolation, Fill),
    ) -> Result<Self> {
        use Operation::*;
        geometry::check_picture(field)?;
        ensure!(
            field.dtype == Some(DType::Uint8),
            "`{}` has more than 8 bits, and this transform needs bytes",
            field.name
        );
        let all = [
            Identity,
            ShearX,
            ShearY,
            TranslateX,
            TranslateY,
            Rotate,
            Brightness,
            Color,
            Contrast,
            Sharpness,
            Posterize,
            Solarize,
            AutoContrast,
            Equalize,
        ];
        let operations = operations.map_or(all.into(), |it| it.0);
        ensure!(!operations.is_empty(), key = "operations", "the list is empty");
        Ok(Self { operations, extremes, filter, fill })
    }

    /// Draws an operation, and its direction, and applies it.
    pub fn apply(
        &self,
        image: &mut Tensor,
        magnitude: u8,
        random: &mut Random,
    ) -> Result<Option<Warp>> {
        let operation = self.operations[random.below(self.operations.len() as u64) as usize];
        let strength = f64::from(magnitude) / f64::from(STRONGEST);
        let signed = if random.chance(0.5) { -strength } else { strength };
        let ([height, width], channels, most) =
            (geometry::sides(image)?, image.shape[0], &self.extremes);

        let shift = |side: usize| (signed * (most.translate)(side as f64)).trunc();
        let (slant, factor) =
            ((signed * most.shear).atan().to_degrees(), (1.0 + signed * most.factor) as f32);
        let from_corner = Affine { centre: [0.0; 2], ..Affine::NONE };
        let (pixels, mut affine) = (image.values_mut::<u8>()?, None);
        let area = height * width;
        match operation {
            Operation::Identity => {}
            Operation::ShearX => affine = Some(Affine { shear: [slant, 0.0], ..from_corner }),
            Operation::ShearY => affine = Some(Affine { shear: [0.0, slant], ..from_corner }),
            Operation::TranslateX => {
                affine = Some(Affine { translate: [shift(width), 0.0], ..Affine::NONE })
            }
            Operation::TranslateY => {
                affine = Some(Affine { translate: [0.0, shift(height)], ..Affine::NONE })
            }
            Operation::Rotate => {
                affine = Some(Affine { angle: signed * most.degrees, ..Affine::NONE })
            }
            Operation::Brightness => colour::adjust_brightness(pixels, factor),
            Operation::Color => colour::adjust_saturation(pixels, channels, factor),
            Operation::Contrast => colour::adjust_contrast(pixels, channels, factor),
            Operation::Sharpness => {
                pixels.chunks_mut(area).for_each(|it| colour::adjust_sharpness(it, width, factor))
            }
            Operation::Posterize => {
                let kept = u8::MAX << (strength * most.bits_dropped).round() as u8;
                pixels.iter_mut().for_each(|level| *level &= kept);
            }
            Operation::Solarize => {
                let threshold =
                    (255 * u16::from(STRONGEST - magnitude)).div_ceil(STRONGEST.into()) as u8;
                pixels
                    .iter_mut()
                    .for_each(|level| *level = if *level >= threshold { !*level } else { *level });
            }
            Operation::AutoContrast => pixels.chunks_mut(area).for_each(colour::autocontrast),
            Operation::Equalize => pixels.chunks_mut(area).for_each(colour::equalize),
        }
        affine.map(|it| it.apply(image, self.filter, self.fill)).transpose()
    }
}
