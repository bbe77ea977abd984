//! Samples as one picture: a row for each, a column for each stage, with their boxes and masks.

use trainer_core::{Batch, DType, Result, Sample, bail, ensure};

use super::arrays::{Array, Arrays, as_batch};
use crate::batches::{boxes, numbers, unstack};

type Colour = [u8; 3];

/// Smaller images are enlarged by a whole factor, to about this.
const LEAST_SIDE: usize = 160;
const GAP: usize = 4;
const BACKGROUND: Colour = [96; 3];
/// By class.
const COLOURS: [Colour; 6] =
    [[255, 48, 48], [48, 220, 48], [64, 128, 255], [255, 208, 0], [255, 64, 255], [0, 224, 224]];

struct Tile<'a> {
    sample: &'a Sample,
    channels: usize,
    height: usize,
    width: usize,
}

pub fn encode(arrays: &Arrays, most_pixels: u64) -> Result<Vec<u8>> {
    let columns = Vec::from_iter(stages(arrays).iter().map(unstack));
    let mut tiles =
        Vec::from_iter(columns.iter().map(|it| Vec::from_iter(it.iter().map(Tile::of))));
    tiles.retain(|column| column.iter().any(Option::is_some));
    let all = || tiles.iter().flatten().flatten();
    let Some((height, width)) = all().map(|it| it.height).max().zip(all().map(|it| it.width).max())
    else {
        bail!("at no stage is `input` an image, of [height, width] or [1 or 3, height, width]");
    };
    let zoom = (LEAST_SIDE / height.max(width)).max(1);
    let [down, across] = [height, width].map(|side| side * zoom + GAP);
    let (height, width) = (down * tiles[0].len(), across * tiles.len());
    ensure!(
        (height * width) as u64 <= most_pixels,
        "it would have over {most_pixels} pixels (limits.image_pixels)"
    );

    let mut pixels = vec![BACKGROUND; height * width];
    for (column, tiles) in tiles.iter().enumerate() {
        for (row, tile) in
            tiles.iter().enumerate().filter_map(|(row, it)| Some((row, it.as_ref()?)))
        {
            tile.draw(zoom, |x, y, colour| {
                pixels[(row * down + y) * width + column * across + x] = colour
            });
        }
    }
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width.try_into()?, height.try_into()?);
    encoder.set_color(png::ColorType::Rgb);
    encoder.write_header()?.write_image_data(pixels.as_flattened())?;
    Ok(file)
}

fn stages(Arrays(all): &Arrays) -> Vec<Batch> {
    let tensors = Vec::from_iter(all.iter().filter_map(|(name, array)| match array {
        Array::Tensor(tensor) => name.split_once('/').map(|(stage, field)| (stage, field, tensor)),
        _ => None,
    }));
    let batches = tensors.chunk_by(|one, other| one.0 == other.0).map(|stage| {
        as_batch(stage.iter().map(|&(_, field, tensor)| (field.into(), tensor.clone())).collect())
    });
    batches.flatten().collect()
}

impl<'a> Tile<'a> {
    fn of(sample: &'a Sample) -> Option<Self> {
        let (channels, height, width) = match sample.tensor("input").ok()?.shape[..] {
            [height @ (1..), width @ (1..)] => (1, height, width),
            [channels @ (1 | 3), height @ (1..), width @ (1..)] => (channels, height, width),
            [channels @ (1 | 3), (1..), height @ (1..), width @ (1..)] => (channels, height, width),
            _ => return None,
        };
        Some(Self { sample, channels, height, width })
    }

    fn values(&self, field: &str) -> Vec<f64> {
        self.sample.tensor(field).map_or(Vec::new(), numbers)
    }

    fn draw(&self, zoom: usize, mut put: impl FnMut(usize, usize, Colour)) {
        let Self { sample, channels, height, width } = *self;
        let clip = self.values("input");
        // Of a clip, the last frame, which has the boxes.
        let planes = clip.chunks(clip.len() / channels);
        let levels = Vec::from_iter(planes.map(|it| &it[it.len() - height * width..])).concat();
        let finite = || levels.iter().copied().filter(|it| it.is_finite());
        // Floats have no fixed range, so they are stretched from black to white.
        let (least, most) = match sample.tensor("input").is_ok_and(|it| it.dtype() == DType::Uint8)
        {
            true => (0.0, 255.0),
            false => (finite().fold(f64::MAX, f64::min), finite().fold(f64::MIN, f64::max)),
        };
        let is_mask = sample
            .tensor("target")
            .is_ok_and(|it| it.shape == [height, width] && it.dtype() != DType::Float32);
        let mask = if is_mask { self.values("target") } else { Vec::new() };
        let colour_of = |class: f64| COLOURS[class as usize % COLOURS.len()];
        for (y, x) in (0..height * zoom).flat_map(|y| (0..width * zoom).map(move |x| (y, x))) {
            let at = y / zoom * width + x / zoom;
            let tint = mask.get(at).filter(|&&class| class > 0.0).map(|&class| colour_of(class));
            let level = |channel: usize| {
                let own =
                    (levels[channel % channels * height * width + at] - least) / (most - least);
                let own = (255.0 * own).round() as u8;
                tint.map_or(own, |tint| own.midpoint(tint[channel]))
            };
            put(x, y, [0, 1, 2].map(level));
        }

        let labels = self.values("labels");
        for (nth, corners) in boxes(sample).unwrap_or_default().iter().enumerate() {
            let colour = colour_of(labels.get(nth).copied().unwrap_or(0.0));
            let [left, top, right, bottom] = [0, 1, 2, 3].map(|side| {
                ((corners[side] * zoom as f32) as usize).min([width, height][side % 2] * zoom - 1)
            });
            (left..=right).for_each(|x| [top, bottom].into_iter().for_each(|y| put(x, y, colour)));
            (top..=bottom).for_each(|y| [left, right].into_iter().for_each(|x| put(x, y, colour)));
        }
    }
}
