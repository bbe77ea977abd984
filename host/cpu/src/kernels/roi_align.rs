//! RoIAlign. Bilinear samples on a grid are separable: a pixel's weight in a bin is the product of
//! its row's and its column's. So the gradient is gathered, and nothing is scattered.

use std::ops::Range;

use trainer_graph::Regions;

use crate::dispatcher::{Dispatcher, task_len};

/// With a point for each pixel, points are over half a pixel apart, so no more weigh on one pixel.
const NEARBY_POINTS: usize = 8;

/// A box's bins along one axis of its image.
struct Bins {
    start: f32,
    /// Of one bin.
    width: f32,
    /// In one bin.
    points: usize,
    is_adaptive: bool,
    pixels: usize,
}

impl Bins {
    /// Down and across.
    #[inline(always)]
    fn of(regions: &Regions, corners: [f32; 4]) -> [Self; 2] {
        let Regions { image, size, scale, sampling_ratio, aligned, .. } = *regions;
        [0, 1].map(|axis| {
            let offset = if aligned { 0.5 } else { 0.0 };
            let [start, end] = [1, 3].map(|side| corners[side - axis] * scale.get() - offset);
            let length = if aligned { end - start } else { (end - start).max(1.0) };
            let (width, is_adaptive) = (length / size[axis] as f32, sampling_ratio == 0);
            let points =
                if is_adaptive { (width.ceil() as usize).min(1 << 24) } else { sampling_ratio };
            Self { start, width, points, is_adaptive, pixels: image[axis] }
        })
    }

    /// The pixels that may have a weight in these bins.
    #[inline(always)]
    fn reach(&self, bins: Range<usize>) -> Range<usize> {
        let [a, b] = [bins.start, bins.end].map(|edge| self.start + edge as f32 * self.width);
        let [first, last] = [a.min(b), a.max(b) + 1.0].map(|it| (it as usize).min(self.pixels - 1));
        first..last + 1
    }

    #[inline(always)]
    fn weight(&self, bin: usize, pixel: usize) -> f32 {
        let (edge, points) = (self.start + bin as f32 * self.width, self.points as f32);
        let mut nearby = 0..self.points;
        if self.is_adaptive {
            let first = ((pixel as f32 - 1.0 - edge) * points / self.width - 1.0) as usize;
            nearby = first..self.points.min(first.saturating_add(NEARBY_POINTS));
        }
        let mut sum = 0.0;
        for point in nearby {
            let at = edge + (point as f32 + 0.5) * self.width / points;
            if (-1.0..=self.pixels as f32).contains(&at) {
                let distance = at.clamp(0.0, (self.pixels - 1) as f32) - pixel as f32;
                sum += (1.0 - distance.abs()).max(0.0);
            }
        }
        sum / points.max(1.0)
    }

    /// Calls `visit` with each pixel that has a weight in the bin, and that weight.
    #[inline(always)]
    fn for_each_pixel(&self, bin: usize, mut visit: impl FnMut(usize, f32)) {
        for pixel in self.reach(bin..bin + 1) {
            let weight = self.weight(bin, pixel);
            if weight != 0.0 {
                visit(pixel, weight);
            }
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], weight: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    regions: &Regions,
    (images, boxes, mask): (&[f32], &[[f32; 4]], &[u8]),
    output: &mut [f32],
) {
    let Regions { channels, image: [height, width], size: [rows, columns], .. } = *regions;
    let each = rows * columns * channels;
    dispatcher.vector_chunks(
        output,
        task_len(each, 4 * each),
        #[inline(always)]
        |start, chunk| {
            chunk.fill(0.0);
            for (pooled, nth) in chunk.chunks_exact_mut(each).zip(start / each..) {
                if mask[nth] == 0 {
                    continue;
                }
                let image = &images[nth / regions.boxes * height * width * channels..];
                let [down, across] = Bins::of(regions, boxes[nth]);
                for (bin, sums) in pooled.chunks_exact_mut(channels).enumerate() {
                    down.for_each_pixel(
                        bin / columns,
                        #[inline(always)]
                        |y, of_row| {
                            across.for_each_pixel(
                                bin % columns,
                                #[inline(always)]
                                |x, of_column| {
                                    let pixel = &image[(y * width + x) * channels..];
                                    add_scaled(sums, of_row * of_column, pixel);
                                },
                            );
                        },
                    );
                }
            }
        },
    );
}

/// A task is a row of an image, which takes its boxes in order.
pub(super) fn gradient(
    dispatcher: &Dispatcher,
    regions: &Regions,
    (gradient, boxes, mask): (&[f32], &[[f32; 4]], &[u8]),
    output: &mut [f32],
) {
    let Regions { channels, image: [height, width], size: [rows, columns], .. } = *regions;
    dispatcher.vector_chunks(
        output,
        width * channels,
        #[inline(always)]
        |start, line| {
            line.fill(0.0);
            let (image, y) = (start / line.len() / height, start / line.len() % height);
            for nth in (image * regions.boxes..).take(regions.boxes).filter(|&it| mask[it] != 0) {
                let [down, across] = Bins::of(regions, boxes[nth]);
                if !down.reach(0..rows).contains(&y) {
                    continue;
                }
                for row in 0..rows {
                    let of_row = down.weight(row, y);
                    for column in (0..columns).filter(|_| of_row != 0.0) {
                        let terms = &gradient[((nth * rows + row) * columns + column) * channels..];
                        across.for_each_pixel(
                            column,
                            #[inline(always)]
                            |x, of_column| {
                                let sums = &mut line[x * channels..][..channels];
                                add_scaled(sums, of_row * of_column, terms);
                            },
                        );
                    }
                }
            }
        },
    );
}
