//! Interpolation, an axis at a time: each new place is a weighted sum of a few old ones.

use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{MOST_INDICES, Operator};
use crate::call::{Call, along, axes, few, size};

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
    ensure!(given == axes.len(), "{given} sizes or scales do not fit {} axes", axes.len());

    for (nth, axis) in axes.into_iter().enumerate() {
        let old = x.size(axis)? as f64;
        let (new, scale) = match sizes {
            Some(sizes) => (size(sizes[nth])?, sizes[nth] as f64 / old),
            None => ((old * f64::from(scales[nth])) as usize, scales[nth].into()),
        };
        if scale != 1.0 {
            let places = old_places(call, old, few(new, MOST_INDICES, "places")?, scale)?;
            x = interpolate(call, x, axis, &places)?;
        }
    }
    Ok(x)
}

/// Where each new place lies among the old ones.
fn old_places(call: &Call, old: f64, new: usize, scale: f64) -> Result<Vec<f64>> {
    let mapping = call.choice("coordinate_transformation_mode", &MAPPINGS)?;
    let places = (0..new).map(|nth| {
        let (place, unrounded) = (nth as f64, old * scale);
        let centre = (place + 0.5) / scale - 0.5;
        match mapping {
            "asymmetric" => place / scale,
            "align_corners" | "pytorch_half_pixel" if new == 1 => 0.0,
            "align_corners" => place * (old - 1.0) / (new as f64 - 1.0),
            "half_pixel_symmetric" => centre + old / 2.0 * (1.0 - new as f64 / unrounded),
            _ => centre,
        }
    });
    Ok(places.collect())
}

fn interpolate<'g>(
    call: &Call<'g>,
    x: Value<'g>,
    axis: isize,
    places: &[f64],
) -> Result<Value<'g>> {
    let last = x.size(axis)?.saturating_sub(1) as f64;
    let take = |choose: &dyn Fn(f64) -> f64| {
        x.take(axis, call.indices(places.iter().map(|&at| choose(at).clamp(0.0, last) as i64))?)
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
    let bend = f64::from(call.float_or("cubic_coeff_a", -0.75)?);
    let stays_inside = call.flag("exclude_outside")?;
    let weight = |at: f64, tap: f64| match (at.floor() + tap - at).abs() {
        _ if stays_inside && !(0.0..=last).contains(&(at.floor() + tap)) => 0.0,
        gap if mode == "linear" => 1.0 - gap,
        gap @ ..=1.0 => ((bend + 2.0) * gap - (bend + 3.0)) * gap * gap + 1.0,
        gap => bend * (((gap - 5.0) * gap + 8.0) * gap - 4.0),
    };
    let term = |tap: f64| {
        let share =
            |&at: &f64| weight(at, tap) / taps.iter().map(|&it| weight(at, it)).sum::<f64>();
        let shares = places.iter().map(|at| share(at) as f32).collect();
        let shares = Tensor::new(along(axis, places.len(), x.shape().len()), shares)?;
        take(&|at| at.floor() + tap)? * call.graph.constant(shares)
    };
    taps[1..].iter().try_fold(term(taps[0])?, |sum, &tap| sum + term(tap))
}
