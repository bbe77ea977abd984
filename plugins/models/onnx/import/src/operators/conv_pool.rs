//! Convolution and pooling in 1D to 3D, and transposed convolution in 1D and 2D.

use std::array::from_fn;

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
struct Geometry<'a, 'g, const N: usize> {
    call: &'a Call<'g>,
    /// `N`, or 1.
    axes: usize,
    images: Value<'g>,
    image: [usize; N],
    size: [usize; N],
    stride: [usize; N],
    dilation: [usize; N],
    auto_pad: &'g str,
}

type Pooling<'g, const N: usize> = fn(Value<'g>, Window<N>) -> Result<Value<'g>>;
/// For each axis, before and after.
type Pads<const N: usize> = [[usize; 2]; N];

impl<'a, 'g, const N: usize> Geometry<'a, 'g, N> {
    fn new(call: &'a Call<'g>, x: Value<'g>) -> Result<Self> {
        let axes = x.shape().len().saturating_sub(2);
        ensure!(axes > 0, "an input of shape {:?} is not supported", x.shape());
        ensure!(axes <= N, "{} is not supported", pytorch_name(call, axes));
        let list = |name| per_axis(call.ints(name)?, axes, 1).map_err(|error| error.at(name));
        let images = as_images(x)?;
        let pixels = |images: Value| {
            let shape = images.shape();
            let pixels = shape.get(2..).and_then(|it| <[usize; N]>::try_from(it).ok());
            pixels.ok_or_else(|| {
                Error::new(format!("{shape:?} does not fit {axes} spatial dimensions"))
            })
        };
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

    fn given_pads(&self) -> Result<Pads<N>> {
        let halves = self.call.ints("pads")?.map(|all| all.split_at(all.len() / 2));
        let before: [usize; N] = per_axis(halves.map(|it| it.0), self.axes, 0)?;
        let after: [usize; N] = per_axis(halves.map(|it| it.1), self.axes, 0)?;
        Ok(from_fn(|axis| [before[axis], after[axis]]))
    }

    /// Splits padding between the two ends.
    fn split_padding(&self, total: usize) -> [usize; 2] {
        let (less, more) = (total / 2, total - total / 2);
        if self.auto_pad == "SAME_UPPER" { [less, more] } else { [more, less] }
    }

    fn pads(&self) -> Result<Pads<N>> {
        if !self.auto_pad.starts_with("SAME") {
            return self.given_pads();
        }
        Ok(from_fn(|axis| {
            let last = self.image[axis].saturating_sub(1) / self.stride[axis] * self.stride[axis];
            self.split_padding((last + self.dilated_size(axis)).saturating_sub(self.image[axis]))
        }))
    }

    /// With `ceil_mode`, a last window that starts before the end padding may overhang it.
    fn pool_pads(&self) -> Result<Pads<N>> {
        ensure!(
            self.dilation == [1; N],
            "{} with `dilation` is not supported",
            pytorch_name(self.call, self.axes)
        );
        let mut pads = self.pads()?;
        for axis in (0..N).filter(|_| self.call.flag("ceil_mode") == Ok(true)) {
            let ([before, after], stride) = (&mut pads[axis], self.stride[axis]);
            let (end, size) = (*before + self.image[axis], self.size[axis]);
            let last = (end + *after).saturating_sub(size).next_multiple_of(stride);
            if last < end {
                *after = (last + size).saturating_sub(end).max(*after);
            }
        }
        Ok(pads)
    }

    fn convolution(&self, padding: [usize; N]) -> Result<Convolution<N>> {
        let groups = size(self.call.int_or("group", 1)?)?;
        Ok(Convolution { stride: self.stride, padding, dilation: self.dilation, groups })
    }

    fn pool(
        &self,
        function: Pooling<'g, N>,
        images: Value<'g>,
        pads: Pads<N>,
        fill: f32,
    ) -> Result<Value<'g>> {
        let (images, padding) = padded(images, pads, self.size.map(|size| size / 2), fill)?;
        function(images, Window { size: self.size, stride: self.stride, padding })
    }

    fn max_pool(&self, function: Pooling<'g, N>) -> Result<Value<'g>> {
        self.result(self.pool(function, self.images, self.pool_pads()?, f32::MIN)?)
    }

    fn average_pool(&self, function: Pooling<'g, N>) -> Result<Value<'g>> {
        let pads = self.pool_pads()?;
        let means = self.pool(function, self.images, pads, 0.0)?;
        let counted = if self.call.flag("count_include_pad")? { self.pads()? } else { [[0; 2]; N] };
        if counted == pads {
            return self.result(means);
        }
        // The same pooling of ones gives the fraction of each window that counts.
        let sizes: [_; N] = from_fn(|axis| counted[axis][0] + self.image[axis] + counted[axis][1]);
        let rest = from_fn(|axis| [0, 1].map(|end| pads[axis][end] - counted[axis][end]));
        let ones = self.call.graph.full(&[&[1, 1], &sizes[..]].concat(), 1.0)?;
        self.result((means / self.pool(function, ones, rest, 0.0))?)
    }

    fn result(&self, images: Value<'g>) -> Result<Value<'g>> {
        if self.axes == 1 { images.squeeze(2) } else { Ok(images) }
    }
}

/// Such as `ConvTranspose3d`.
fn pytorch_name(call: &Call, axes: usize) -> String {
    format!("{}{axes}d", call.node.operator.replace("Average", "Avg"))
}

fn as_images(x: Value<'_>) -> Result<Value<'_>> {
    if x.shape().len() == 3 { x.unsqueeze(2) } else { Ok(x) }
}

fn per_axis<const N: usize>(
    given: Option<&[i64]>,
    axes: usize,
    default: usize,
) -> Result<[usize; N]> {
    let (mut sizes, Some(given)) = ([default; N], given) else { return Ok([default; N]) };
    ensure!(given.len() == axes, "{given:?} does not fit {axes} spatial dimensions");
    for (place, &given) in sizes[N - axes..].iter_mut().zip(given) {
        *place = crate::call::check_limit(size(given)?, 1 << 24, "pixels")?;
    }
    Ok(sizes)
}

fn is_volume(x: Value) -> bool {
    x.shape().len() > 4
}

/// An operation can pad both ends alike, up to `most`. This adds the rest, and gives its part.
fn padded<const N: usize>(
    mut images: Value<'_>,
    pads: Pads<N>,
    most: [usize; N],
    fill: f32,
) -> Result<(Value<'_>, [usize; N])> {
    let alike = from_fn(|axis| pads[axis][0].min(pads[axis][1]).min(most[axis]));
    for axis in (0..N).filter(|&axis| pads[axis] != [alike[axis]; 2]) {
        let [before, after] = pads[axis].map(|pad| pad - alike[axis]);
        images = images.pad(2 + axis as isize, before, after, fill)?;
    }
    Ok((images, alike))
}

fn conv<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    if is_volume(call.input(0)?) {
        conv_by(call, Value::conv3d)
    } else {
        conv_by(call, Value::conv2d)
    }
}

fn conv_by<'g, const N: usize>(
    call: &Call<'g>,
    function: impl Fn(Value<'g>, Value<'g>, Option<Value<'g>>, Convolution<N>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let geometry = Geometry::new(call, call.input(0)?)?;
    let (images, padding) = padded(geometry.images, geometry.pads()?, [usize::MAX; N], 0.0)?;
    let (weight, how) = (as_images(call.input(1)?)?, geometry.convolution(padding)?);
    geometry.result(function(images, weight, call.optional(2)?, how)?)
}

fn conv_transpose<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let geometry = Geometry::<2>::new(call, call.input(0)?)?;
    let (weight, bias) = (as_images(call.input(1)?)?, call.optional(2)?);
    let (mut extra, mut cuts) =
        (per_axis::<2>(call.ints("output_padding")?, geometry.axes, 0)?, geometry.given_pads()?);
    let wanted = match call.ints("output_shape")? {
        None if !geometry.auto_pad.starts_with("SAME") => None,
        None => Some([0, 1].map(|axis| geometry.image[axis].saturating_mul(geometry.stride[axis]))),
        given => Some(per_axis(given, geometry.axes, 1)?),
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
    as_float(call.input(0)?, |x| match is_volume(x) {
        true => Geometry::new(call, x)?.max_pool(Value::max_pool3d),
        false => Geometry::new(call, x)?.max_pool(Value::max_pool2d),
    })
}

fn average_pool<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    match call.input(0)? {
        x if is_volume(x) => Geometry::new(call, x)?.average_pool(Value::avg_pool3d),
        x => Geometry::new(call, x)?.average_pool(Value::avg_pool2d),
    }
}
