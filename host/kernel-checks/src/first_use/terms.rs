//! One element of a matmul or a convolution, as its definition has it: a sum of products.

use trainer_graph::{Convolution, Kernel, Matmul, Windows};

/// Calls `term` with the places, in the two factors, of each product that element `at` adds up.
pub fn for_each(kernel: &Kernel, at: usize, mut term: impl FnMut(usize, usize)) {
    match kernel {
        &Kernel::Matmul(Matmul { rows, depth, columns, transposed, .. }) => {
            let (batch, row, column) = (at / columns / rows, at / columns % rows, at % columns);
            for step in 0..depth {
                let left = if transposed[0] { step * rows + row } else { row * depth + step };
                let right =
                    if transposed[1] { column * depth + step } else { step * columns + column };
                term(batch * rows * depth + left, batch * depth * columns + right);
            }
        }
        Kernel::Conv(conv) => {
            let (window, filter, shape) = (at / conv.filters, at % conv.filters, Shape::new(conv));
            for tap in 0..shape.taps {
                let Some(pixel) = shape.pixel(window, tap) else { continue };
                for input in 0..shape.inputs {
                    term(shape.image(pixel, filter, input), shape.weight(filter, input, tap));
                }
            }
        }
        Kernel::ConvInputGradient(conv) => {
            let (shape, channels) = (Shape::new(conv), conv.windows.channels);
            let (pixel, channel, outputs) = (at / channels, at % channels, shape.outputs);
            for tap in 0..shape.taps {
                let Some(window) = shape.window(pixel, tap) else { continue };
                for filter in (channel / shape.inputs * outputs..).take(outputs) {
                    let weight = shape.weight(filter, channel % shape.inputs, tap);
                    term(window * conv.filters + filter, weight);
                }
            }
        }
        Kernel::ConvWeightGradient(conv) => {
            let (shape @ Shape { taps, inputs, .. }, Windows { batch, output, .. }) =
                (Shape::new(conv), conv.windows);
            let (filter, input, tap) = (at / taps / inputs, at % inputs, at / inputs % taps);
            for window in 0..batch * output[0] * output[1] {
                if let Some(pixel) = shape.pixel(window, tap) {
                    term(window * conv.filters + filter, shape.image(pixel, filter, input));
                }
            }
        }
        other => unreachable!("{other:?} is no sum of products"),
    }
}

#[derive(Clone, Copy)]
struct Shape<'a> {
    conv: &'a Convolution,
    taps: usize,
    /// The channels and the filters of one group.
    inputs: usize,
    outputs: usize,
}

impl<'a> Shape<'a> {
    fn new(conv: &'a Convolution) -> Self {
        let Windows { size, channels, .. } = conv.windows;
        let [inputs, outputs] = [channels, conv.filters].map(|all| all / conv.groups);
        Self { conv, taps: size[0] * size[1], inputs, outputs }
    }

    /// A GPU has it channels-last.
    fn weight(self, filter: usize, input: usize, tap: usize) -> usize {
        (filter * self.taps + tap) * self.inputs + input
    }

    fn image(self, pixel: usize, filter: usize, input: usize) -> usize {
        pixel * self.conv.windows.channels + filter / self.outputs * self.inputs + input
    }

    /// How far a tap lies from its window's corner, along a dimension.
    fn reach(self, tap: usize, axis: usize) -> usize {
        let width = self.conv.windows.size[1];
        [tap / width, tap % width][axis] * self.conv.dilation[axis]
    }

    /// The pixel under a tap of a window, unless that is in the padding.
    fn pixel(self, window: usize, tap: usize) -> Option<usize> {
        let Windows { image, output, stride, padding, .. } = self.conv.windows;
        carry(window, output, image, |axis, place| {
            (place * stride[axis] + self.reach(tap, axis)).checked_sub(padding[axis])
        })
    }

    /// The window that has a pixel under a tap, if any has.
    fn window(self, pixel: usize, tap: usize) -> Option<usize> {
        let Windows { image, output, stride, padding, .. } = self.conv.windows;
        carry(pixel, image, output, |axis, place| {
            let corner = (place + padding[axis]).checked_sub(self.reach(tap, axis))?;
            corner.is_multiple_of(stride[axis]).then(|| corner / stride[axis])
        })
    }
}

/// Takes a place in a batch of grids to a place in a batch of others, a dimension at a time.
fn carry(
    at: usize,
    from: [usize; 2],
    to: [usize; 2],
    along: impl Fn(usize, usize) -> Option<usize>,
) -> Option<usize> {
    let (row, column) = (along(0, at / from[1] % from[0])?, along(1, at % from[1])?);
    (row < to[0] && column < to[1]).then(|| (at / from[1] / from[0] * to[0] + row) * to[1] + column)
}
