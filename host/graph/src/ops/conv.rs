//! Convolution and its transpose, on channels-last images.

use crate::ElementType::Float32;
use crate::autodiff::Lowered;
use crate::strided::{CHANNELS_LAST, Strided, row_major};
use crate::tape::Tensor;
use crate::{Convolution, Kernel, PlanOptions, Windows};

/// The stride, padding and dilation, and the groups.
type Settings = ([[usize; 2]; 3], usize);

pub(super) fn conv<'t>(
    inputs: &[Tensor<'t>],
    settings: Settings,
    shape: &[usize],
    options: &PlanOptions,
) -> Lowered<'t> {
    let (x, weight) = (inputs[0].dense(&CHANNELS_LAST), arranged(inputs[1], options));
    let conv = geometry([&x.shape(), &weight.shape(), shape], settings, options);
    let bias = inputs.get(2).map(|bias| bias.stored(&[0], Float32));
    let operands = Vec::from_iter([x, weight].into_iter().chain(bias));
    let layout = Strided::dense(shape, &CHANNELS_LAST);
    Lowered::new(
        x.tape.run_into(Kernel::Conv(conv), &operands, x.element(), layout),
        move |dy, inputs| {
            let dy = dy.stored(&CHANNELS_LAST, x.element());
            inputs.add(2, dy.permute(&CHANNELS_LAST));
            inputs.add(1, like(weight, Kernel::ConvWeightGradient(conv), [dy, x]));
            inputs.add(0, like(x, Kernel::ConvInputGradient(conv), [dy, weight]));
        },
    )
}

/// The input's gradient in the convolution that would take the result to the input.
pub(super) fn transposed<'t>(
    inputs: &[Tensor<'t>],
    settings: Settings,
    shape: &[usize],
    options: &PlanOptions,
) -> Lowered<'t> {
    let (x, weight) = (inputs[0].dense(&CHANNELS_LAST), arranged(inputs[1], options));
    let conv = geometry([shape, &weight.shape(), &x.shape()], settings, options);
    let layout = Strided::dense(shape, &CHANNELS_LAST);
    let y = x.tape.run_into(Kernel::ConvInputGradient(conv), &[x, weight], x.element(), layout);
    let y = inputs.get(2).map_or(y, |bias| y + bias.reshape(&[shape[1], 1, 1]));
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.stored(&CHANNELS_LAST, x.element());
        inputs.add(2, dy.permute(&CHANNELS_LAST));
        inputs.add(1, like(weight, Kernel::ConvWeightGradient(conv), [x, dy]));
        inputs.add(0, like(x, Kernel::Conv(conv), [dy, weight]));
    })
}

fn arranged<'t>(weight: Tensor<'t>, options: &PlanOptions) -> Tensor<'t> {
    let order = if options.channels_last_weights { CHANNELS_LAST.into() } else { row_major(4) };
    weight.dense(&order).hoisted()
}

/// A kernel's result, of the type and layout of `other`.
fn like<'t>(other: Tensor<'t>, kernel: Kernel, inputs: [Tensor<'t>; 2]) -> Tensor<'t> {
    other.tape.run_into(kernel, &inputs, other.element(), other.layout)
}

fn geometry(
    [images, weight, output]: [&[usize]; 3],
    ([stride, padding, dilation], groups): Settings,
    options: &PlanOptions,
) -> Convolution {
    let (batch, channels, filters) = (images[0], images[1], output[1]);
    let [image, size, output] = [images, weight, output].map(|shape| [shape[2], shape[3]]);
    let windows = Windows { batch, channels, image, output, size, stride, padding };
    let channels_last_weight = options.channels_last_weights;
    Convolution { windows, filters, dilation, groups, channels_last_weight }
}
