//! The innermost loops of a matmul: tiles of the result that stay in registers.

use std::marker::PhantomData;
use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::MOST_LEAVES;
use super::product::{Floats, Product};
use crate::aligned::LINE;
use crate::dispatcher::prefetch;

/// No instruction set has a wider panel.
pub(super) const WIDEST: usize = 64;
/// Every tile's height divides this.
pub(super) const ROW_GROUP: usize = 24;
/// The height of the tiles of a wide panel.
pub(super) const TILE_ROWS: usize = 6;
/// The same, in the registers of AMX.
pub(super) const AMX_ROWS: usize = 32;

/// What is added to a matmul as it is written.
#[derive(Clone, Copy)]
pub(super) enum Addend<'a> {
    Nothing,
    /// What the output holds.
    Output,
    /// A number for each column.
    Bias(&'a [f32]),
}

/// Some rows of the left factor by a narrow panel of the right one.
pub(super) struct Panel<'a> {
    /// Element `[i, k]` is at `left + left_rows[i] + left_depth[k]`.
    pub left: *const f32,
    pub left_rows: &'a [isize],
    pub left_depth: &'a [isize],
    /// The depth is cut in this many, whose products are added up in a binary tree.
    pub leaves: usize,
    /// Element `[k, j]` is at `right + k * right_stride + j`.
    pub right: *const f32,
    pub right_stride: isize,
    /// Element `[i, j]` is at `output + output_rows[i] + j`.
    pub output: *mut f32,
    pub output_rows: &'a [isize],
    pub width: usize,
    pub addend: Addend<'a>,
}

/// The most columns in a panel.
pub(crate) fn panel_width(arch: Arch) -> usize {
    struct Width;
    impl WithSimd for Width {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
        }
    }
    arch.dispatch(Width)
}

/// How many columns of the right factor are read for a panel of `width`, where `most` is the
/// [`panel_width`]. It is a whole number of vectors, and may be more than is really read.
pub(super) fn read_width(width: usize, most: usize) -> usize {
    width.next_power_of_two().max(most.min(16))
}

impl Panel<'_> {
    /// # Safety
    ///
    /// `width` must be at most the [`panel_width`]. All the elements of `left` must be readable,
    /// and of each row of `right` the [`read_width`]; those of `output` must be this thread's
    /// alone.
    pub unsafe fn multiply(&self, arch: Arch) {
        match self.leaves {
            1 => arch.dispatch(Checked::<0, Floats>(self, PhantomData)),
            _ => arch
                .dispatch(Checked::<{ MOST_LEAVES.ilog2() as usize }, Floats>(self, PhantomData)),
        }
    }

    /// As [`multiply`](Self::multiply), where each element of the factors is a pair of bfloat16.
    ///
    /// # Safety
    ///
    /// Likewise.
    pub unsafe fn multiply_pairs(&self, arch: Arch) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        fn natively(panel: &Panel, simd: pulp::x86::V4) {
            Checked::<0, super::product::Pairs>(panel, PhantomData).with_simd(simd);
        }
        match arch {
            // SAFETY: the CPU has these instructions.
            #[cfg(target_arch = "x86_64")]
            Arch::V4(simd) if is_x86_feature_detected!("avx512bf16") => unsafe {
                natively(self, simd)
            },
            #[cfg(test)]
            _ => arch.dispatch(Checked::<0, super::product::EmulatedPairs>(self, PhantomData)),
            #[cfg(not(test))]
            _ => unreachable!("factors are paired only for a CPU that multiplies pairs"),
        }
    }
}

/// A panel for which the caller of [`Panel::multiply`] has vouched. Its tree has at most `LEVELS`.
struct Checked<'a, const LEVELS: usize, P>(&'a Panel<'a>, PhantomData<P>);

impl<const LEVELS: usize, P: Product> WithSimd for Checked<'_, LEVELS, P> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match (self.0.width.div_ceil(S::F32_LANES), S::REGISTER_COUNT >= 32) {
            (1, _) => self.tiles::<S, 8, 4, 1>(simd),
            (2, true) => self.tiles::<S, 8, 4, 2>(simd),
            (_, true) => self.tiles::<S, 6, 2, 4>(simd),
            (_, false) => self.tiles::<S, 6, 4, 2>(simd),
        }
    }
}

impl<const LEVELS: usize, P: Product> Checked<'_, LEVELS, P> {
    /// Covers the rows with tiles of `TALL`, and what is left over with tiles of `SHORT`.
    #[inline(always)]
    fn tiles<S: Simd, const TALL: usize, const SHORT: usize, const VECTORS: usize>(&self, simd: S) {
        let (mut row, rows) = (0, self.0.left_rows.len());
        let mut tall = [[[simd.splat_f32s(0.0); VECTORS]; TALL]; LEVELS];
        let mut short = [[[simd.splat_f32s(0.0); VECTORS]; SHORT]; LEVELS];
        // Where short ones come out even, a tall one would leave an odd rest.
        while row + TALL <= rows + 1 && (rows - row != 2 * SHORT || 2 * SHORT <= TALL) {
            self.tile(simd, row, &mut tall);
            row += TALL;
        }
        while row < rows {
            self.tile(simd, row, &mut short);
            row += SHORT;
        }
    }

    /// `waiting` holds the sum at each level of the tree that lacks its right-hand neighbour.
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first: usize,
        waiting: &mut [[[S::f32s; VECTORS]; ROWS]; LEVELS],
    ) {
        let panel = self.0;
        // A tile that hangs over the edge computes the last row again, and drops it.
        let last = panel.left_rows.len() - 1;
        let mut rows = [panel.left; ROWS];
        for (nth, row) in rows.iter_mut().enumerate() {
            *row = row.wrapping_offset(panel.left_rows[last.min(first + nth)]);
        }

        for &row in panel.output_rows.iter().skip(first).take(ROWS) {
            for line in 0..(VECTORS * S::F32_LANES).div_ceil(LINE) {
                prefetch(panel.output.wrapping_offset(row).wrapping_add(line * LINE));
            }
        }

        let (mut leaf, leaves) = (0, if LEVELS == 0 { 1 } else { panel.leaves });
        let each = panel.left_depth.len() >> leaves.trailing_zeros();
        let sums = loop {
            let mut sums = self.products(simd, rows, leaf * each..(leaf + 1) * each);
            let joins = leaf.trailing_ones() as usize;
            for earlier in &waiting[..joins] {
                for (sums, earlier) in sums.iter_mut().zip(earlier) {
                    add_vectors(simd, sums, *earlier);
                }
            }
            leaf += 1;
            if leaf == leaves {
                break sums;
            }
            waiting[joins] = sums;
        };

        if first + ROWS <= last + 1 && panel.width == VECTORS * S::F32_LANES {
            self.write_whole(simd, first, sums);
        } else {
            let spilled = sums;
            self.write_edge(
                first,
                bytemuck::cast_slice(spilled.as_flattened()),
                VECTORS * S::F32_LANES,
            );
        }
    }

    /// Each element is one chain of fused multiply-adds, so its bits do not depend on the tile.
    #[inline(always)]
    fn products<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        rows: [*const f32; ROWS],
        depth: Range<usize>,
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let Panel { left_depth, right, right_stride, .. } = *self.0;
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let mut right = right.wrapping_offset(depth.start as isize * right_stride);
        for &depth in &left_depth[depth] {
            // SAFETY: the tile is no wider than the read width of the panel's rows.
            let factors = unsafe { right.cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for (sums, row) in sums.iter_mut().zip(rows) {
                // SAFETY: this is an element of the left factor.
                let scale = simd.splat_f32s(unsafe { *row.wrapping_offset(depth) });
                for (sum, factor) in sums.iter_mut().zip(factors) {
                    *sum = P::mul_add(simd, scale, factor, *sum);
                }
            }
            right = right.wrapping_offset(right_stride);
        }
        sums
    }

    /// Writes a tile that lies within the panel.
    #[inline(always)]
    fn write_whole<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        first: usize,
        mut sums: [[S::f32s; VECTORS]; ROWS],
    ) {
        let Panel { output, output_rows, addend, .. } = *self.0;
        let offsets = &output_rows[first..first + ROWS];
        let row = |nth: usize| output.wrapping_offset(offsets[nth]).cast::<[S::f32s; VECTORS]>();
        match addend {
            Addend::Nothing => {}
            Addend::Output => {
                for (nth, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the output's row fills these vectors.
                    add_vectors(simd, sums, unsafe { row(nth).read_unaligned() });
                }
            }
            Addend::Bias(bias) => {
                let bias = bias[..VECTORS * S::F32_LANES].as_ptr().cast::<[S::f32s; VECTORS]>();
                // SAFETY: the slice was just cut to the size of these vectors.
                let bias = unsafe { bias.read_unaligned() };
                for sums in &mut sums {
                    add_vectors(simd, sums, bias);
                }
            }
        }
        for (nth, sums) in sums.iter().enumerate() {
            // SAFETY: the output's row fills these vectors, and is this thread's alone.
            unsafe { row(nth).write_unaligned(*sums) };
        }
    }

    /// Writes the part of a tile that lies within the panel.
    #[inline(never)]
    fn write_edge(&self, first: usize, tile: &[f32], tile_width: usize) {
        let Panel { output, output_rows, width, addend, .. } = *self.0;
        for (&offset, sums) in output_rows[first..].iter().zip(tile.chunks_exact(tile_width)) {
            // SAFETY: this is a row of the output, which is this thread's alone.
            let row =
                unsafe { std::slice::from_raw_parts_mut(output.wrapping_offset(offset), width) };
            let pairs = row.iter_mut().zip(sums);
            match addend {
                Addend::Nothing => pairs.for_each(|(y, sum)| *y = *sum),
                Addend::Output => pairs.for_each(|(y, sum)| *y += sum),
                Addend::Bias(bias) => pairs.zip(bias).for_each(|((y, sum), bias)| *y = sum + bias),
            }
        }
    }
}

#[inline(always)]
fn add_vectors<S: Simd, const N: usize>(simd: S, sums: &mut [S::f32s; N], addends: [S::f32s; N]) {
    for nth in 0..N {
        sums[nth] = simd.add_f32s(sums[nth], addends[nth]);
    }
}
