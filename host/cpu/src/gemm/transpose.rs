//! Transposes blocks of a matrix.

use pulp::Arch;

/// The side of a square that is transposed in registers.
const SIDE: usize = 8;

/// Element `j` of the run at `from + sources[i]` goes to element `i` of the run at `to + target(j)`,
/// for each `j` below `len`.
///
/// # Safety
///
/// The sources must be readable, and the targets this thread's alone.
#[inline(always)]
pub(super) unsafe fn transpose(
    arch: Arch,
    (from, sources): (*const f32, &[isize]),
    (to, target): (*mut f32, impl Fn(usize) -> isize),
    len: usize,
) {
    let (groups, whole) = (sources.as_chunks::<SIDE>().0, len - len % SIDE);
    for (nth, group) in groups.iter().enumerate() {
        for first in (0..whole).step_by(SIDE) {
            let rows = group.map(|source| from.wrapping_offset(source).wrapping_add(first));
            let column = |at| to.wrapping_offset(target(first + at)).wrapping_add(nth * SIDE);
            // SAFETY: the square lies within the runs, for which the caller vouches.
            unsafe { turn_square(arch, rows, std::array::from_fn(column)) };
        }
    }
    for (i, &source) in sources.iter().enumerate() {
        for j in if i < groups.len() * SIDE { whole } else { 0 }..len {
            // SAFETY: these are elements of the runs, for which the caller vouches.
            unsafe { *to.offset(target(j)).add(i) = *from.offset(source).add(j) };
        }
    }
}

/// # Safety
///
/// [`SIDE`] floats must be readable at each row, and writable at each column.
#[inline(always)]
unsafe fn turn_square(arch: Arch, rows: [*const f32; SIDE], columns: [*mut f32; SIDE]) {
    #[cfg(target_arch = "x86_64")]
    if matches!(arch, Arch::V3(_) | Arch::V4(_)) {
        // SAFETY: both of these have AVX, and the caller vouches for the memory.
        return unsafe { turn_square_avx(rows, columns) };
    }
    let _ = arch;
    // SAFETY: the caller vouches for the rows.
    let rows = rows.map(|row| unsafe { row.cast::<[f32; SIDE]>().read() });
    for (at, column) in columns.into_iter().enumerate() {
        // SAFETY: the caller vouches for the columns.
        unsafe { column.cast::<[f32; SIDE]>().write(rows.map(|row| row[at])) };
    }
}

/// The compiler does not find these shuffles by itself.
///
/// # Safety
///
/// As for [`turn_square`], on a CPU with AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn turn_square_avx(rows: [*const f32; SIDE], columns: [*mut f32; SIDE]) {
    use std::arch::x86_64::{
        _mm256_loadu2_m128, _mm256_storeu_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
    };
    for half in [0, 4] {
        // SAFETY: the caller vouches for the instructions and for the memory.
        unsafe {
            // Each holds four columns of two rows, one in each of its lanes.
            let a = _mm256_loadu2_m128(rows[4].add(half), rows[0].add(half));
            let b = _mm256_loadu2_m128(rows[5].add(half), rows[1].add(half));
            let c = _mm256_loadu2_m128(rows[6].add(half), rows[2].add(half));
            let d = _mm256_loadu2_m128(rows[7].add(half), rows[3].add(half));
            let (ac, bd) = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
            _mm256_storeu_ps(columns[half], _mm256_unpacklo_ps(ac, bd));
            _mm256_storeu_ps(columns[half + 1], _mm256_unpackhi_ps(ac, bd));
            let (ac, bd) = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
            _mm256_storeu_ps(columns[half + 2], _mm256_unpacklo_ps(ac, bd));
            _mm256_storeu_ps(columns[half + 3], _mm256_unpackhi_ps(ac, bd));
        }
    }
}
