//! Checks that boxes and masks stay on what they mark. A bright rectangle is drawn on a dark image,
//! and sought again after the transform.

use trainer_base::Fault;
use trainer_core::{DType, Description, Key, Sample, Tensor};

use super::report::CheckResult;
use super::values::sides;
use crate::batches::{OBJECT_FIELDS, boxes, numbers, resized, rewrite};
use crate::failure::{Failure, require, unless_refused};

/// As shares of the width and the height. No flip or quarter turn leaves it near where it was.
const RECTANGLE: [f32; 4] = [0.125, 0.5625, 0.375, 0.8125];
const KEYS: u64 = 32;
/// With fewer pixels, rounding decides.
const LEAST_PIXELS: usize = 9;

fn has_mask(sample: &Sample, data: &Description) -> bool {
    let has_classes = data.field("target").is_ok_and(|it| it.classes.len() > 1);
    let fits = |mask: &Tensor| sides(sample).is_some_and(|sides| mask.shape == sides);
    has_classes && sample.tensor("target").is_ok_and(fits)
}

/// `samples` are some that reach the transform, and `map` is its `map_sample`.
pub fn check(
    samples: &[Sample],
    data: &Description,
    mut map: impl FnMut(Sample, Key) -> Result<Sample, Fault>,
    has_time: impl Fn() -> bool,
) -> CheckResult {
    let is_marked =
        |it: &&Sample| has_mask(it, data) || boxes(it).is_some_and(|all| !all.is_empty());
    let Some((sample, size)) =
        samples.iter().filter(is_marked).find_map(|it| Some((it, sides(it)?)))
    else {
        return Err(Failure::Skip("its samples have no boxes or mask"));
    };
    let had_mask = has_mask(sample, data);
    let [dark, bright] = [false, true].map(|is_drawn| painted(sample, size, had_mask, is_drawn));
    let (dark, bright, mut found) = (dark?, bright?, 0);
    for nth in (0..KEYS).take_while(|&nth| nth < 4 || has_time()) {
        // It may need more of a sample than is kept true here.
        let mut made = |it: &Sample| unless_refused(map(it.clone(), Key(0).at(nth)));
        let (Some(dark), Some(bright)) = (made(&dark)?, made(&bright)?) else { continue };
        let Some(([height, width], pixels)) = sides(&bright).zip(rectangle_in(&bright, &dark))
        else {
            continue;
        };
        found += 1;
        let mostly = |holds: &dyn Fn(usize) -> bool| {
            2 * pixels.iter().filter(|&&pixel| holds(pixel)).count() >= pixels.len()
        };
        if let Some(all @ [first, ..]) = boxes(&bright) {
            let in_a_box =
                |pixel: usize| all.iter().any(|corners| is_inside(corners, pixel, width));
            require!(
                mostly(&in_a_box),
                "an object has moved in `input`, and its box {first:?} is not on it"
            );
        }
        if let Some(mask) = bright.tensor("target").ok().filter(|_| had_mask) {
            require!(
                mask.shape != size || size == [height, width],
                "`input` is now {height} by {width}, and the mask in `target` is still {size:?}"
            );
            let (classes, background) = (numbers(mask), numbers(dark.tensor("target")?));
            let is_comparable = mask.shape == [height, width] && classes.len() == background.len();
            require!(
                !is_comparable
                    || classes == background
                    || mostly(&|at| classes[at] != background[at]),
                "an object has moved in `input`, and the mask in `target` is not on it"
            );
        }
    }
    match found {
        0 => Err(Failure::Skip("a drawn object cannot be found again in what it gives")),
        _ => Ok(format!("a drawn object keeps its marks under {found} keys")),
    }
}

fn is_inside(&[left, top, right, bottom]: &[f32; 4], pixel: usize, width: usize) -> bool {
    let [x, y] = [pixel % width, pixel / width].map(|it| it as f32 + 0.5);
    (left..=right).contains(&x) && (top..=bottom).contains(&y)
}

/// The sample with one object, which only shows if it `is_drawn`.
fn painted(
    sample: &Sample,
    [height, width]: [usize; 2],
    has_mask: bool,
    is_drawn: bool,
) -> trainer_core::Result<Sample> {
    let corners = [0, 1, 2, 3].map(|at| (RECTANGLE[at] * [width, height][at % 2] as f32).round());
    let shows = |place: usize| is_drawn && is_inside(&corners, place % (height * width), width);
    let mut sample = sample.clone();
    let image = sample.tensor_mut("input")?;
    let brightest = numbers(image).into_iter().fold(1.0, f64::max);
    let level = if image.dtype() == DType::Uint8 { 200.0 } else { brightest };
    rewrite(image, |place, _| if shows(place) { level } else { 0.0 });
    if has_mask {
        rewrite(sample.tensor_mut("target")?, |place, _| shows(place).into());
    }
    if boxes(&sample).is_some_and(|all| !all.is_empty()) {
        sample.set("boxes", Tensor::new([1, 4], corners.into())?);
        let is_of_objects = |name: &str| OBJECT_FIELDS.contains(&name);
        let of_objects = sample.tensors.iter_mut().filter(|(name, _)| is_of_objects(name));
        of_objects
            .filter(|(_, it)| it.shape.len() == 1)
            .for_each(|(_, it)| *it = resized(it, &[1], 0.0));
    }
    Ok(sample)
}

/// The pixels that the rectangle has changed, if they are few enough to be the rectangle itself.
fn rectangle_in(bright: &Sample, dark: &Sample) -> Option<Vec<usize>> {
    let area = sides(bright).filter(|it| Some(*it) == sides(dark))?.iter().product();
    let [bright, dark] = [bright, dark].map(|it| it.tensor("input").map_or(Vec::new(), numbers));
    let mut changes = vec![0.0; area];
    for (place, (bright, dark)) in bright.iter().zip(dark).enumerate() {
        changes[place % area] += (bright - dark).abs();
    }
    let most = changes.iter().copied().fold(0.0, f64::max);
    let pixels = Vec::from_iter((0..area).filter(|&pixel| changes[pixel] > most / 2.0));
    (LEAST_PIXELS..=area * 2 / 5).contains(&pixels.len()).then_some(pixels)
}
