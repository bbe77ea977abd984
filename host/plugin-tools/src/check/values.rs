//! What must be true of the values in any sample.

use trainer_core::attributes::Units;
use trainer_core::{DType, Description, Sample, Tensor};
use trainer_sandbox::FieldsAttributes;

use crate::batches::{boxes, numbers};
use crate::failure::{Failure, require};

/// It says by a NaN that an image has been rotated.
const FRAME: &str = "frame";

/// The height and width of `input`, if it is an image or a clip.
pub fn sides(sample: &Sample) -> Option<[usize; 2]> {
    match sample.tensor("input").ok()?.shape[..] {
        [_, height, width] | [1 | 3, _, height, width] => Some([height, width]),
        _ => None,
    }
}

pub fn check(
    sample: &Sample,
    data: &Description,
    attributes: &FieldsAttributes,
) -> Result<(), Failure> {
    for (name, tensor) in &sample.tensors {
        let (Ok(field), Ok(values)) = (data.field(name), tensor.values::<f32>()) else { continue };
        // Padding that is not finite may stand for a missing value.
        if field.padding.is_finite() && name != FRAME {
            let odd = values.iter().position(|value| !value.is_finite());
            require!(
                odd.is_none(),
                "`{name}` has {} at element {}",
                values[odd.unwrap_or(0)],
                odd.unwrap_or(0)
            );
        }
        if attributes.get(name).is_some_and(|it| it.units == Some(Units::Levels)) {
            let odd = values.iter().find(|value| !(-0.5..=255.5).contains(*value));
            require!(
                odd.is_none(),
                "`{name}` is in levels from 0 to 255, and has {}",
                odd.unwrap_or(&0.0)
            );
        }
        if !field.classes.is_empty() && field.dtype != Some(DType::Float32) {
            are_probabilities(name, tensor)?;
        }
    }
    let has_classes = data.field("target").is_ok_and(|it| it.classes.len() > 1);
    if let (Some([height, width]), Ok(mask)) = (sides(sample), sample.tensor("target")) {
        require!(
            !has_classes || height == width || mask.shape != [width, height],
            "`input` is {height} high and {width} wide, and its mask the other way round"
        );
    }
    boxes(sample).map_or(Ok(()), |boxes| check_boxes(sample, boxes))
}

/// Classes that have been mixed, along the first axis. Where they were ignored, all are 0.
fn are_probabilities(name: &str, tensor: &Tensor) -> Result<(), Failure> {
    let (values, places) = (numbers(tensor), tensor.shape.iter().skip(1).product());
    for place in 0..places {
        let own = values.iter().skip(place).step_by(places);
        let (sum, least) = own.fold((0.0, 0.0), |(sum, least), &it| (sum + it, it.min(least)));
        require!(least >= 0.0, "`{name}` gives a class the probability {least:.3}");
        let is_whole = (sum - 1.0).abs() < 1e-3 || sum < 1.0 && (places > 1 || sum == 0.0);
        require!(is_whole, "the probabilities in `{name}` add up to {sum:.3}");
    }
    Ok(())
}

fn check_boxes(sample: &Sample, boxes: &[[f32; 4]]) -> Result<(), Failure> {
    for corners @ &[left, top, right, bottom] in boxes {
        require!(
            left <= right && top <= bottom,
            "the box {corners:?} is not left, top, right and bottom"
        );
        if let Some([height, width]) = sides(sample) {
            require!(
                right >= 0.0 && bottom >= 0.0 && left <= width as f32 && top <= height as f32,
                "the box {corners:?} lies outside an image {width} wide and {height} high"
            );
        }
    }
    let labels = sample.tensor("labels").map_or(boxes.len(), Tensor::count);
    require!(
        labels == boxes.len(),
        "`boxes` has a length of {}, and `labels` of {labels}",
        boxes.len()
    );
    Ok(())
}
