//! The type of each operation's result. What passes here cannot make a kernel go out of bounds.

use crate::op::{Binary, Op, Reduce};
use crate::tensor::checked_count;
use crate::{DType, MAX_ELEMENTS, Result, TensorType, bail, ensure};

/// The shape that two shapes broadcast to, by NumPy's rule.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(
            *size == other || *size == 1 || other == 1,
            "shapes {a:?} and {b:?} do not broadcast"
        );
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

impl Op {
    /// The type of the result, or why these inputs do not fit.
    pub fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        let result = infer(self, inputs)?;
        checked_count(&result.shape)?;
        Ok(result)
    }
}

fn infer(op: &Op, inputs: &[&TensorType]) -> Result<TensorType> {
    let reshaped = |x: &TensorType, shape| TensorType { dtype: x.dtype, shape };
    Ok(match (op, inputs) {
        (Op::Unary { .. } | Op::Gelu { .. }, [x]) => TensorType::float(floats(x)?),
        (Op::Binary { function }, [a, b]) => {
            if matches!(function, Binary::Div | Binary::Pow) {
                floats(a)?;
            }
            joined(a, b)?
        }
        (Op::Compare { .. }, [a, b]) => TensorType::new(DType::Uint8, joined(a, b)?.shape),
        (Op::Select, [condition, a, b]) => {
            ensure!(condition.dtype == DType::Uint8, "the condition must be uint8");
            reshaped(a, broadcast_shapes(&condition.shape, &joined(a, b)?.shape)?)
        }
        (Op::Cast { to }, [x]) => TensorType::new(*to, x.shape.clone()),
        (Op::StopGradient, [x]) => (*x).clone(),
        (Op::Reduce { function, axes, keep_axes }, [x]) => reduce(x, *function, axes, *keep_axes)?,
        (Op::Argmax { axis }, [x]) => {
            TensorType::new(DType::Int64, reduce(x, Reduce::Max, &[*axis], false)?.shape)
        }
        (&Op::TopK { axis, count, .. }, [x]) => {
            let length = size(x, axis)?;
            floats(x)?;
            ensure!(count <= length, "cannot take the top {count} of {length} elements");
            TensorType::new(DType::Int64, resized(x, axis, count).shape)
        }
        (Op::Softmax { axis } | Op::LogSoftmax { axis }, [x]) => {
            size(x, *axis)?;
            TensorType::float(floats(x)?)
        }
        (Op::Reshape { shape }, [x]) => {
            ensure!(checked_count(shape)? == x.count(), "cannot reshape to {shape:?}");
            reshaped(x, shape.clone())
        }
        (Op::Permute { axes }, [x]) => {
            ensure!(axes.len() == x.shape.len(), "{axes:?} must list every dimension");
            distinct_axes(x, axes)?;
            reshaped(x, axes.iter().map(|&axis| x.shape[axis]).collect())
        }
        (Op::Broadcast { shape }, [x]) => {
            ensure!(broadcast_shapes(&x.shape, shape)? == *shape, "cannot broadcast to {shape:?}");
            reshaped(x, shape.clone())
        }
        (&Op::Slice { axis, start, count, step }, [x]) => slice(x, axis, start, count, step)?,
        (Op::Concat { axis }, [first, rest @ ..]) => concat(first, rest, *axis)?,
        (Op::Pad { axis, before, after, .. }, [x]) => {
            resized(x, *axis, size(x, *axis)?.saturating_add(*before).saturating_add(*after))
        }
        (Op::Gather { axis }, [x, indices]) => {
            indexable(x, indices, *axis)?;
            let fits = resized(x, *axis, size(indices, *axis)?).shape == indices.shape;
            ensure!(fits, "the indices must match the values in every dimension but {axis}");
            reshaped(x, indices.shape.clone())
        }
        (Op::Take { axis }, [x, indices]) => {
            indexable(x, indices, *axis)?;
            reshaped(x, [&x.shape[..*axis], &indices.shape, &x.shape[axis + 1..]].concat())
        }
        (Op::Matmul, [a, b]) => matmul(floats(a)?, floats(b)?)?,
        (Op::Linear, [x, weight, bias @ ..]) if bias.len() <= 1 => linear(x, weight, bias)?,
        (&Op::Conv2d { stride, padding, dilation, groups }, [x, weight, bias @ ..])
            if bias.len() <= 1 =>
        {
            conv(x, weight, bias, [stride, padding, dilation], groups)?
        }
        (&Op::Conv3d { stride, padding, dilation, groups }, [x, weight, bias @ ..])
            if bias.len() <= 1 =>
        {
            conv(x, weight, bias, [stride, padding, dilation], groups)?
        }
        (
            &Op::ConvTranspose2d { stride, padding, output_padding, dilation, groups },
            [x, weight, bias @ ..],
        ) if bias.len() <= 1 => {
            let ((batch, channels, image), (taken, each, kernel)) = (images(x)?, images(weight)?);
            ensure!(weight.count() > 0, "the weight is empty");
            ensure!(
                taken == channels && channels.checked_rem(groups) == Some(0),
                "the weight does not fit {channels} channels in {groups} groups"
            );
            let out = each * groups;
            per_channel(bias, out)?;
            let [height, width] = conv_transpose_output_size(
                image,
                kernel,
                stride,
                padding,
                output_padding,
                dilation,
            )?;
            TensorType::float([batch, out, height, width])
        }
        (&Op::Pool2d { size, stride, padding, .. }, [x]) => pool(x, [size, stride, padding])?,
        (&Op::Pool3d { size, stride, padding, .. }, [x]) => pool(x, [size, stride, padding])?,
        (&Op::RoiAlign { size, scale, sampling_ratio, .. }, [x, boxes, mask @ ..])
            if mask.len() <= 1 =>
        {
            let (batch, channels, image @ [_, _]) = images(x)?;
            check_kernel([size, [1; 2], [1; 2]], [0; 2])?;
            ensure!(!image.contains(&0), "the images are empty");
            ensure!(scale > 0.0 && scale.is_finite(), "the scale must be above 0");
            ensure!(sampling_ratio <= 64, "the sampling ratio can be at most 64");
            let leading = box_rows(boxes, mask)?;
            ensure!(matches!(*leading, [n, _] if n == batch), "expected boxes [{batch}, k, 4]");
            TensorType::float([leading, &[channels], &size].concat())
        }
        (Op::Nms { threshold }, [boxes, mask]) => {
            ensure!((0.0..=1.0).contains(threshold), "threshold {threshold} is not in [0, 1]");
            TensorType::new(DType::Uint8, box_rows(boxes, &[mask])?)
        }
        (Op::BatchNorm { epsilon }, [x, rest @ ..]) if matches!(rest.len(), 2 | 4) => {
            ensure!(*epsilon > 0.0, "epsilon must be above 0");
            per_channel(rest, size(x, 1)?)?;
            TensorType::float(floats(x)?)
        }
        (Op::LayerNorm { epsilon }, [x, affine @ ..]) if affine.len() == 2 => {
            ensure!(*epsilon > 0.0, "epsilon must be above 0");
            per_channel(affine, size(x, x.shape.len().saturating_sub(1))?)?;
            TensorType::float(floats(x)?)
        }
        (Op::Attention { .. }, [queries, keys, values]) => attention(queries, keys, values)?,
        (Op::Dropout { probability }, [x]) => {
            ensure!((0.0..1.0).contains(probability), "probability {probability} is not in [0, 1)");
            TensorType::float(floats(x)?)
        }
        (Op::Random { shape, .. }, []) => TensorType::float(shape.clone()),
        _ => bail!("it does not take {} inputs", inputs.len()),
    })
}

fn floats(x: &TensorType) -> Result<&[usize]> {
    ensure!(x.dtype == DType::Float32, "expected float32, found {}; cast it first", x.dtype);
    Ok(&x.shape)
}

/// The batch, the channels and the rest.
fn images<const N: usize>(x: &TensorType) -> Result<(usize, usize, [usize; N])> {
    let Some((&[batch, channels], &image)) = floats(x)?.split_last_chunk() else {
        bail!("expected a {}D tensor, found {:?}", N + 2, x.shape)
    };
    Ok((batch, channels, image))
}

fn size(x: &TensorType, axis: usize) -> Result<usize> {
    ensure!(axis < x.shape.len(), "shape {:?} has no dimension {axis}", x.shape);
    Ok(x.shape[axis])
}

fn resized(x: &TensorType, axis: usize, size: usize) -> TensorType {
    let mut result = x.clone();
    result.shape[axis] = size;
    result
}

fn joined(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    ensure!(a.dtype == b.dtype, "dtypes {} and {} differ; cast one", a.dtype, b.dtype);
    Ok(TensorType::new(a.dtype, broadcast_shapes(&a.shape, &b.shape)?))
}

fn distinct_axes(x: &TensorType, axes: &[usize]) -> Result<()> {
    for (place, &axis) in axes.iter().enumerate() {
        size(x, axis)?;
        ensure!(!axes[..place].contains(&axis), "dimension {axis} is listed twice");
    }
    Ok(())
}

fn per_channel(inputs: &[&TensorType], channels: usize) -> Result<()> {
    for input in inputs {
        ensure!(floats(input)? == [channels], "expected [{channels}], found {:?}", input.shape);
    }
    Ok(())
}

fn indexable(x: &TensorType, indices: &TensorType, axis: usize) -> Result<()> {
    ensure!(indices.dtype == DType::Int64, "the indices must be int64");
    ensure!(size(x, axis)? > 0, "dimension {axis} is empty");
    Ok(())
}

/// The shape of boxes without their four sides, which is that of any mask.
fn box_rows<'a>(boxes: &'a TensorType, mask: &[&TensorType]) -> Result<&'a [usize]> {
    let [leading @ .., 4] = floats(boxes)? else { bail!("expected boxes [.., 4], found {boxes}") };
    ensure!(!leading.is_empty(), "expected boxes [.., k, 4], found {boxes}");
    for mask in mask {
        let fits = mask.dtype == DType::Uint8 && mask.shape == leading;
        ensure!(fits, "expected a uint8 mask {leading:?}, found {mask}");
    }
    Ok(leading)
}

fn reduce(x: &TensorType, function: Reduce, axes: &[usize], keep: bool) -> Result<TensorType> {
    distinct_axes(x, axes)?;
    ensure!(
        function == Reduce::Sum || axes.iter().all(|&axis| x.shape[axis] > 0),
        "only a sum can be taken over an empty dimension"
    );
    let sizes = floats(x)?.iter().enumerate().filter_map(|(axis, &size)| {
        if axes.contains(&axis) { keep.then_some(1) } else { Some(size) }
    });
    Ok(TensorType::float(sizes.collect::<Vec<_>>()))
}

fn slice(
    x: &TensorType,
    axis: usize,
    start: usize,
    count: usize,
    step: isize,
) -> Result<TensorType> {
    let size = size(x, axis)?;
    ensure!((1..=MAX_ELEMENTS).contains(&step.unsigned_abs()), "{step} is not a valid slice step");
    let inside =
        |nth: usize| (0..size as i128).contains(&(start as i128 + nth as i128 * step as i128));
    ensure!(
        if count == 0 { start <= size } else { inside(0) && inside(count - 1) },
        "a slice of {count} elements from {start} with step {step} is out of range for size {size}"
    );
    Ok(resized(x, axis, count))
}

fn concat(first: &TensorType, rest: &[&TensorType], axis: usize) -> Result<TensorType> {
    let mut total = size(first, axis)?;
    for part in rest {
        let length = size(part, axis)?;
        ensure!(resized(first, axis, length) == **part, "cannot concatenate {first} and {part}");
        total = total.saturating_add(length);
    }
    Ok(resized(first, axis, total))
}

fn matmul(a: &[usize], b: &[usize]) -> Result<TensorType> {
    let ([a_batch @ .., m, k], [b_batch @ .., rows, n]) = (a, b) else {
        bail!("both operands need at least 2 dimensions");
    };
    ensure!(k == rows, "cannot multiply {k} columns by {rows} rows");
    let batch = broadcast_shapes(a_batch, b_batch)?;
    // Each side is expanded to the whole batch before the matmul.
    checked_count(&[&batch[..], &[*m.max(n), *k]].concat())?;
    Ok(TensorType::float([&batch[..], &[*m, *n]].concat()))
}

fn attention(queries: &TensorType, keys: &TensorType, values: &TensorType) -> Result<TensorType> {
    let ([heads @ .., query_length, width], [key_heads @ .., key_length, key_width]) =
        (floats(queries)?, floats(keys)?)
    else {
        bail!("queries and keys need at least 2 dimensions");
    };
    ensure!(keys == values, "keys and values must have one shape");
    ensure!((heads, width) == (key_heads, key_width), "the queries do not fit the keys");
    ensure!(*key_length > 0 && *width > 0, "the keys are empty");
    // The scores, and the three gradients side by side.
    checked_count(&[heads, &[*query_length, *key_length]].concat())?;
    checked_count(
        &[heads, &[query_length.saturating_add(key_length.saturating_mul(2)), *width]].concat(),
    )?;
    Ok(queries.clone())
}

fn linear(x: &TensorType, weight: &TensorType, bias: &[&TensorType]) -> Result<TensorType> {
    let ([leading @ .., features], &[out, wanted]) = (floats(x)?, floats(weight)?) else {
        bail!("expected an input [.., in] and a weight [out, in]");
    };
    ensure!(*features == wanted, "the input has {features} features, the weight takes {wanted}");
    ensure!(weight.count() > 0, "the weight is empty");
    per_channel(bias, out)?;
    Ok(TensorType::float([leading, &[out]].concat()))
}

fn conv<const N: usize>(
    x: &TensorType,
    weight: &TensorType,
    bias: &[&TensorType],
    [stride, padding, dilation]: [[usize; N]; 3],
    groups: usize,
) -> Result<TensorType> {
    let ((batch, channels, image), (out, each, kernel)) = (images(x)?, images(weight)?);
    ensure!(weight.count() > 0, "the weight is empty");
    ensure!(
        each.checked_mul(groups) == Some(channels) && out.checked_rem(groups) == Some(0),
        "the weight does not fit {channels} channels in {groups} groups"
    );
    per_channel(bias, out)?;
    let output = conv_output_size(image, kernel, stride, padding, dilation)?;
    checked_count(&[&[batch, out.max(channels)], &output[..]].concat())?;
    Ok(TensorType::float([&[batch, out], &output[..]].concat()))
}

fn pool<const N: usize>(
    x: &TensorType,
    [size, stride, padding]: [[usize; N]; 3],
) -> Result<TensorType> {
    let (batch, channels, image) = images(x)?;
    let fits = (0..N).all(|axis| padding[axis] <= size[axis] / 2);
    ensure!(fits, "padding {padding:?} is more than half the kernel size {size:?}");
    let output = conv_output_size(image, size, stride, padding, [1; N])?;
    Ok(TensorType::float([&[batch, channels], &output[..]].concat()))
}

/// The output's size, in a convolution or pooling.
fn conv_output_size<const N: usize>(
    image: [usize; N],
    kernel: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
) -> Result<[usize; N]> {
    check_kernel([kernel, stride, dilation], padding)?;
    let mut counts = [0; N];
    for axis in 0..N {
        let dilated = (kernel[axis] - 1) * dilation[axis] + 1;
        let padded = image[axis] + 2 * padding[axis];
        ensure!(
            image[axis] > 0 && dilated <= padded,
            "kernel size {kernel:?} does not fit an input of {image:?}"
        );
        counts[axis] = (padded - dilated) / stride[axis] + 1;
    }
    Ok(counts)
}

/// The output height and width of a transposed convolution.
fn conv_transpose_output_size(
    pixels: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    output_padding: [usize; 2],
    dilation: [usize; 2],
) -> Result<[usize; 2]> {
    check_kernel([kernel, stride, dilation], padding)?;
    let mut image = [0; 2];
    for axis in 0..2 {
        ensure!(output_padding[axis] < stride[axis], "output padding must be less than the stride");
        let dilated = (kernel[axis] - 1) * dilation[axis] + 1 + output_padding[axis];
        let whole = pixels[axis].saturating_sub(1).saturating_mul(stride[axis]);
        image[axis] = whole.saturating_add(dilated).saturating_sub(2 * padding[axis]);
        ensure!(
            pixels[axis] > 0 && image[axis] > 0,
            "an input of {pixels:?} gives an empty output"
        );
    }
    Ok(image)
}

fn check_kernel<const N: usize>(steps: [[usize; N]; 3], padding: [usize; N]) -> Result<()> {
    const MAX: usize = 1 << 12;
    let sane = steps.as_flattened().iter().all(|n| (1..=MAX).contains(n));
    ensure!(
        sane && padding.iter().all(|&n| n <= MAX),
        "kernel size, stride and dilation must be 1 to {MAX}, and padding 0 to {MAX}"
    );
    Ok(())
}
