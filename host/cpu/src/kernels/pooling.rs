//! Pooling, vectorised across the channels of a pixel.

use std::ops::Range;

use trainer_core::op::Pool;
use trainer_graph::Windows;

use super::elementwise::maximum;
use crate::aligned::LINE;
use crate::dispatcher::{Dispatcher, prefetch, task_len};

/// The part of a window that lies on its image.
struct Window {
    rows: Range<usize>,
    columns: Range<usize>,
    row_stride: usize,
    channels: usize,
    /// The pixels in the whole window.
    area: f32,
}

impl Window {
    #[inline(always)]
    fn new(windows: &Windows, row: usize, column: usize) -> Self {
        let Windows { image, size, stride, padding, channels, .. } = *windows;
        let span = |axis: usize, nth: usize| {
            let start = nth * stride[axis];
            start.saturating_sub(padding[axis])..image[axis].min(start + size[axis] - padding[axis])
        };
        let (row_stride, area) = (image[1] * channels, (size[0] * size[1]) as f32);
        Self { rows: span(0, row), columns: span(1, column), row_stride, channels, area }
    }

    /// Calls `visit` with the offset of each pixel within the image.
    #[inline(always)]
    fn for_each_pixel(&self, mut visit: impl FnMut(usize)) {
        for row in self.rows.clone() {
            for column in self.columns.clone() {
                visit(row * self.row_stride + column * self.channels);
            }
        }
    }

    /// `N` channels of a pixel. The CPU does not prefetch a walk over several rows at once, so it
    /// is told of the window below.
    #[inline(always)]
    fn read<const N: usize>(&self, image: &[f32], at: usize) -> [f32; N] {
        prefetch(image.as_ptr().wrapping_add(at + self.rows.len() * self.row_stride));
        lanes(image, at)
    }

    /// Pools `N` channels, with which `image` starts.
    #[inline(always)]
    fn pool<const N: usize>(&self, function: Pool, image: &[f32]) -> [f32; N] {
        let mut pooled = [if function == Pool::Max { f32::NEG_INFINITY } else { 0.0 }; N];
        match function {
            Pool::Max => self.for_each_pixel(
                #[inline(always)]
                |at| pooled = joined(pooled, self.read(image, at), maximum),
            ),
            Pool::Average => {
                self.for_each_pixel(
                    #[inline(always)]
                    |at| pooled = joined(pooled, self.read(image, at), |a, b| a + b),
                );
                pooled = joined(pooled, [self.area; N], |sum, area| sum / area);
            }
        }
        pooled
    }

    /// Adds the gradient of `N` channels to the window's pixels: to the first that holds the
    /// maximum, given the image and the maxima, and else to all alike.
    #[inline(always)]
    fn spread<const N: usize>(
        &self,
        mut gradient: [f32; N],
        contest: Option<(&[f32], [f32; N])>,
        sums: &mut [f32],
    ) {
        let Some((image, maxima)) = contest else {
            let shares = joined(gradient, [self.area; N], |gradient, area| gradient / area);
            return self.for_each_pixel(
                #[inline(always)]
                |at| add_lanes(sums, at, shares),
            );
        };
        self.for_each_pixel(
            #[inline(always)]
            |at| {
                let (pixel, mut shares) = (self.read::<N>(image, at), [0.0; N]);
                for lane in 0..N {
                    let wins = (pixel[lane] == maxima[lane]) | pixel[lane].is_nan();
                    shares[lane] = if wins { gradient[lane] } else { 0.0 };
                    gradient[lane] = if wins { 0.0 } else { gradient[lane] };
                }
                add_lanes(sums, at, shares);
            },
        );
    }
}

#[inline(always)]
fn lanes<const N: usize>(values: &[f32], at: usize) -> [f32; N] {
    let mut lanes = [0.0; N];
    lanes.copy_from_slice(&values[at..at + N]);
    lanes
}

#[inline(always)]
fn joined<const N: usize>(
    mut a: [f32; N],
    b: [f32; N],
    join: impl Fn(f32, f32) -> f32,
) -> [f32; N] {
    for lane in 0..N {
        a[lane] = join(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn add_lanes<const N: usize>(sums: &mut [f32], at: usize, parts: [f32; N]) {
    let added = joined(lanes(sums, at), parts, |sum, part| sum + part);
    sums[at..at + N].copy_from_slice(&added);
}

pub(super) fn pool(
    dispatcher: &Dispatcher,
    function: Pool,
    windows: &Windows,
    images: &[f32],
    output: &mut [f32],
) {
    let Windows { batch, channels, output: [height, width], size, .. } = *windows;
    let (image_len, row_len) = (images.len() / batch, width * channels);
    dispatcher.vector_chunks(
        output,
        task_len(row_len, row_len * size[0] * size[1]),
        #[inline(always)]
        |start, chunk| {
            for (pixels, nth) in chunk.chunks_exact_mut(row_len).zip(start / row_len..) {
                let (image, row) = (&images[nth / height * image_len..], nth % height);
                for (column, pixel) in pixels.chunks_exact_mut(channels).enumerate() {
                    let window = Window::new(windows, row, column);
                    let (vectors, tail) = pixel.as_chunks_mut::<LINE>();
                    for (at, vector) in vectors.iter_mut().enumerate() {
                        *vector = window.pool(function, &image[at * LINE..]);
                    }
                    for (value, channel) in tail.iter_mut().zip(vectors.len() * LINE..) {
                        [*value] = window.pool(function, &image[channel..]);
                    }
                }
            }
        },
    );
}

/// The gradient of a maximum if `contest` holds the images and their maxima; else of an average.
pub(super) fn gradient(
    dispatcher: &Dispatcher,
    windows: &Windows,
    gradient: &[f32],
    contest: Option<[&[f32]; 2]>,
    output: &mut [f32],
) {
    let Windows { batch, channels, output: [height, width], .. } = *windows;
    let (image_len, vectorised) = (output.len() / batch, channels - channels % LINE);
    dispatcher.vector_chunks(
        output,
        task_len(image_len, image_len),
        #[inline(always)]
        |start, chunk| {
            for (sums, nth) in chunk.chunks_exact_mut(image_len).zip(start / image_len..) {
                sums.fill(0.0);
                let contest = contest.map(|[images, maxima]| [&images[nth * image_len..], maxima]);
                for row in 0..height {
                    for column in 0..width {
                        let window = Window::new(windows, row, column);
                        let pixel = ((nth * height + row) * width + column) * channels;
                        for channel in (0..vectorised).step_by(LINE) {
                            spread_channels::<LINE>(
                                &window, gradient, contest, pixel, channel, sums,
                            );
                        }
                        for channel in vectorised..channels {
                            spread_channels::<1>(&window, gradient, contest, pixel, channel, sums);
                        }
                    }
                }
            }
        },
    );
}

/// `pixel` is the offset of the window's result in the gradient and the maxima.
#[inline(always)]
fn spread_channels<const N: usize>(
    window: &Window,
    gradient: &[f32],
    contest: Option<[&[f32]; 2]>,
    pixel: usize,
    channel: usize,
    sums: &mut [f32],
) {
    let at = pixel + channel;
    let contest = contest.map(|[image, maxima]| (&image[channel..], lanes(maxima, at)));
    window.spread::<N>(lanes(gradient, at), contest, &mut sums[channel..]);
}
