//! Convolution with a filter for each channel. As a matmul it would use one lane of a vector; here
//! the lanes run across the channels, and each sum stays in registers.

use trainer_core::Result;
use trainer_graph::{Convolution, Fold, Lines, Windows};

use super::Convolver;
use crate::dispatcher::task_len;
use crate::kernels::{Workspace, reduce};

pub(super) fn suits(conv: &Convolution) -> bool {
    conv.groups > 1 && [conv.windows.channels, conv.filters] == [conv.groups; 2]
}

/// Along one dimension, the evenly spaced pairs of places in two factors whose products make a sum.
#[derive(Clone, Copy)]
pub(crate) struct Pairs {
    count: usize,
    first: [usize; 2],
    /// A step back wraps around.
    step: [usize; 2],
}

impl Pairs {
    /// `strides` turn places into offsets.
    fn new(places: impl Iterator<Item = [usize; 2]>, strides: [usize; 2]) -> Self {
        let mut offsets = places.map(|[a, b]| [a * strides[0], b * strides[1]]);
        let (first, second) = (offsets.next(), offsets.next());
        let count = first.iter().chain(&second).count() + offsets.count();
        let (first, second) = (first.unwrap_or_default(), second.unwrap_or_default());
        Self { count, first, step: [0, 1].map(|it| second[it].wrapping_sub(first[it])) }
    }

    /// The furthest offset in each factor. There must be a pair.
    #[inline(always)]
    fn reach(self) -> [usize; 2] {
        let last =
            |it: usize| self.first[it].wrapping_add(self.step[it].wrapping_mul(self.count - 1));
        [self.first[0].max(last(0)), self.first[1].max(last(1))]
    }

    /// From these places in the two factors.
    #[inline(always)]
    fn walk(self, from: [*const f32; 2]) -> impl Iterator<Item = [*const f32; 2]> {
        let add =
            |[a, b]: [*const f32; 2], [i, j]: [usize; 2]| [a.wrapping_add(i), b.wrapping_add(j)];
        let mut next = add(from, self.first);
        (0..self.count).map(move |_| {
            let pair = next;
            next = add(pair, self.step);
            pair
        })
    }
}

/// The pixel under a tap of a window, along a dimension, unless that is in the padding.
fn pixel(conv: &Convolution, axis: usize, window: usize, tap: usize) -> Option<usize> {
    let Windows { image, stride, padding, .. } = conv.windows;
    let place = (window * stride[axis] + tap * conv.dilation[axis]).checked_sub(padding[axis]);
    place.filter(|&place| place < image[axis])
}

/// The window that has a pixel under a tap, if any has.
fn window(conv: &Convolution, axis: usize, pixel: usize, tap: usize) -> Option<usize> {
    let Windows { output, stride, padding, .. } = conv.windows;
    let corner = (pixel + padding[axis]).checked_sub(tap * conv.dilation[axis])?;
    Some(corner / stride[axis]).filter(|&it| it * stride[axis] == corner && it < output[axis])
}

/// For each channel, the sum of its products over these rows and columns.
#[inline(always)]
fn add_products(sums: &mut [f32], factors: [&[f32]; 2], pairs @ [rows, columns]: [Pairs; 2]) {
    if rows.count == 0 || columns.count == 0 {
        return;
    }
    let (down, across) = (rows.reach(), columns.reach());
    assert!((0..2).all(|it| down[it] + across[it] + sums.len() <= factors[it].len()));
    let mut rest = (sums, factors.map(<[f32]>::as_ptr));
    // SAFETY: every channel of the furthest pair lies in the factors.
    unsafe {
        rest = add_in_lanes::<64>(rest, pairs);
        rest = add_in_lanes::<32>(rest, pairs);
        rest = add_in_lanes::<16>(rest, pairs);
        rest = add_in_lanes::<8>(rest, pairs);
        add_in_lanes::<1>(rest, pairs);
    }
}

/// The sums of some channels, and where the first of those is in each factor.
type Channels<'a> = (&'a mut [f32], [*const f32; 2]);

/// Takes channels `N` at a time, and gives those that are left over.
///
/// # Safety
///
/// The channels must be readable at each pair.
#[inline(always)]
unsafe fn add_in_lanes<const N: usize>(
    (sums, mut factors): Channels,
    [rows, columns]: [Pairs; 2],
) -> Channels {
    let (whole, rest) = sums.as_chunks_mut::<N>();
    for sums in whole {
        let mut lanes = *sums;
        for row in rows.walk(factors) {
            for [a, b] in columns.walk(row) {
                // SAFETY: the caller vouches for the pair.
                let (a, b) = unsafe { (*a.cast::<[f32; N]>(), *b.cast::<[f32; N]>()) };
                for lane in 0..N {
                    lanes[lane] = a[lane].mul_add(b[lane], lanes[lane]);
                }
            }
        }
        (*sums, factors) = (lanes, [factors[0].wrapping_add(N), factors[1].wrapping_add(N)]);
    }
    (rest, factors)
}

fn transpose(from: &[f32], rows: usize, to: &mut [f32]) {
    for (row, values) in from.chunks_exact(from.len() / rows).enumerate() {
        to[row..].iter_mut().step_by(rows).zip(values).for_each(|(to, &value)| *to = value);
    }
}

/// From one row of a grid of pixels to the next, and from one pixel.
fn strides(conv: &Convolution, grid: [usize; 2]) -> [usize; 2] {
    [grid[1] * conv.groups, conv.groups]
}

/// [`pixel`] or [`window`].
type UnderTap = fn(&Convolution, usize, usize, usize) -> Option<usize>;

/// Each pixel of images of size `to` gathers, under each tap, the pixel that `source` names of
/// images of size `from`.
fn gather(
    on: Convolver,
    ([from, to], source): ([[usize; 2]; 2], UnderTap),
    [images, weight]: [&[f32]; 2],
    bias: Option<&[f32]>,
    output: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace: Workspace { shared, pairs, .. }, conv } = on;
    let (turned, size) = (shared.at_least(weight.len())?, conv.windows.size);
    transpose(weight, conv.groups, turned);
    pairs.clear();
    for (axis, place) in (0..2).flat_map(|axis| (0..to[axis]).map(move |place| (axis, place))) {
        let taps = (0..size[axis]).filter_map(|tap| Some([source(&conv, axis, place, tap)?, tap]));
        pairs.push(Pairs::new(taps, [from, size].map(|grid| strides(&conv, grid)[axis])));
    }
    let ((rows, columns), row_len) = (pairs.split_at(to[0]), to[1] * conv.groups);
    dispatcher.vector_chunks(
        output,
        task_len(row_len, row_len),
        #[inline(always)]
        |start, chunk| {
            for (row, nth) in chunk.chunks_exact_mut(row_len).zip(start / row_len..) {
                let image = &images[nth / to[0] * from[0] * from[1] * conv.groups..];
                match bias {
                    Some(bias) => {
                        row.chunks_exact_mut(bias.len()).for_each(|it| it.copy_from_slice(bias))
                    }
                    None => row.fill(0.0),
                }
                for (sums, &column) in row.chunks_exact_mut(conv.groups).zip(columns) {
                    add_products(sums, [image, turned], [rows[nth % to[0]], column]);
                }
            }
        },
    );
    Ok(())
}

pub(super) fn forward(
    on: Convolver,
    inputs: [&[f32]; 2],
    bias: Option<&[f32]>,
    result: &mut [f32],
) -> Result<()> {
    let Windows { image, output, .. } = on.conv.windows;
    gather(on, ([image, output], pixel), inputs, bias, result)
}

pub(super) fn input_gradient(on: Convolver, inputs: [&[f32]; 2], result: &mut [f32]) -> Result<()> {
    let Windows { image, output, .. } = on.conv.windows;
    gather(on, ([output, image], window), inputs, None, result)
}

/// A few rows of an image give a gradient each, and those are then added up.
pub(super) fn weight_gradient(
    on: Convolver,
    [gradient, images]: [&[f32]; 2],
    result: &mut [f32],
) -> Result<()> {
    let Convolver { dispatcher, workspace: Workspace { shared, pairs, .. }, conv } = on;
    let (len, Windows { batch, image, output, size, .. }) = (result.len(), conv.windows);
    let rows = 8192usize.div_ceil(output[1] * conv.groups).max(64 / output[1]);
    let (bands, places) =
        (output[0].div_ceil(rows), |axis| [output, image].map(|grid| strides(&conv, grid)[axis]));
    let under = |axis, tap| move |window| Some([window, pixel(&conv, axis, window, tap)?]);
    pairs.clear();
    pairs.extend(
        (0..size[1]).map(|tap| Pairs::new((0..output[1]).filter_map(under(1, tap)), places(1))),
    );
    for band in (0..output[0]).step_by(rows).map(|first| first..output[0].min(first + rows)) {
        pairs.extend(
            (0..size[0]).map(|tap| Pairs::new(band.clone().filter_map(under(0, tap)), places(0))),
        );
    }
    let (columns, banded) = pairs.split_at(size[1]);
    let (turned, parts) = shared.at_least((1 + batch * bands) * len)?.split_at_mut(len);
    dispatcher.vector_chunks(
        parts,
        len,
        #[inline(always)]
        |start, sums| {
            let (nth, rows) = (start / len / bands, &banded[start / len % bands * size[0]..]);
            let factors = [gradient, images].map(|all| &all[nth * (all.len() / batch)..]);
            sums.fill(0.0);
            for (tap, sums) in sums.chunks_exact_mut(conv.groups).enumerate() {
                add_products(sums, factors, [rows[tap / size[1]], columns[tap % size[1]]]);
            }
        },
    );
    let lines = Lines { outer: 1, length: batch * bands, inner: len };
    reduce::finish(dispatcher, Fold::Sum, lines, parts, turned);
    transpose(turned, len / conv.groups, result);
    Ok(())
}
