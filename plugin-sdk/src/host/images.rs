//! Image work at native speed. An image is a tensor of `[channels, height, width]`, with 1 or 3
//! channels and values from 0 to 255. Native unit tests need this crate's `native-images` feature.

use super::services;
use crate::{Result, Tensor};

/// How [`resize`] interpolates.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    /// The nearest pixel.
    Nearest,
    /// Linear along each axis.
    Bilinear,
    /// Cubic along each axis.
    Bicubic,
}

/// Decodes JPEG, PNG, WebP, BMP, GIF, TIFF or PNM to uint8, and turns it upright as its EXIF data
/// says.
pub fn decode(bytes: &[u8], channels: usize) -> Result<Tensor> {
    services::decode_image(bytes, channels)
}

/// As [`decode`], but to float32 for an image of more than 8 bits.
pub fn decode_exact(bytes: &[u8], channels: usize) -> Result<Tensor> {
    services::decode_exact_image(bytes, channels)
}

/// Scales an image of uint8 or float32 to `[height, width]`.
pub fn resize(image: Tensor, size: [usize; 2], filter: Filter) -> Result<Tensor> {
    services::resize_image(image, size, filter)
}

/// An affine map of an image of uint8 or float32, to the same size. `matrix` takes the centre of a
/// new pixel to its place in `image`, as two rows of three. What lies outside is `fill`.
pub fn warp(image: Tensor, matrix: [f64; 6], is_bilinear: bool, fill: f32) -> Result<Tensor> {
    services::warp_image(image, &matrix, is_bilinear, fill)
}
