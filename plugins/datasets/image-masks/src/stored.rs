//! A mask's pixels as its file stores them. The host's decoder would turn a palette's indices into
//! colours, and scale greys to 8 bits.

use std::io::Cursor;

use png::ColorType;
use trainer_sdk::prelude::*;

/// As int64, so many take a quarter of a plugin's usual memory.
const MAX_PIXELS: u64 = 1 << 25;

pub struct Stored {
    /// Height and width.
    pub size: [usize; 2],
    /// Values, or else [`packed`] colours.
    pub pixels: Vec<u32>,
}

pub fn packed([red, green, blue]: [u8; 3]) -> u32 {
    u32::from_be_bytes([0, red, green, blue])
}

pub fn unpacked(colour: u32) -> [u8; 3] {
    let [_, channels @ ..] = colour.to_be_bytes();
    channels
}

pub fn is_jpeg(bytes: &[u8]) -> bool {
    bytes.starts_with(&[0xff, 0xd8])
}

fn checked_size(height: u32, width: u32) -> Result<[usize; 2]> {
    let fits = (1..=MAX_PIXELS).contains(&(u64::from(height) * u64::from(width)));
    ensure!(fits, "it is {width}×{height}, and a mask has 1 to {MAX_PIXELS} pixels");
    Ok([height as usize, width as usize])
}

impl Stored {
    /// Greys, or a palette's indices.
    pub fn values(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(b"GIF8") {
            return Ok(Self::gif(bytes)?.0);
        }
        if bytes.starts_with(b"\x89PNG")
            && let Some(mask) = Self::png(bytes)?
        {
            return Ok(mask);
        }
        let mut mask = Self::colours(bytes)?;
        for pixel in &mut mask.pixels {
            let colour @ [red, green, blue] = unpacked(*pixel);
            *pixel = if is_jpeg(bytes) {
                // JPEG blurs values, so that only black and white can be told apart.
                if green < 128 { 0 } else { 255 }
            } else {
                ensure!([green, blue] == [red; 2], "it has the colour {colour:?}; set `colors`");
                red.into()
            };
        }
        Ok(mask)
    }

    pub fn colours(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(b"GIF8") {
            let (mut mask, palette) = Self::gif(bytes)?;
            for pixel in &mut mask.pixels {
                let Some(&colour) = palette.as_chunks().0.get(*pixel as usize) else {
                    bail!("its palette has no colour {pixel}")
                };
                *pixel = packed(colour);
            }
            return Ok(mask);
        }
        let image = images::decode(bytes, 3)?;
        let size = checked_size(image.shape[1] as u32, image.shape[2] as u32)?;
        let (planes, area) = (image.values::<u8>()?, size[0] * size[1]);
        let pixels = (0..area).map(|at| packed([0, 1, 2].map(|plane| planes[plane * area + at])));
        Ok(Self { size, pixels: pixels.collect() })
    }

    /// `None` if the file has colours of its own.
    fn png(bytes: &[u8]) -> Result<Option<Self>> {
        let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info()?;
        let size = checked_size(reader.info().height, reader.info().width)?;
        let (kind, depth) = reader.output_color_type();
        if matches!(kind, ColorType::Rgb | ColorType::Rgba) {
            return Ok(None);
        }
        let mut rows = vec![0; reader.output_buffer_size().unwrap_or_default()];
        let frame = reader.next_frame(&mut rows)?;
        ensure!([frame.height, frame.width].map(|it| it as usize) == size, "it is an animation");
        let (bits, mut pixels) = (depth as usize, Vec::with_capacity(size[0] * size[1]));
        for row in rows.chunks_exact(frame.line_size) {
            let starts = (0..size[1]).map(|column| column * bits * kind.samples());
            pixels.extend(starts.map(|bit| match bits {
                16 => u32::from(u16::from_be_bytes([row[bit / 8], row[bit / 8 + 1]])),
                _ => u32::from(row[bit / 8] << (bit % 8) >> (8 - bits)),
            }));
        }
        Ok(Some(Self { size, pixels }))
    }

    /// The indices, and the palette.
    fn gif(bytes: &[u8]) -> Result<(Self, Vec<u8>)> {
        let mut decoder = gif::DecodeOptions::new().read_info(bytes)?;
        let Some(frame) = decoder.next_frame_info()? else { bail!("it has no picture") };
        let size = checked_size(frame.height.into(), frame.width.into())?;
        let (palette, mut indices) = (decoder.palette()?.to_vec(), vec![0; size[0] * size[1]]);
        decoder.read_into_buffer(&mut indices)?;
        Ok((Self { size, pixels: indices.into_iter().map(u32::from).collect() }, palette))
    }
}
