//! How a tile multiplies: floats, or pairs of bfloat16 that lie in the place of floats.

use pulp::Simd;

pub(super) trait Product {
    fn mul_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s;
}

pub(super) struct Floats;

impl Product for Floats {
    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        simd.mul_add_f32s(a, b, sum)
    }
}

/// Only for AVX-512's vectors, on a CPU with AVX-512 BF16.
#[cfg(target_arch = "x86_64")]
pub(super) struct Pairs;

#[cfg(target_arch = "x86_64")]
impl Product for Pairs {
    #[inline(always)]
    fn mul_add<S: Simd>(_: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        use std::arch::x86_64::{__m512, _mm512_dpbf16_ps};
        use std::mem::transmute_copy;

        assert_eq!(size_of::<S::f32s>(), size_of::<__m512>());
        // SAFETY: all are vectors of one size, and the panel has checked for the instruction.
        unsafe {
            let [a, b] = [transmute_copy(&a), transmute_copy(&b)];
            transmute_copy(&_mm512_dpbf16_ps(transmute_copy(&sum), a, b))
        }
    }
}

/// What that instruction does, so that all else is tested on any CPU.
#[cfg(test)]
pub(super) struct EmulatedPairs;

#[cfg(test)]
impl Product for EmulatedPairs {
    #[inline(always)]
    fn mul_add<S: Simd>(_: S, a: S::f32s, b: S::f32s, mut sum: S::f32s) -> S::f32s {
        use crate::bf16::widen;

        let (factors, sums) = ([a, b], std::slice::from_mut(&mut sum));
        let (pairs, sums) =
            (bytemuck::cast_slice::<_, [u16; 2]>(&factors), bytemuck::cast_slice_mut(sums));
        for ((a, b), sum) in pairs.iter().zip(&pairs[sums.len()..]).zip(sums) {
            *sum = widen(a[0]).mul_add(widen(b[0]), widen(a[1]).mul_add(widen(b[1]), *sum));
        }
        sum
    }
}
