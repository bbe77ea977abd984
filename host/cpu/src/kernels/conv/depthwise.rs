//! Convolution with a filter for each channel. As a matmul it would use one lane of a vector; here
//! the lanes run across the channels.

use std::ops::Range;

use trainer_core::Result;
use trainer_graph::{Convolution, Fold, Lines, Windows};

use super::Convolver;
use crate::dispatcher::task_len;
use crate::kernels::reduce;

pub(super) fn suits(conv: &Convolution) -> bool {
    conv.groups > 1 && [conv.windows.channels, conv.filters] == [conv.groups; 2]
}

/// Along a dimension, each tap that a window has on the image, with the pixel under it.
#[inline(always)]
fn taps(conv: &Convolution, axis: usize, window: usize) -> impl Iterator<Item = (usize, usize)> {
    let Windows { image, size, stride, padding, .. } = conv.windows;
    let (first, step) = ((window * stride[axis]).wrapping_sub(padding[axis]), conv.dilation[axis]);
    let all = (0..size[axis]).map(move |tap| (tap, first.wrapping_add(tap * step)));
    all.filter(move |&(_, pixel)| pixel < image[axis])
}

/// Calls `visit` for each product in some rows of one image's output, with the offsets of its
/// window in that output, of its pixel in the image, and of its tap in the turned weight.
#[inline(always)]
fn for_each_product(conv: &Convolution, rows: Range<usize>, mut visit: impl FnMut([usize; 3])) {
    let Windows { channels, image, output, size, .. } = conv.windows;
    for row in rows {
        for column in 0..output[1] {
            for (down, y) in taps(conv, 0, row) {
                for (across, x) in taps(conv, 1, column) {
                    let [window, pixel, tap] =
                        [row * output[1] + column, y * image[1] + x, down * size[1] + across];
                    visit([window * channels, pixel * channels, tap * channels]);
                }
            }
        }
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
        *sum = a.mul_add(*b, *sum);
    }
}

fn transpose(from: &[f32], rows: usize, to: &mut [f32]) {
    for (row, values) in from.chunks_exact(from.len() / rows).enumerate() {
        to[row..].iter_mut().step_by(rows).zip(values).for_each(|(to, &value)| *to = value);
    }
}

/// The floats of an image, and of its output.
fn lengths(conv: &Convolution) -> [usize; 2] {
    [conv.windows.image, conv.windows.output].map(|[height, width]| height * width * conv.groups)
}

pub(super) fn forward(
    on: Convolver,
    [images, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let (turned, [height, width]) = (workspace.shared.at_least(weight.len())?, conv.windows.output);
    transpose(weight, conv.groups, turned);
    let (row_len, [image_len, _]) = (width * conv.groups, lengths(&conv));
    dispatcher.vector_chunks(
        output,
        task_len(row_len, row_len),
        #[inline(always)]
        |start, chunk| {
            for (sums, nth) in chunk.chunks_exact_mut(row_len).zip(start / row_len..) {
                match bias {
                    Some(bias) => {
                        sums.chunks_exact_mut(bias.len()).for_each(|it| it.copy_from_slice(bias))
                    }
                    None => sums.fill(0.0),
                }
                let (image, row) = (&images[nth / height * image_len..], nth % height);
                for_each_product(
                    &conv,
                    row..row + 1,
                    #[inline(always)]
                    |[window, pixel, tap]| {
                        let sums = &mut sums[window - row * row_len..][..conv.groups];
                        add_products(sums, &image[pixel..], &turned[tap..]);
                    },
                );
            }
        },
    );
    Ok(())
}

pub(super) fn input_gradient(
    on: Convolver,
    [gradient, weight]: [&[f32]; 2],
    output: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let (turned, [image_len, output_len]) =
        (workspace.shared.at_least(weight.len())?, lengths(&conv));
    transpose(weight, conv.groups, turned);
    dispatcher.vector_chunks(
        output,
        image_len,
        #[inline(always)]
        |start, sums| {
            let slopes = &gradient[start / image_len * output_len..];
            sums.fill(0.0);
            for_each_product(
                &conv,
                0..conv.windows.output[0],
                #[inline(always)]
                |[window, pixel, tap]| {
                    add_products(
                        &mut sums[pixel..][..conv.groups],
                        &slopes[window..],
                        &turned[tap..],
                    )
                },
            );
        },
    );
    Ok(())
}

/// A few rows of an image give a gradient each, and those are then added up.
pub(super) fn weight_gradient(
    on: Convolver,
    [gradient, images]: [&[f32]; 2],
    output: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let (len, [height, width], [image_len, output_len]) =
        (output.len(), conv.windows.output, lengths(&conv));
    let rows = 256usize.div_ceil(width);
    let (bands, length) = (height.div_ceil(rows), conv.windows.batch * height.div_ceil(rows));
    let (turned, partial) = workspace.shared.at_least((1 + length) * len)?.split_at_mut(len);
    dispatcher.vector_chunks(
        partial,
        len,
        #[inline(always)]
        |start, sums| {
            let (nth, first) = (start / len / bands, start / len % bands * rows);
            let (slopes, image) = (&gradient[nth * output_len..], &images[nth * image_len..]);
            sums.fill(0.0);
            for_each_product(
                &conv,
                first..height.min(first + rows),
                #[inline(always)]
                |[window, pixel, tap]| {
                    add_products(
                        &mut sums[tap..][..conv.groups],
                        &slopes[window..],
                        &image[pixel..],
                    )
                },
            );
        },
    );
    let lines = Lines { outer: 1, length, inner: len };
    reduce::reduce(dispatcher, &mut workspace.own, Fold::Sum, lines, partial, turned)?;
    transpose(turned, len / conv.groups, output);
    Ok(())
}
