//! A `target` that has a class for each pixel of `input`, and how it follows it through a transform.

use trainer_sdk::prelude::*;

use crate::boxes::Move;
use crate::geometry;

pub const MASK: &str = "target";

/// Whether `target` is int64 classes with the height and width of `input`.
pub fn is_described(data: &Description) -> bool {
    let (Ok(input), Ok(mask)) = (data.field("input"), data.field(MASK)) else { return false };
    let has_classes = mask.dtype == Some(DType::Int64) && !mask.classes.is_empty();
    has_classes && mask.shape.len() == 2 && input.shape.ends_with(&mask.shape)
}

/// Moves a mask as its image was moved, from a size of `before` to one of `after`. Each pixel takes
/// the class at its centre, or none if that was outside the image.
pub fn follow(mask: &mut Tensor, moved: Move, [before, after]: [[usize; 2]; 2]) -> Result<()> {
    let own = geometry::sides(mask)?;
    ensure!(own == before, "`{MASK}` is {own:?}, and `input` is {before:?}");
    let [rows, columns] = [0, 1].map(|axis| {
        sources(moved.scale[1 - axis], moved.shift[1 - axis], before[axis], after[axis])
    });
    let old = mask.values::<i64>()?;
    let classes = rows.iter().flat_map(|row| {
        let class = |(row, column): (usize, usize)| old[row * before[1] + column];
        columns.iter().map(move |column| row.zip(*column).map_or(Field::NO_CLASS, class))
    });
    *mask = Tensor::new(after, classes.collect())?;
    Ok(())
}

/// Where each place of an axis comes from. The window is rounded to whole pixels, so that the rest
/// is exact; it has a negative length in a mirror.
fn sources(scale: f32, shift: f32, before: usize, after: usize) -> Vec<Option<usize>> {
    let [start, length] = [-shift, after as f32].map(|it| i64::from((it / scale).round() as i32));
    let source = |place: i64| start + ((2 * place + 1) * length).div_euclid(2 * after as i64);
    let inside = |place| usize::try_from(source(place)).ok().filter(|&it| it < before);
    (0..after as i64).map(inside).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_cut_scaled_and_mirrored() -> Result<()> {
        const NONE: i64 = Field::NO_CLASS;
        let zoom = Move::crop([1, 1], [1, 2]).then(Move::resize([1, 2], [1, 4]));
        let mirror = Move { scale: [-1.0, 1.0], shift: [3.0, 0.0], bounds: None };
        for (moved, size, expected) in [
            (Move::crop([-1, 1], [2, 3]), [2, 3], vec![NONE, NONE, NONE, 1, 2, NONE]),
            (Move::resize([2, 3], [1, 1]), [1, 1], vec![4]),
            (zoom, [1, 4], vec![4, 4, 5, 5]),
            (mirror, [2, 3], vec![2, 1, 0, 5, 4, 3]),
        ] {
            let mut mask = Tensor::new([2, 3], (0..6i64).collect())?;
            follow(&mut mask, moved, [[2, 3], size])?;
            assert_eq!(mask, Tensor::new(size, expected)?);
        }
        Ok(())
    }
}
