//! Image work at native speed. An image is a uint8 tensor of `[channels, height, width]`, with
//! 1 or 3 channels. Native unit tests need this crate's `native-images` feature.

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

/// Decodes JPEG, PNG, WebP or BMP, and turns it upright as its EXIF data says.
pub fn decode(bytes: &[u8], channels: usize) -> Result<Tensor> {
    services::decode_image(bytes, channels)
}

/// Scales an image to `[height, width]`.
pub fn resize(image: Tensor, size: [usize; 2], filter: Filter) -> Result<Tensor> {
    services::resize_image(image, size, filter)
}
