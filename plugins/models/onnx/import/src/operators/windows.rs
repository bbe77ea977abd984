//! Convolution and pooling, along one axis or two.

use trainer_sdk::graph::{Convolution, Window};
use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{Operator, as_float};
use crate::call::{Call, size};

pub const OPERATORS: &[Operator] = &[
    ("Conv", "auto_pad dilations group kernel_shape pads strides", One(convolve)),
    (
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        One(spread),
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

/// An operator's geometry. A signal with one axis is an image of one row.
struct Slide<'a, 'g> {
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
type Margins = [[usize; 2]; 2];

impl<'a, 'g> Slide<'a, 'g> {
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
        ensure!(is_sane, "window, stride and dilation must be 1 to 4096");
        let auto_pad = call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        Ok(Self { call, axes, images, image: pixels(images)?, size, stride, dilation, auto_pad })
    }

    fn reach(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    fn given_margins(&self) -> Result<Margins> {
        let halves = self.call.ints("pads")?.map(|all| all.split_at(all.len() / 2));
        let before = pair(halves.map(|it| it.0), self.axes, 0)?;
        let after = pair(halves.map(|it| it.1), self.axes, 0)?;
        Ok([0, 1].map(|axis| [before[axis], after[axis]]))
    }

    /// Shares an amount between the two ends.
    fn shared(&self, total: usize) -> [usize; 2] {
        let (less, more) = (total / 2, total - total / 2);
        if self.auto_pad == "SAME_UPPER" { [less, more] } else { [more, less] }
    }

    fn margins(&self) -> Result<Margins> {
        if !self.auto_pad.starts_with("SAME") {
            return self.given_margins();
        }
        Ok([0, 1].map(|axis| {
            let last = self.image[axis].saturating_sub(1) / self.stride[axis] * self.stride[axis];
            self.shared((last + self.reach(axis)).saturating_sub(self.image[axis]))
        }))
    }

    /// With `ceil_mode`, a last window that starts before the far margin may hang over it.
    fn pool_margins(&self) -> Result<Margins> {
        ensure!(
            self.dilation == [1, 1],
            "{} with `dilation` is not supported",
            pytorch_name(self.call, self.axes)
        );
        let mut margins = self.margins()?;
        for axis in (0..2).filter(|_| self.call.flag("ceil_mode") == Ok(true)) {
            let ([before, after], stride) = (&mut margins[axis], self.stride[axis]);
            let (end, size) = (*before + self.image[axis], self.size[axis]);
            let last = (end + *after).saturating_sub(size).next_multiple_of(stride);
            if last < end {
                *after = (last + size).saturating_sub(end).max(*after);
            }
        }
        Ok(margins)
    }

    fn convolution(&self, padding: [usize; 2]) -> Result<Convolution> {
        let groups = size(self.call.int_or("group", 1)?)?;
        Ok(Convolution { stride: self.stride, padding, dilation: self.dilation, groups })
    }

    fn pool(
        &self,
        function: fn(Value<'g>, Window) -> Result<Value<'g>>,
        images: Value<'g>,
        margins: Margins,
        fill: f32,
    ) -> Result<Value<'g>> {
        let (images, padding) = padded(images, margins, self.size.map(|size| size / 2), fill)?;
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
    let bounded = |given| crate::call::few(size(given)?, 1 << 24, "pixels");
    match (given, axes) {
        (None, _) => Ok([default; 2]),
        (Some(&[across]), 1) => Ok([default, bounded(across)?]),
        (Some(&[down, across]), 2) => Ok([bounded(down)?, bounded(across)?]),
        (Some(given), _) => bail!("{given:?} does not fit {axes} axes"),
    }
}

/// An operation can pad both ends alike, up to `most`. This adds the rest, and gives its part.
fn padded(
    mut images: Value<'_>,
    margins: Margins,
    most: [usize; 2],
    fill: f32,
) -> Result<(Value<'_>, [usize; 2])> {
    let alike = [0, 1].map(|axis| margins[axis][0].min(margins[axis][1]).min(most[axis]));
    for axis in (0..2).filter(|&axis| margins[axis] != [alike[axis]; 2]) {
        let [before, after] = margins[axis].map(|margin| margin - alike[axis]);
        images = images.pad(2 + axis as isize, before, after, fill)?;
    }
    Ok((images, alike))
}

fn convolve<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let slide = Slide::new(call, call.input(0)?)?;
    let (images, padding) = padded(slide.images, slide.margins()?, [usize::MAX; 2], 0.0)?;
    let (weight, how) = (as_images(call.input(1)?)?, slide.convolution(padding)?);
    slide.result(images.conv2d(weight, call.optional(2)?, how)?)
}

fn spread<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let slide = Slide::new(call, call.input(0)?)?;
    let (weight, bias) = (as_images(call.input(1)?)?, call.optional(2)?);
    let (mut extra, mut cuts) =
        (pair(call.ints("output_padding")?, slide.axes, 0)?, slide.given_margins()?);
    let wanted = match call.ints("output_shape")? {
        None if !slide.auto_pad.starts_with("SAME") => None,
        None => Some([0, 1].map(|axis| slide.image[axis].saturating_mul(slide.stride[axis]))),
        given => Some(pair(given, slide.axes, 1)?),
    };
    for (axis, wanted) in wanted.into_iter().flatten().enumerate() {
        let last = slide.image[axis].saturating_sub(1).saturating_mul(slide.stride[axis]);
        let whole = last.saturating_add(slide.reach(axis) + extra[axis]);
        cuts[axis] = slide.shared(whole.saturating_sub(wanted));
        extra[axis] += wanted.saturating_sub(whole);
    }

    let padding = cuts.map(|[before, after]| before.min(after));
    let mut images =
        slide.images.conv_transpose2d(weight, bias, slide.convolution(padding)?, extra)?;
    for (axis, [before, after]) in (2..).zip(cuts) {
        let end = images.size(axis)?.saturating_sub(after.saturating_sub(before));
        images = images.slice(axis, before.saturating_sub(after)..end)?;
    }
    slide.result(images)
}

fn max_pool<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    as_float(call.input(0)?, |x| {
        let slide = Slide::new(call, x)?;
        slide.result(slide.pool(
            Value::max_pool2d,
            slide.images,
            slide.pool_margins()?,
            f32::MIN,
        )?)
    })
}

fn average_pool<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let slide = Slide::new(call, call.input(0)?)?;
    let margins = slide.pool_margins()?;
    let means = slide.pool(Value::avg_pool2d, slide.images, margins, 0.0)?;
    let counted = if call.flag("count_include_pad")? { slide.margins()? } else { [[0; 2]; 2] };
    if counted == margins {
        return slide.result(means);
    }
    // The same pooling of ones gives the share of each window that counts.
    let [height, width] =
        [0, 1].map(|axis| counted[axis][0] + slide.image[axis] + counted[axis][1]);
    let rest = [0, 1].map(|axis| [0, 1].map(|end| margins[axis][end] - counted[axis][end]));
    let ones = call.graph.full(&[1, 1, height, width], 1.0)?;
    slide.result((means / slide.pool(Value::avg_pool2d, ones, rest, 0.0))?)
}
