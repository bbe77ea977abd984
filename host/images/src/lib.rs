//! Image decoding and resizing, offered to plugins because both are about three times slower in
//! Wasm.

use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{F32, U8, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageReader, Rgb};
use trainer_core::{Result, Tensor, bail, ensure};

fn check_size(height: u32, width: u32, most: u64) -> Result<()> {
    let pixels = u64::from(height) * u64::from(width);
    ensure!(pixels > 0, "an image of {width}×{height} is empty");
    ensure!(pixels <= most, "{width}×{height} is more than {most} pixels (limits.image_pixels)");
    Ok(())
}

/// Whether a JPEG file lacks the marker that ends its scans. The decoder would make the rest grey.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(&[0xff, 0xd8]) else { return false };
    // The segments before the first scan may hold a whole thumbnail.
    while let &[0xff, marker, high, low, ..] = rest
        && marker != 0xda
    {
        let length =
            if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}

/// Scanners store 10 or 12 bits in 16, and little would be left of those in a byte.
fn check_depth(image: &DynamicImage) -> Result<()> {
    const FEWEST_LEVELS: u16 = 16;
    if !is_deep(image) {
        return Ok(());
    }
    let ends = |(low, high): (u16, u16), &value| (low.min(value), high.max(value));
    let (low, high) = image.to_rgb16().iter().fold((u16::MAX, 0), ends);
    ensure!(
        low == high || (high - low) >> 8 >= FEWEST_LEVELS,
        "its 16-bit values lie between {low} and {high}, and would be lost in the 8 bits that this \
         set's images have; save all of them with one depth"
    );
    Ok(())
}

/// The upright image, as bytes of `[channels, height, width]`.
pub fn decode(bytes: &[u8], channels: u32, most_pixels: u64) -> Result<Tensor> {
    let image = upright(bytes, most_pixels)?;
    check_depth(&image).and_then(|()| as_bytes(image, channels))
}

/// As [`decode`], but an image of more than 8 bits is float32, on the same scale.
pub fn decode_exact(bytes: &[u8], channels: u32, most_pixels: u64) -> Result<Tensor> {
    let image = upright(bytes, most_pixels)?;
    if !is_deep(&image) || !matches!(channels, 1 | 3) {
        return as_bytes(image, channels);
    }
    let shape = [channels, image.height(), image.width()].map(|size| size as usize);
    let (has_colour, rgb) = (image.color().has_color(), image.into_rgb32f());
    let plane = |nth: usize| rgb.pixels().map(move |pixel| 255.0 * pixel[nth]);
    let grey = |&Rgb([r, g, b]): &Rgb<f32>| 255.0 * (0.299 * r + 0.587 * g + 0.114 * b);
    let planes: Vec<_> = match channels {
        1 if has_colour => rgb.pixels().map(grey).collect(),
        _ => (0..shape[0]).flat_map(plane).collect(),
    };
    Tensor::new(shape, planes)
}

fn upright(bytes: &[u8], most_pixels: u64) -> Result<DynamicImage> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    ensure!(reader.format().is_some(), "it is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PNM image");
    ensure!(!is_cut_jpeg(bytes), "the image is truncated");
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    check_size(height, width, most_pixels)?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn is_deep(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() > image.color().channel_count()
}

fn as_bytes(image: DynamicImage, channels: u32) -> Result<Tensor> {
    let shape = [channels, image.height(), image.width()].map(|size| size as usize);
    let rgb = image.into_rgb8();
    let planes = match channels {
        // ITU-R 601 weights, as Pillow uses.
        1 => {
            let grey = |[r, g, b]: [u32; 3]| (r * 19_595 + g * 38_470 + b * 7_471 + 0x8000) >> 16;
            rgb.pixels().map(|pixel| grey(pixel.0.map(u32::from)) as u8).collect()
        }
        3 => pulp::Arch::new().dispatch(Planes::<3>(rgb.as_chunks().0)),
        _ => bail!("an image has 1 or 3 channels, not {channels}"),
    };
    Tensor::new::<u8>(shape, planes)
}

/// Pixels, to be parted into a plane for each colour with the CPU's best shuffles.
struct Planes<'a, const BYTES: usize>(&'a [[u8; BYTES]]);

impl<const BYTES: usize> pulp::WithSimd for Planes<'_, BYTES> {
    type Output = Vec<u8>;

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) -> Vec<u8> {
        let mut planes = vec![0; 3 * self.0.len()];
        let (reds, rest) = planes.split_at_mut(self.0.len());
        let (greens, blues) = rest.split_at_mut(self.0.len());
        for (((red, green), blue), pixel) in reds.iter_mut().zip(greens).zip(blues).zip(self.0) {
            [*red, *green, *blue] = [pixel[0], pixel[1], pixel[2]];
        }
        planes
    }
}

/// How [`resize`] interpolates.
#[derive(Clone, Copy)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
}

pub fn resize(
    image: &Tensor,
    [height, width]: [u32; 2],
    filter: Filter,
    most_pixels: u64,
) -> Result<Tensor> {
    let &[channels @ (1 | 3), old_height, old_width] = &image.shape[..] else {
        bail!("expected an image of [1 or 3, height, width], found {:?}", image.shape);
    };
    check_size(old_height as u32, old_width as u32, most_pixels)?;
    check_size(height, width, most_pixels)?;
    // One dimension is resized first, into a buffer that has the other as it was.
    check_size(height, old_width as u32, most_pixels)?;
    check_size(old_height as u32, width, most_pixels)?;
    let sizes = [[old_width as u32, old_height as u32], [width, height]];
    let shape = [channels, height as usize, width as usize];
    if let Ok(old) = image.values::<f32>() {
        let mut planes = Vec::<f32>::new();
        for plane in old.chunks(old_height * old_width) {
            planes.extend(resized::<F32, f32>(plane, sizes, filter)?);
        }
        return Tensor::new(shape, planes);
    }
    let old = image.values::<u8>()?;
    let planes = if channels == 1 {
        resized::<U8, _>(old, sizes, filter)?
    } else {
        // Along a row, whole pixels resize several times as fast as their planes do.
        let pixels = pulp::Arch::new().dispatch(Pixels(old));
        let pixels = resized::<U8x4, _>(pixels.as_flattened(), sizes, filter)?;
        pulp::Arch::new().dispatch(Planes::<4>(pixels.as_chunks().0))
    };
    Tensor::new(shape, planes)
}

fn resized<P: PixelTrait, T: bytemuck::Pod>(
    old: &[T],
    [[old_width, old_height], [width, height]]: [[u32; 2]; 2],
    filter: Filter,
) -> Result<Vec<T>> {
    let method = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
    };
    let mut new =
        vec![T::zeroed(); width as usize * height as usize * size_of::<P>() / size_of::<T>()];
    Resizer::new().resize_typed(
        &TypedImageRef::<P>::from_buffer(old_width, old_height, bytemuck::cast_slice(old))?,
        &mut TypedImage::from_buffer(width, height, bytemuck::cast_slice_mut(&mut new))?,
        &ResizeOptions::new().resize_alg(method).use_alpha(false),
    )?;
    Ok(new)
}

/// Three planes, to be joined into pixels with a byte to spare.
struct Pixels<'a>(&'a [u8]);

impl pulp::WithSimd for Pixels<'_> {
    type Output = Vec<[u8; 4]>;

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) -> Vec<[u8; 4]> {
        let mut pixels = vec![[0; 4]; self.0.len() / 3];
        let (reds, rest) = self.0.split_at(pixels.len());
        let (greens, blues) = rest.split_at(pixels.len());
        for (((&red, &green), &blue), pixel) in reds.iter().zip(greens).zip(blues).zip(&mut pixels)
        {
            *pixel =
                u32::to_le_bytes(u32::from(red) | u32::from(green) << 8 | u32::from(blue) << 16);
        }
        pixels
    }
}
