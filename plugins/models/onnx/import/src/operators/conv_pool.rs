//! 1D and 2D convolution, transposed convolution and pooling.

use trainer_sdk::graph::{Convolution, Window};
use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{Operator, as_float};
use crate::call::{Call, size};

pub const OPERATORS: &[Operator] = &[
    ("Conv", "auto_pad dilations group kernel_shape pads strides", One(conv)),
    (
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        One(conv_transpose),
    ),
    (
        "MaxPool",
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        One(max_pool),
    ),
    (
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        One(average_pool),
    ),
];

/// An operator's geometry. A 1D input is treated as an image of one row.
struct Geometry<'a, 'g> {
    call: &'a Call<'g>,
    /// 1 or 2.
    axes: usize,
    images: Value<'g>,
    image: [usize; 2],
    size: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    auto_pad: &'g str,
}

/// For each axis, before and after.
type Pads = [[usize; 2]; 2];

impl<'a, 'g> Geometry<'a, 'g> {
    fn new(call: &'a Call<'g>, x: Value<'g>) -> Result<Self> {
        let axes = x.shape().len().saturating_sub(2);
        ensure!(axes > 0, "an input of shape {:?} is not supported", x.shape());
        ensure!(axes <= 2, "{} is not supported", pytorch_name(call, axes));
        let list = |name| pair(call.ints(name)?, axes, 1).map_err(|error| error.at(name));
        let images = as_images(x)?;
        let pixels = |images: Value| Ok::<_, Error>([images.size(2)?, images.size(3)?]);
        let size = match call.optional(1)? {
            Some(weight) => pixels(as_images(weight)?)?,
            None => list("kernel_shape")?,
        };
        let (stride, dilation) = (list("strides")?, list("dilations")?);
        let is_sane =
            [size, stride, dilation].as_flattened().iter().all(|n| (1..=4096).contains(n));
        ensure!(is_sane, "kernel size, stride and dilation must be 1 to 4096");
        let auto_pad = call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        Ok(Self { call, axes, images, image: pixels(images)?, size, stride, dilation, auto_pad })
    }

    fn dilated_size(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    fn given_pads(&self) -> Result<Pads> {
        let halves = self.call.ints("pads")?.map(|all| all.split_at(all.len() / 2));
        let before = pair(halves.map(|it| it.0), self.axes, 0)?;
        let after = pair(halves.map(|it| it.1), self.axes, 0)?;
        Ok([0, 1].map(|axis| [before[axis], after[axis]]))
    }

    /// Splits padding between the two ends.
    fn split_padding(&self, total: usize) -> [usize; 2] {
        let (less, more) = (total / 2, total - total / 2);
        if self.auto_pad == "SAME_UPPER" { [less, more] } else { [more, less] }
    }

    fn pads(&self) -> Result<Pads> {
        if !self.auto_pad.starts_with("SAME") {
            return self.given_pads();
        }
        Ok([0, 1].map(|axis| {
            let last = self.image[axis].saturating_sub(1) / self.stride[axis] * self.stride[axis];
            self.split_padding((last + self.dilated_size(axis)).saturating_sub(self.image[axis]))
        }))
    }

    /// With `ceil_mode`, a last window that starts before the end padding may overhang it.
    fn pool_pads(&self) -> Result<Pads> {
        ensure!(
            self.dilation == [1, 1],
            "{} with `dilation` is not supported",
            pytorch_name(self.call, self.axes)
        );
        let mut pads = self.pads()?;
        for axis in (0..2).filter(|_| self.call.flag("ceil_mode") == Ok(true)) {
            let ([before, after], stride) = (&mut pads[axis], self.stride[axis]);
            let (end, size) = (*before + self.image[axis], self.size[axis]);
            let last = (end + *after).saturating_sub(size).next_multiple_of(stride);
            if last < end {
                *after = (last + size).saturating_sub(end).max(*after);
            }
        }
        Ok(pads)
    }

    fn convolution(&self, padding: [usize; 2]) -> Result<Convolution> {
        let groups = size(self.call.int_or("group", 1)?)?;
        Ok(Convolution { stride: self.stride, padding, dilation: self.dilation, groups })
    }

    fn pool(
        &self,
        function: fn(Value<'g>, Window) -> Result<Value<'g>>,
        images: Value<'g>,
        pads: Pads,
        fill: f32,
    ) -> Result<Value<'g>> {
        let (images, padding) = padded(images, pads, self.size.map(|size| size / 2), fill)?;
        function(images, Window { size: self.size, stride: self.stride, padding })
    }

    fn result(&self, images: Value<'g>) -> Result<Value<'g>> {
        if self.axes == 1 { images.squeeze(2) } else { Ok(images) }
    }
}

/// Such as `Conv3d`.
fn pytorch_name(call: &Call, axes: usize) -> String {
    format!("{}{axes}d", call.node.operator.replace("Average", "Avg"))
}

fn as_images(x: Value<'_>) -> Result<Value<'_>> {
    if x.shape().len() == 3 { x.unsqueeze(2) } else { Ok(x) }
}

fn pair(given: Option<&[i64]>, axes: usize, default: usize) -> Result<[usize; 2]> {
    let bounded = |given| crate::call::check_limit(size(given)?, 1 << 24, "pixels");
    match (given, axes) {
        (None, _) => Ok([default; 2]),
        (Some(&[across]), 1) => Ok([default, bounded(across)?]),
        (Some(&[down, across]), 2) => Ok([bounded(down)?, bounded(across)?]),
        (Some(given), _) => bail!("{given:?} does not fit {axes} spatial dimensions"),
    }
}

/// An operation can pad both ends alike, up to `most`. This adds the rest, and gives its part.
fn padded(
    mut images: Value<'_>,
    pads: Pads,
    most: [usize; 2],
    fill: f32,
) -> Result<(Value<'_>, [usize; 2])> {
    let alike = [0, 1].map(|axis| pads[axis][0].min(pads[axis][1]).min(most[axis]));
    for axis in (0..2).filter(|&axis| pads[axis] != [alike[axis]; 2]) {
        let [before, after] = pads[axis].map(|pad| pad - alike[axis]);
        images = images.pad(2 + axis as isize, before, after, fill)?;
    }
    Ok((images, alike))
}

fn conv<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let geometry = Geometry::new(call, call.input(0)?)?;
    let (images, padding) = padded(geometry.images, geometry.pads()?, [usize::MAX; 2], 0.0)?;
    let (weight, how) = (as_images(call.input(1)?)?, geometry.convolution(padding)?);
    geometry.result(images.conv2d(weight, call.optional(2)?, how)?)
}

fn conv_transpose<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let geometry = Geometry::new(call, call.input(0)?)?;
    let (weight, bias) = (as_images(call.input(1)?)?, call.optional(2)?);
    let (mut extra, mut cuts) =
        (pair(call.ints("output_padding")?, geometry.axes, 0)?, geometry.given_pads()?);
    let wanted = match call.ints("output_shape")? {
        None if !geometry.auto_pad.starts_with("SAME") => None,
        None => Some([0, 1].map(|axis| geometry.image[axis].saturating_mul(geometry.stride[axis]))),
        given => Some(pair(given, geometry.axes, 1)?),
    };
    for (axis, wanted) in wanted.into_iter().flatten().enumerate() {
        let last = geometry.image[axis].saturating_sub(1).saturating_mul(geometry.stride[axis]);
        let whole = last.saturating_add(geometry.dilated_size(axis) + extra[axis]);
        cuts[axis] = geometry.split_padding(whole.saturating_sub(wanted));
        extra[axis] += wanted.saturating_sub(whole);
    }

    let padding = cuts.map(|[before, after]| before.min(after));
    let mut images =
        geometry.images.conv_transpose2d(weight, bias, geometry.convolution(padding)?, extra)?;
    for (axis, [before, after]) in (2..).zip(cuts) {
        let end = images.size(axis)?.saturating_sub(after.saturating_sub(before));
        images = images.slice(axis, before.saturating_sub(after)..end)?;
    }
    geometry.result(images)
}

fn max_pool<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    as_float(call.input(0)?, |x| {
        let geometry = Geometry::new(call, x)?;
        geometry.result(geometry.pool(
            Value::max_pool2d,
            geometry.images,
            geometry.pool_pads()?,
            f32::MIN,
        )?)
    })
}

fn average_pool<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let geometry = Geometry::new(call, call.input(0)?)?;
    let pads = geometry.pool_pads()?;
    let means = geometry.pool(Value::avg_pool2d, geometry.images, pads, 0.0)?;
    let counted = if call.flag("count_include_pad")? { geometry.pads()? } else { [[0; 2]; 2] };
    if counted == pads {
        return geometry.result(means);
    }
    // The same pooling of ones gives the fraction of each window that counts.
    let [height, width] =
        [0, 1].map(|axis| counted[axis][0] + geometry.image[axis] + counted[axis][1]);
    let rest = [0, 1].map(|axis| [0, 1].map(|end| pads[axis][end] - counted[axis][end]));
    let ones = call.graph.full(&[1, 1, height, width], 1.0)?;
    geometry.result((means / geometry.pool(Value::avg_pool2d, ones, rest, 0.0))?)
}
