//! The last two axes of a tensor, as an image's height and width. Pairs are `[vertical, horizontal]`.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::host::attributes;
use trainer_sdk::prelude::*;

/// Keeps the area of an image within 32 bits.
pub const MAX_SIDE: usize = 1 << 15;

/// The described height and width. The names of a table's columns no longer hold once they move.
pub fn described_sides(field: &mut Field) -> Result<&mut [Option<usize>; 2]> {
    field.columns.clear();
    let name = &field.name;
    let lacking = || {
        Error::new(format!(
            "`{name}` has no height and width; datasets of tables and arrays take them as `shape`"
        ))
    };
    field.shape.last_chunk_mut().ok_or_else(lacking)
}

pub fn sides(image: &Tensor) -> Result<[usize; 2]> {
    let Some(&sides @ [(1..), (1..)]) = image.shape.last_chunk() else {
        bail!("shape {:?} is not that of an image", image.shape);
    };
    Ok(sides)
}

/// Config key `size`: one number for both sides, or a height and a width.
pub fn size(OneOrMany(given): &OneOrMany<usize>) -> Result<[usize; 2]> {
    let size = match given[..] {
        [side] => [side; 2],
        [height, width] => [height, width],
        _ => bail!(key = "size", "give one number, or [height, width]"),
    };
    ensure!(
        size.iter().all(|side| (1..=MAX_SIDE).contains(side)),
        key = "size",
        "a side must be 1 to {MAX_SIDE}"
    );
    Ok(size)
}

/// Refuses a field that is not levels from 0 to 255, of `[1 or 3, height, width]`.
pub fn check_picture(field: &Field) -> Result<()> {
    let name = &field.name;
    ensure!(
        matches!(field.shape[..], [Some(1 | 3), _, _]),
        "`{name}` is not an image of [1 or 3, height, width]"
    );
    let is_levels = attributes::of_field(name).units == Some(attributes::Units::Levels);
    ensure!(
        field.dtype == Some(DType::Uint8) || is_levels && field.dtype == Some(DType::Float32),
        "`{name}` is not uint8; this transform must come before `normalize`"
    );
    Ok(())
}

/// Refuses config key `key` unless it is an increasing range up to `most`. Only a range of
/// fractions may start at 0.
pub fn check_range(key: &str, [low, high]: [f32; 2], most: f32) -> Result<()> {
    ensure!(
        (0.0 < low || low == 0.0 && most == 1.0) && 0.0 < high && low <= high && high <= most,
        key = key,
        "give a lower and an upper bound, above 0 and at most {most}"
    );
    Ok(())
}

/// A height and width that take a fraction of the image's area from `scale`, and have a width over
/// height from `ratio`, if one of ten draws fits.
pub fn draw_rectangle(
    image: [usize; 2],
    scale: [f32; 2],
    ratio: [f32; 2],
    random: &mut Random,
) -> Option<[usize; 2]> {
    (0..10).find_map(|_| {
        let area = image[0] as f32 * image[1] as f32 * random.between(scale);
        let ratio = random.between(ratio.map(f32::ln)).exp();
        let size = [area / ratio, area * ratio].map(|square| square.sqrt().round() as usize);
        (0..2).all(|axis| (1..=image[axis]).contains(&size[axis])).then_some(size)
    })
}

/// Any corner at which a window of `size` lies inside the image.
pub fn draw_corner(image: [usize; 2], size: [usize; 2], random: &mut Random) -> [usize; 2] {
    [0, 1].map(|axis| random.below((image[axis] - size[axis]) as u64 + 1) as usize)
}

/// Replaces the image by the window at `corner`, with zeros where that lies outside.
pub fn cut(image: &mut Tensor, corner: [isize; 2], size: [usize; 2]) -> Result<()> {
    let old = sides(image)?;
    with_elements!(&mut image.elements, pixels => *pixels = window(pixels, old, corner, size));
    let first = image.shape.len() - 2;
    image.shape[first..].copy_from_slice(&size);
    Ok(())
}

fn window<T: Element>(
    pixels: &[T],
    [height, width]: [usize; 2],
    corner: [isize; 2],
    [rows, columns]: [usize; 2],
) -> Vec<T> {
    let (inside, outside) =
        (corner.map(|it| it.max(0) as usize), corner.map(|it| (-it).max(0) as usize));
    let planes = pixels.chunks_exact(height * width);
    let mut window = vec![T::default(); planes.len().saturating_mul(rows * columns)];
    for (plane, cut) in planes.zip(window.chunks_exact_mut(rows * columns)) {
        let from = plane.chunks_exact(width).skip(inside[0]);
        for (from, into) in from.zip(cut.chunks_exact_mut(columns).skip(outside[0])) {
            let (from, into) =
                (&from[inside[1].min(width)..], &mut into[outside[1].min(columns)..]);
            let overlap = from.len().min(into.len());
            into[..overlap].copy_from_slice(&from[..overlap]);
        }
    }
    window
}

/// Scales a picture to `size`, through the host.
pub fn scale(image: &mut Tensor, size: [usize; 2], filter: images::Filter) -> Result<()> {
    if sides(image)? != size {
        *image = images::resize(std::mem::replace(image, Tensor::scalar(0u8)), size, filter)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_part_of_the_image_or_of_the_zeros_around_it() {
        for seed in 0..2000 {
            let mut random = Key(seed).stream();
            let mut below = |bound: u64| random.below(bound) as usize;
            let ([height, width], size) =
                ([1 + below(5), 1 + below(5)], [1 + below(9), 1 + below(9)]);
            let [top, left] = [(); 2].map(|()| below(12) as isize - 5);
            let pixels: Vec<u8> = (1..).take(2 * height * width).collect();
            for (at, pixel) in
                window(&pixels, [height, width], [top, left], size).into_iter().enumerate()
            {
                let (y, x) = (
                    (at / size[1] % size[0]).wrapping_add_signed(top),
                    (at % size[1]).wrapping_add_signed(left),
                );
                let place = (y < height && x < width)
                    .then(|| (at / (size[0] * size[1]) * height + y) * width + x);
                assert_eq!(pixel, place.map_or(0, |place| pixels[place]));
            }
        }
    }

    #[test]
    fn rectangles_have_the_requested_area_and_aspect_ratio() {
        let mut random = Key(1).stream();
        let drawn = (0..2000)
            .filter_map(|_| draw_rectangle([300, 400], [0.1, 0.3], [0.5, 2.0], &mut random));
        let drawn: Vec<_> = drawn.map(|size| size.map(|side| side as f32)).collect();
        let mean = |of: fn(&[f32; 2]) -> f32| drawn.iter().map(of).sum::<f32>() / 2000.0;
        assert!((mean(|[height, width]| height * width / 120_000.0) - 0.2).abs() < 0.005);
        assert!(mean(|[height, width]| (width / height).ln()).abs() < 0.03);
        assert!((mean(|[height, width]| (width / height).ln().abs()) - 0.347).abs() < 0.02);
    }
}
