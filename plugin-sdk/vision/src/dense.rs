//! Heads that predict at every point of a feature map.

use trainer_sdk::graph::Convolution;
use trainer_sdk::prelude::*;

/// Nearly every point is background, so an object starts at this probability.
pub const PRIOR: f32 = 0.01;
/// Of the logarithm of half a box's side over the stride, which keeps every box finite.
const LARGEST_GROWTH: f32 = 8.0;

/// A 1×1 convolution, as `[batch, points, outputs]`.
pub fn head<'g>(x: Value<'g>, name: &str, outputs: usize, bias: f32) -> Result<Value<'g>> {
    let weight = x.graph().parameter(
        &format!("{name}.weight"),
        &[outputs, x.size(1)?, 1, 1],
        Init::Normal((0.0, 0.01)),
    )?;
    let bias = x.graph().parameter(&format!("{name}.bias"), &[outputs], Init::Constant(bias))?;
    let maps = x.conv2d(weight, Some(bias), Convolution::default())?;
    maps.permute(&[0, 2, 3, 1])?.reshape(&[x.size(0)?, x.size(2)? * x.size(3)?, outputs])
}

/// A [`head`] that gives each point a box around it, as corners in pixels. Also gives the points,
/// as `[points, 3]`: x, y and `stride`.
pub fn boxes<'g>(x: Value<'g>, name: &str, stride: f32) -> Result<[Value<'g>; 2]> {
    let (graph, width) = (x.graph(), x.size(3)?);
    let count = x.size(2)? * width;
    let points = (0..count)
        .flat_map(|at| [(at % width) as f32 * stride, (at / width) as f32 * stride, stride]);
    let points = graph.constant(Tensor::new([count, 3], points.collect())?)?;
    let raw = head(x, name, 4, 0.0)?;
    let centres = ((raw.slice(2, 0..2)? * stride)? + points.slice(1, 0..2))?;
    let halves = (raw.slice(2, 2..4)?.minimum(LARGEST_GROWTH)?.exp()? * stride)?;
    Ok([graph.concat(&[(centres - halves)?, (centres + halves)?], 2)?, points])
}
