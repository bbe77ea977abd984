//! Applies a transform down and across a square, each place of which is a line of channels.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use pulp::{Arch, Simd, WithSimd};

use super::matrices::{SIDE, Transform};
use crate::aligned::LINE;

/// The body for each `$at` below `$count`, written out, so that a matrix's zeros cost nothing.
macro_rules! unrolled {
    ($at:ident < $count:expr => $body:block) => {
        unrolled!(@ $at, $count, $body, 0 1 2 3 4 5)
    };
    (@ $at:ident, $count:expr, $body:block, $($each:literal)*) => {$(
        let $at: usize = $each;
        if $at < $count $body
    )*};
}

/// Where the places of a square lie.
pub(super) trait Places: Copy {
    fn at(self, row: usize, column: usize) -> *mut f32;
}

/// In rows of `side`, evenly spaced.
#[derive(Clone, Copy)]
pub(super) struct Spaced {
    pub start: *mut f32,
    pub side: usize,
    pub stride: usize,
}

impl Places for Spaced {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add((row * self.side + column).wrapping_mul(self.stride))
    }
}

/// So far beyond each address of a table.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a>(pub &'a [[*mut f32; SIDE]; SIDE], pub usize);

impl Places for Listed<'_> {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.0[row][column].wrapping_add(self.1)
    }
}

/// Writes `matrix * from * transposed matrix + bias`.
///
/// # Safety
///
/// A line must be readable at each place of `from`, and be this thread's alone at each of `to`.
#[inline(always)]
pub(super) unsafe fn transform<T: Transform>(
    arch: Arch,
    from: impl Places,
    to: impl Places,
    bias: Option<&[f32; LINE]>,
) {
    arch.dispatch(InBounds::<T, _, _> { from, to, bias, transform: PhantomData });
}

struct InBounds<'a, T, From, To> {
    from: From,
    to: To,
    bias: Option<&'a [f32; LINE]>,
    transform: PhantomData<T>,
}

impl<T: Transform, From: Places, To: Places> WithSimd for InBounds<'_, T, From, To> {
    type Output = ();

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name places in the square too")]
    fn with_simd<S: Simd>(self, simd: S) {
        let zero = simd.splat_f32s(0.0);
        let mut halfway = [[[MaybeUninit::<S::f32s>::uninit(); SIDE]; SIDE]; LINE];
        let vectors = LINE / S::F32_LANES;
        for column in 0..T::FROM {
            for vector in 0..vectors {
                let mut line = [zero; SIDE];
                unrolled!(row < T::FROM => {
                    let place = self.from.at(row, column).cast::<S::f32s>().wrapping_add(vector);
                    // SAFETY: the caller vouches for a line there.
                    line[row] = unsafe { place.read_unaligned() };
                });
                let line = multiply::<T, S>(simd, line);
                unrolled!(row < T::TO => { halfway[vector][row][column].write(line[row]); });
            }
        }
        for row in 0..T::TO {
            for vector in 0..vectors {
                let mut line = [zero; SIDE];
                unrolled!(column < T::FROM => {
                    // SAFETY: the first pass has written these.
                    line[column] = unsafe { halfway[vector][row][column].assume_init() };
                });
                let mut line = multiply::<T, S>(simd, line);
                if let Some(bias) = self.bias {
                    let lanes = &bias[vector * S::F32_LANES..][..S::F32_LANES];
                    let bias = bytemuck::pod_read_unaligned(bytemuck::cast_slice(lanes));
                    unrolled!(column < T::TO => { line[column] = simd.add_f32s(line[column], bias); });
                }
                unrolled!(column < T::TO => {
                    let place = self.to.at(row, column).cast::<S::f32s>().wrapping_add(vector);
                    // SAFETY: the caller vouches for a line there.
                    unsafe { place.write_unaligned(line[column]) };
                });
            }
        }
    }
}

#[inline(always)]
fn multiply<T: Transform, S: Simd>(simd: S, from: [S::f32s; SIDE]) -> [S::f32s; SIDE] {
    let mut to = from;
    unrolled!(row < T::TO => {
        let mut sum = None;
        unrolled!(column < T::FROM => {
            let (number, value) = (T::MATRIX[row][column], from[column]);
            sum = match sum {
                _ if number == 0.0 => sum,
                None if number == 1.0 => Some(value),
                None => Some(simd.mul_f32s(simd.splat_f32s(number), value)),
                Some(sum) if number == 1.0 => Some(simd.add_f32s(sum, value)),
                Some(sum) => Some(simd.mul_add_f32s(simd.splat_f32s(number), value, sum)),
            };
        });
        to[row] = sum.unwrap_or(simd.splat_f32s(0.0));
    });
    to
}
