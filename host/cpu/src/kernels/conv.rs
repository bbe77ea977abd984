//! Convolution and its gradients as matrix products, unless a faster way suits their shape.
//!
//! The matrix of patches is never built: an element of it lies in the padded images at the sum of
//! an offset for its pixel and an offset for its tap. The groups are the batch of the product.

use trainer_core::Result;
use trainer_graph::{Convolution, Kernel, Windows};

use super::winograd::Winograd;
use super::{Workspace, depthwise};
use crate::aligned::Aligned;
use crate::gemm::{Bias, Gemm, Grid, Operand, Walk};
use crate::processor::{Processor, TASK, task_len};

pub(super) struct Convolver<'a> {
    pub processor: &'a Processor,
    pub workspace: &'a mut Workspace,
    pub conv: Convolution,
}

impl Convolver<'_> {
    pub fn forward(
        self,
        images: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        output: &mut [f32],
    ) -> Result<()> {
        if let Some(winograd) = Winograd::choose(&self.conv) {
            return winograd.forward(self, [images, weight], bias, output);
        } else if depthwise::suits(&self.conv) {
            return depthwise::forward(self, [images, weight], bias, output);
        }
        let Self { processor, workspace, conv } = self;
        let gemm = Gemm {
            batch: conv.groups,
            left: patches(processor, &conv, images, &mut workspace.shared)?,
            right: Operand { values: weight, grid: taps_by_filters(&conv) },
            output: pixels_by_filters(&conv),
            bias: bias.map(Bias::Columns),
        };
        workspace.multiplier.run(processor, &gemm, output)
    }

    pub fn weight_gradient(
        self,
        gradient: &[f32],
        images: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        if let Some(winograd) = Winograd::choose(&self.conv) {
            return winograd.weight_gradient(self, [gradient, images], output);
        } else if depthwise::suits(&self.conv) {
            return depthwise::weight_gradient(self, [gradient, images], output);
        }
        let Self { processor, workspace, conv } = self;
        let gemm = Gemm {
            batch: conv.groups,
            left: patches(processor, &conv, images, &mut workspace.shared)?.transposed(),
            right: Operand { values: gradient, grid: pixels_by_filters(&conv) },
            output: taps_by_filters(&conv),
            bias: None,
        };
        workspace.multiplier.run(processor, &gemm, output)
    }

    /// Pixels that are a whole number of strides apart lie under the same taps, so each such
    /// phase is a convolution of the padded gradient, with a stride of one.
    pub fn input_gradient(
        self,
        gradient: &[f32],
        weight: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        if let Some(winograd) = Winograd::choose(&self.conv) {
            return winograd.input_gradient(self, [gradient, weight], output);
        } else if depthwise::suits(&self.conv) {
            return depthwise::input_gradient(self, [gradient, weight], output);
        }
        let Self { processor, workspace, conv } = self;
        let Windows { batch, channels, image, size, stride, .. } = conv.windows;
        let (own_channels, own_filters) = (channels / conv.groups, conv.filters / conv.groups);
        let filter_len = own_channels * size[0] * size[1];

        let gradient = Images::new(gradient, conv.windows.output, conv.filters);
        let room = workspace.shared.at_least(Kernel::ConvInputGradient(conv).scratch_floats())?;
        let gradient = gradient.padded(processor, conv.gradient_margins(), room);
        let [from, to] = [gradient.strides(), strides(image, channels)];
        if stride != [1, 1] {
            // Some phases may lie under no tap at all.
            processor.chunks(output, TASK, &|_, chunk| chunk.fill(0.0));
        }

        let phases = |axis: usize| {
            (0..stride[axis].min(image[axis]))
                .filter_map(move |first| Phase::new(&conv, axis, first))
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
            workspace.multiplier.run(processor, &gemm, output)?;
        }
        Ok(())
    }
}

fn walk<const N: usize>(levels: [(usize, usize); N]) -> Walk {
    Walk::new(levels.map(|(count, stride)| (count, stride as isize)))
}

/// A row for each pixel of the output, and a column for each tap and channel of a group.
fn patches<'a>(
    processor: &Processor,
    conv: &Convolution,
    images: &'a [f32],
    room: &'a mut Aligned,
) -> Result<Operand<'a>> {
    let Windows { batch, channels, image, output, size, stride, padding } = conv.windows;
    let room = room.at_least(Kernel::Conv(*conv).scratch_floats())?;
    let images =
        Images::new(images, image, channels).padded(processor, padding.map(|each| [each; 2]), room);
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

/// Along one axis, the pixels that are whole strides from the first, and the taps that meet them.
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

    /// With zeros before and after each axis, in `room`; or just as they are, if none are needed.
    fn padded(self, processor: &Processor, margins: [[usize; 2]; 2], room: &'a mut [f32]) -> Self {
        if margins == [[0; 2]; 2] {
            return self;
        }
        let size = [0, 1].map(|axis| margins[axis][0] + self.size[axis] + margins[axis][1]);
        let ([image_len, row_len, _], [padded_len, padded_row, _]) =
            (self.strides(), strides(size, self.channels));
        let corner = margins[0][0] * padded_row + margins[1][0] * self.channels;
        processor.chunks(room, task_len(padded_len, padded_len), &|start, chunk| {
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

#[cfg(test)]
mod tests {
    use trainer_core::{Key, Random};

    use super::*;
    use crate::testing::{assert_close, numbers, on_every_processor};

    fn any_convolution(random: &mut Random) -> Convolution {
        let mut from = |low: u64, high: u64| (low + random.below(high - low + 1)) as usize;
        let [size, stride, dilation, padding, slack] = [(1, 4), (1, 4), (1, 3), (0, 4), (0, 6)]
            .map(|(low, high)| [from(low, high), from(low, high)]);
        let reach = |axis: usize| (size[axis] - 1) * dilation[axis] + 1;
        let image =
            [0, 1].map(|axis| reach(axis).saturating_sub(2 * padding[axis]).max(1) + slack[axis]);
        let output =
            [0, 1].map(|axis| (image[axis] + 2 * padding[axis] - reach(axis)) / stride[axis] + 1);
        let (batch, groups) = (from(1, 3), from(1, 3));
        let channels = groups * from(1, 18);
        let windows = Windows { batch, channels, image, output, size, stride, padding };
        Convolution { windows, filters: groups * from(1, 18), dilation, groups }
    }

    /// Batch, height, width, channels, filters, taps and padding: each scheme, with many tiles and
    /// with few, in one round and in several, and with more channels than one block sums.
    const TILED: [[usize; 7]; 7] = [
        [3, 11, 15, 32, 48, 3, 1],
        [2, 6, 6, 64, 128, 3, 1],
        [9, 5, 8, 272, 32, 3, 0],
        [3, 9, 7, 64, 64, 5, 2],
        [3, 6, 9, 48, 32, 3, 2],
        [4, 42, 45, 16, 16, 3, 1],
        [2, 40, 41, 32, 16, 5, 3],
    ];

    fn tiled([batch, height, width, channels, filters, taps, padding]: [usize; 7]) -> Convolution {
        let (image, size, stride, padding) = ([height, width], [taps; 2], [1; 2], [padding; 2]);
        let output = image.map(|side| side + 2 * padding[0] + 1 - taps);
        let windows = Windows { batch, channels, image, output, size, stride, padding };
        let conv = Convolution { windows, filters, dilation: [1; 2], groups: 1 };
        assert!(Winograd::choose(&conv).is_some(), "{conv:?}");
        conv
    }

    /// Calls `visit` for each product in the convolution, with its input, weight and output.
    fn for_each_product(conv: &Convolution, mut visit: impl FnMut(usize, usize, usize)) {
        let Windows { batch, channels, image, output, size, stride, padding } = conv.windows;
        let (own, taps) = (channels / conv.groups, size[0] * size[1]);
        for result in 0..batch * output[0] * output[1] * conv.filters {
            let (pixel, filter) = (result / conv.filters, result % conv.filters);
            let window = [pixel / output[1] % output[0], pixel % output[1]];
            for weight in 0..own * taps {
                let tap = [weight % taps / size[1], weight % size[1]];
                let [y, x] = [0, 1].map(|axis| {
                    (window[axis] * stride[axis] + tap[axis] * conv.dilation[axis])
                        .wrapping_sub(padding[axis])
                });
                if y < image[0] && x < image[1] {
                    let channel = filter / (conv.filters / conv.groups) * own + weight / taps;
                    let at = (pixel / (output[0] * output[1]) * image[0] + y) * image[1] + x;
                    visit(at * channels + channel, filter * own * taps + weight, result);
                }
            }
        }
    }

    #[test]
    fn all_three_kernels_match_plain_loops() {
        let mut random = Key(3).stream();
        let mut cases: Vec<_> = (0..120).map(|_| any_convolution(&mut random)).collect();
        for nth in 0..30 {
            let (conv, groups) = (cases[nth], 2 + 3 * nth);
            let windows = Windows { channels: groups, ..conv.windows };
            cases.push(Convolution { windows, filters: groups, groups, ..conv });
        }
        cases.extend(TILED.map(tiled));
        for conv in cases {
            let Windows { batch, channels, image, output, size, .. } = conv.windows;
            let [x, w, g, bias] = [
                batch * image[0] * image[1] * channels,
                conv.filters * channels / conv.groups * size[0] * size[1],
                batch * output[0] * output[1] * conv.filters,
                conv.filters,
            ]
            .map(|len| numbers(&mut random, len));

            let mut y = bias.repeat(g.len() / conv.filters);
            let (mut dx, mut dw) = (vec![0.0; x.len()], vec![0.0; w.len()]);
            for_each_product(&conv, |input, weight, result| {
                y[result] += x[input] * w[weight];
                dx[input] += g[result] * w[weight];
                dw[weight] += g[result] * x[input];
            });

            let found = on_every_processor(|processor| {
                let workspace = &mut Workspace::new(processor).unwrap();
                let [mut y, mut dx, mut dw] = [&g, &x, &w].map(|like| vec![f32::NAN; like.len()]);
                Convolver { processor, workspace, conv }
                    .forward(&x, &w, Some(&bias), &mut y)
                    .unwrap();
                Convolver { processor, workspace, conv }.input_gradient(&g, &w, &mut dx).unwrap();
                Convolver { processor, workspace, conv }.weight_gradient(&g, &x, &mut dw).unwrap();
                [y, dx, dw].concat()
            });
            assert_close(&found, &[y, dx, dw].concat(), &conv);
        }
    }
}
