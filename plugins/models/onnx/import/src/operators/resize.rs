//! Interpolation, an axis at a time: each output position is a weighted sum of a few input
//! positions.

use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{MAX_INDICES, Operator};
use crate::call::{Call, along, axes, check_limit, size};

pub const OPERATORS: &[Operator] = &[(
    "Resize",
    "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
     extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
    One(resize),
)];

const MAPPINGS: [&str; 5] =
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"];
const ROUNDINGS: [&str; 4] = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];

fn resize<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let mut x = call.input(0)?;
    ensure!(!call.flag("antialias")?, "`antialias` is not supported");
    call.choice("keep_aspect_ratio_policy", &["stretch"])?;
    let all: Vec<_> = (0..x.shape().len() as i64).collect();
    let axes = axes(call.ints("axes")?.unwrap_or(&all), all.len())?;
    let sizes = call.known_ints(3)?;
    let scales: &[f32] = if sizes.is_some() { &[] } else { call.known(2)?.values()? };
    let given = sizes.map_or(scales.len(), <[_]>::len);
    ensure!(given == axes.len(), "{given} sizes or scales do not fit {} dimensions", axes.len());

    for (nth, axis) in axes.into_iter().enumerate() {
        let old = x.size(axis)? as f64;
        let (new, scale) = match sizes {
            Some(sizes) => (size(sizes[nth])?, sizes[nth] as f64 / old),
            None => ((old * f64::from(scales[nth])) as usize, scales[nth].into()),
        };
        if scale != 1.0 {
            let positions =
                source_positions(call, old, check_limit(new, MAX_INDICES, "positions")?, scale)?;
            x = interpolate(call, x, axis, &positions)?;
        }
    }
    Ok(x)
}

/// The input coordinate of each output position.
fn source_positions(call: &Call, old: f64, new: usize, scale: f64) -> Result<Vec<f64>> {
    let mapping = call.choice("coordinate_transformation_mode", &MAPPINGS)?;
    let positions = (0..new).map(|nth| {
        let (position, unrounded) = (nth as f64, old * scale);
        let centre = (position + 0.5) / scale - 0.5;
        match mapping {
            "asymmetric" => position / scale,
            "align_corners" | "pytorch_half_pixel" if new == 1 => 0.0,
            "align_corners" => position * (old - 1.0) / (new as f64 - 1.0),
            "half_pixel_symmetric" => centre + old / 2.0 * (1.0 - new as f64 / unrounded),
            _ => centre,
        }
    });
    Ok(positions.collect())
}

fn interpolate<'g>(
    call: &Call<'g>,
    x: Value<'g>,
    axis: isize,
    positions: &[f64],
) -> Result<Value<'g>> {
    let last = x.size(axis)?.saturating_sub(1) as f64;
    let take = |choose: &dyn Fn(f64) -> f64| {
        x.take(axis, call.indices(positions.iter().map(|&at| choose(at).clamp(0.0, last) as i64))?)
    };
    let mode = call.choice("mode", &["nearest", "linear", "cubic"])?;
    if mode == "nearest" {
        return match call.choice("nearest_mode", &ROUNDINGS)? {
            "floor" => take(&f64::floor),
            "ceil" => take(&f64::ceil),
            "round_prefer_floor" => take(&|at| (at - 0.5).ceil()),
            _ => take(&|at| (at + 0.5).floor()),
        };
    }

    let taps: &[f64] = if mode == "linear" { &[0.0, 1.0] } else { &[-1.0, 0.0, 1.0, 2.0] };
    let cubic_a = f64::from(call.float_or("cubic_coeff_a", -0.75)?);
    let stays_inside = call.flag("exclude_outside")?;
    let weight = |at: f64, tap: f64| match (at.floor() + tap - at).abs() {
        _ if stays_inside && !(0.0..=last).contains(&(at.floor() + tap)) => 0.0,
        gap if mode == "linear" => 1.0 - gap,
        gap @ ..=1.0 => ((cubic_a + 2.0) * gap - (cubic_a + 3.0)) * gap * gap + 1.0,
        gap => cubic_a * (((gap - 5.0) * gap + 8.0) * gap - 4.0),
    };
    let term = |tap: f64| {
        let normalized =
            |&at: &f64| weight(at, tap) / taps.iter().map(|&it| weight(at, it)).sum::<f64>();
        let weights = positions.iter().map(|at| normalized(at) as f32).collect();
        let weights = Tensor::new(along(axis, positions.len(), x.shape().len()), weights)?;
        take(&|at| at.floor() + tap)? * call.graph.constant(weights)
    };
    taps[1..].iter().try_fold(term(taps[0])?, |sum, &tap| sum + term(tap))
}
