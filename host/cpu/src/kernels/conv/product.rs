//! Convolution and its gradients as matmuls.
//!
//! The matrix of patches is never built: an element of it lies in the padded images at the sum of
//! an offset for its pixel and an offset for its tap. The groups are the batch of the matmul.

use trainer_core::Result;
use trainer_graph::{Convolution, Kernel, Windows};

use super::Convolver;
use crate::aligned::Aligned;
use crate::dispatcher::{Dispatcher, task_len};
use crate::gemm::{Bias, Epilogue, Gemm, Grid, Operand, Output, Walk};

pub(super) fn forward(
    on: Convolver,
    [images, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<()> {
    forward_then(on, [images, weight], bias, &output.into(), None)
}

pub(super) fn forward_then(
    on: Convolver,
    [images, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    output: &Output,
    epilogue: Option<Epilogue>,
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let gemm = Gemm {
        batch: conv.groups,
        left: patches(dispatcher, &conv, images, &mut workspace.shared)?,
        right: Operand { values: weight, grid: taps_by_filters(&conv) },
        output: pixels_by_filters(&conv),
        bias: bias.map(Bias::Columns),
    };
    workspace.multiplier.run_in_tree(dispatcher, &gemm, 1, output, epilogue)
}

pub(super) fn weight_gradient(
    on: Convolver,
    [gradient, images]: [&[f32]; 2],
    output: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let gemm = Gemm {
        batch: conv.groups,
        left: patches(dispatcher, &conv, images, &mut workspace.shared)?.transposed(),
        right: Operand { values: gradient, grid: pixels_by_filters(&conv) },
        output: taps_by_filters(&conv),
        bias: None,
    };
    workspace.multiplier.run_deep(dispatcher, &gemm, output)
}

pub(super) fn input_gradient(on: Convolver, inputs: [&[f32]; 2], output: &mut [f32]) -> Result<()> {
    input_gradient_into(on, inputs, &mut output.into())
}

/// Pixels that are a whole number of strides apart lie under the same taps, so each such
/// phase is a convolution of the padded gradient, with a stride of one.
pub(super) fn input_gradient_into(
    on: Convolver,
    [gradient, weight]: [&[f32]; 2],
    output: &mut Output,
) -> Result<()> {
    let Convolver { dispatcher, workspace, conv } = on;
    let Windows { batch, channels, image, size, stride, .. } = conv.windows;
    let (own_channels, own_filters) = (channels / conv.groups, conv.filters / conv.groups);
    let filter_len = own_channels * size[0] * size[1];

    let gradient = Images::new(gradient, conv.windows.output, conv.filters);
    let room = workspace.shared.at_least(Kernel::ConvInputGradient(conv).scratch_floats())?;
    let gradient = gradient.padded(dispatcher, conv.gradient_margins(), room);
    let [from, to] = [gradient.strides(), strides(image, channels)];
    if stride != [1, 1] {
        // Some phases may lie under no tap at all.
        output.clear(dispatcher);
    }

    let phases = |axis: usize| {
        (0..stride[axis].min(image[axis])).filter_map(move |first| Phase::new(&conv, axis, first))
    };
    for (y, x) in phases(0).flat_map(|y| phases(1).map(move |x| (y, x))) {
        let left = Grid {
            offset: y.first_window * from[1] + x.first_window * from[2],
            batch_stride: own_filters,
            rows: walk([(batch, from[0]), (y.pixels, from[1]), (x.pixels, from[2])]),
            columns: Walk::new([
                (y.taps, -((y.window_step * from[1]) as isize)),
                (x.taps, -((x.window_step * from[2]) as isize)),
                (own_filters, 1),
            ]),
        };
        let right = Grid {
            offset: y.first_tap * size[1] + x.first_tap,
            batch_stride: own_filters * filter_len,
            rows: walk([
                (y.taps, y.tap_step * size[1]),
                (x.taps, x.tap_step),
                (own_filters, filter_len),
            ]),
            columns: walk([(own_channels, size[0] * size[1])]),
        };
        let pixels = Grid {
            offset: y.first * to[1] + x.first * to[2],
            batch_stride: own_channels,
            rows: walk([
                (batch, to[0]),
                (y.pixels, stride[0] * to[1]),
                (x.pixels, stride[1] * to[2]),
            ]),
            columns: walk([(own_channels, 1)]),
        };
        let gemm = Gemm {
            batch: conv.groups,
            left: Operand { values: gradient.values, grid: left },
            right: Operand { values: weight, grid: right },
            output: pixels,
            bias: None,
        };
        workspace.multiplier.run_in_tree(dispatcher, &gemm, 1, output, None)?;
    }
    Ok(())
}

fn walk<const N: usize>(levels: [(usize, usize); N]) -> Walk {
    Walk::new(levels.map(|(count, stride)| (count, stride as isize)))
}

/// A row for each pixel of the output, and a column for each tap and channel of a group.
fn patches<'a>(
    dispatcher: &Dispatcher,
    conv: &Convolution,
    images: &'a [f32],
    room: &'a mut Aligned,
) -> Result<Operand<'a>> {
    let Windows { batch, channels, image, output, size, stride, padding } = conv.windows;
    let room = room.at_least(Kernel::Conv(*conv).scratch_floats())?;
    let images = Images::new(images, image, channels).padded(
        dispatcher,
        padding.map(|each| [each; 2]),
        room,
    );
    let ([next_image, down, across], own) = (images.strides(), channels / conv.groups);
    let grid = Grid {
        offset: 0,
        batch_stride: own,
        rows: walk([
            (batch, next_image),
            (output[0], stride[0] * down),
            (output[1], stride[1] * across),
        ]),
        columns: walk([
            (size[0], conv.dilation[0] * down),
            (size[1], conv.dilation[1] * across),
            (own, 1),
        ]),
    };
    Ok(Operand { values: images.values, grid })
}

/// The weight, with its rows in the order of the patches' columns.
fn taps_by_filters(conv: &Convolution) -> Grid {
    let Windows { channels, size, .. } = conv.windows;
    let (taps, channels, filters) =
        (size[0] * size[1], channels / conv.groups, conv.filters / conv.groups);
    Grid {
        offset: 0,
        batch_stride: filters * channels * taps,
        rows: walk([(taps, 1), (channels, taps)]),
        columns: walk([(filters, channels * taps)]),
    }
}

/// The output, or its gradient.
fn pixels_by_filters(conv: &Convolution) -> Grid {
    let (Windows { batch, output, .. }, own) = (conv.windows, conv.filters / conv.groups);
    let rows = walk([(batch * output[0] * output[1], conv.filters)]);
    Grid { offset: 0, batch_stride: own, rows, columns: walk([(own, 1)]) }
}

/// Along one dimension, the pixels that are whole strides from the first, and the taps that meet
/// them.
#[derive(Clone, Copy)]
struct Phase {
    first: usize,
    pixels: usize,
    first_tap: usize,
    tap_step: usize,
    taps: usize,
    /// The window whose first tap meets the first pixel, counted in the padded gradient.
    first_window: usize,
    /// Each further tap meets it from this many windows earlier.
    window_step: usize,
}

impl Phase {
    fn new(conv: &Convolution, axis: usize, first: usize) -> Option<Self> {
        let Windows { image, size, stride, padding, .. } = conv.windows;
        let (stride, dilation) = (stride[axis], conv.dilation[axis]);
        let position = first + padding[axis] + conv.gradient_margins()[axis][0] * stride;
        let mut taps = (0..size[axis]).filter(|tap| tap * dilation % stride == position % stride);
        let first_tap = taps.next()?;
        let tap_step = taps.clone().next().map_or(0, |second| second - first_tap);
        Some(Self {
            first,
            pixels: (image[axis] - first).div_ceil(stride),
            first_tap,
            tap_step,
            taps: 1 + taps.count(),
            first_window: (position - first_tap * dilation) / stride,
            window_step: tap_step * dilation / stride,
        })
    }
}

/// From one image, row and pixel to the next.
fn strides([height, width]: [usize; 2], channels: usize) -> [usize; 3] {
    [height * width * channels, width * channels, channels]
}

struct Images<'a> {
    values: &'a [f32],
    size: [usize; 2],
    channels: usize,
}

impl<'a> Images<'a> {
    fn new(values: &'a [f32], size: [usize; 2], channels: usize) -> Self {
        Self { values, size, channels }
    }

    fn strides(&self) -> [usize; 3] {
        strides(self.size, self.channels)
    }

    /// With zeros before and after each dimension, in `room`; or just as they are, if none are
    /// needed.
    fn padded(
        self,
        dispatcher: &Dispatcher,
        margins: [[usize; 2]; 2],
        room: &'a mut [f32],
    ) -> Self {
        if margins == [[0; 2]; 2] {
            return self;
        }
        let size = [0, 1].map(|axis| margins[axis][0] + self.size[axis] + margins[axis][1]);
        let ([image_len, row_len, _], [padded_len, padded_row, _]) =
            (self.strides(), strides(size, self.channels));
        let corner = margins[0][0] * padded_row + margins[1][0] * self.channels;
        dispatcher.chunks(room, task_len(padded_len, padded_len), &|start, chunk| {
            let images = self.values.chunks_exact(image_len).skip(start / padded_len);
            for (padded, image) in chunk.chunks_exact_mut(padded_len).zip(images) {
                padded.fill(0.0);
                for (to, row) in
                    padded[corner..].chunks_mut(padded_row).zip(image.chunks_exact(row_len))
                {
                    to[..row_len].copy_from_slice(row);
                }
            }
        });
        Self::new(room, size, self.channels)
    }
}
