//! Kernels that move elements without looking at them.

use std::ops::Range;

use bytemuck::Pod;
use trainer_core::MAX_AXES;
use trainer_graph::{Axis, Buffer, View};

use crate::dispatcher::{Dispatcher, TASK, task_len};
use crate::memory::Reader;

pub(super) fn place<T: Pod + Send + Sync>(
    dispatcher: &Dispatcher,
    view: &View,
    input: &[T],
    fill: T,
    output: &mut [T],
) {
    if input.len() < output.len() {
        dispatcher.chunks(output, TASK, &|_, chunk| chunk.fill(fill));
    }
    if input.is_empty() {
        return;
    }
    let stride = view.innermost().stride;
    for (part, to) in Runs::new(view, 0, input.len()) {
        let part = &input[part];
        if stride == 1 {
            output[to..][..part.len()].copy_from_slice(part);
        } else {
            for (nth, &element) in part.iter().enumerate() {
                output[to.wrapping_add_signed(nth as isize * stride)] = element;
            }
        }
    }
}

pub(super) fn concat(
    dispatcher: &Dispatcher,
    rows: usize,
    (reader, inputs): (Reader, &[Buffer]),
    output: &mut [u8],
) {
    let width = output.len() / rows;
    dispatcher.chunks(output, task_len(width, width / size_of::<f32>()), &|first, chunk| {
        let (parts, mut start) = (inputs.iter().map(|input| reader.read(input)), 0);
        for part in parts.filter(|part| !part.is_empty()) {
            let columns = part.len() / rows;
            let pieces = part.chunks_exact(columns).skip(first / width);
            for (row, piece) in chunk.chunks_exact_mut(width).zip(pieces) {
                row[start..][..columns].copy_from_slice(piece);
            }
            start += columns;
        }
    });
}

/// Where a stretch of a view starts in the viewed buffer, if its elements are neighbours there.
#[inline(always)]
pub(super) fn contiguous_start(view: &View, stretch: &Range<usize>) -> Option<usize> {
    let (inner, outer) = view.axes().split_last().filter(|(inner, _)| inner.stride == 1)?;
    if outer.is_empty() {
        return Some(view.offset() + stretch.start);
    }
    let (mut row, first) = (stretch.start / inner.count, stretch.start % inner.count);
    if first + stretch.len() > inner.count {
        return None;
    }
    let mut start = view.offset() + first;
    for axis in outer.iter().rev() {
        start = start.wrapping_add_signed((row % axis.count) as isize * axis.stride);
        row /= axis.count;
    }
    Some(start)
}

/// Fused micro-batches add one.
const MOST_AXES: usize = MAX_AXES + 1;

/// A stretch of a view, in runs along its innermost dimension. Each run is its range within the
/// stretch, and the offset of its first element in the viewed buffer.
pub(super) struct Runs<'a> {
    axes: &'a [Axis],
    position: [usize; MOST_AXES],
    offset: isize,
    left: Range<usize>,
}

impl<'a> Runs<'a> {
    #[inline(always)]
    pub fn new(view: &'a View, mut start: usize, len: usize) -> Self {
        let (mut position, mut offset) = ([0; MOST_AXES], view.offset() as isize);
        for (at, axis) in view.axes().iter().enumerate().rev() {
            (position[at], start) = (start % axis.count, start / axis.count);
            offset += position[at] as isize * axis.stride;
        }
        Self { axes: view.axes(), position, offset, left: 0..len }
    }
}

impl Iterator for Runs<'_> {
    type Item = (Range<usize>, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.left.is_empty() {
            return None;
        }
        let last = self.axes.len() - 1;
        let len = self.left.len().min(self.axes[last].count - self.position[last]);
        let run = (self.left.start..self.left.start + len, self.offset as usize);
        self.left.start += len;
        let mut steps = len;
        for (axis, position) in self.axes.iter().zip(&mut self.position).rev() {
            *position += steps;
            self.offset += steps as isize * axis.stride;
            if *position < axis.count {
                break;
            }
            (*position, steps) = (0, 1);
            self.offset -= axis.count as isize * axis.stride;
        }
        Some(run)
    }
}
