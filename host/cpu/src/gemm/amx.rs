//! The innermost loops of a matmul on pairs of bfloat16, in the tile registers of Intel's AMX.
//!
//! Rust has no stable intrinsics for them. The compiler never uses those registers, so they keep their
//! values from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::slice;

use pulp::Arch;

use super::tile::{AMX_ROWS as BLOCK, Addend, Panel};
use super::transpose::transpose;
use super::{DEPTH, Operand};
use crate::aligned::LINE;
use crate::dispatcher::prefetch_lines;

/// A register has this many rows, of as many floats or pairs. Four of them hold a block of the result.
const SIDE: usize = BLOCK / 2;
/// Of a packed strip's rows. It is no power of two, so that they fall in different sets of the cache.
const STRIDE: usize = DEPTH + LINE;
const FLOAT: isize = size_of::<f32>() as isize;

/// Asks Linux for the registers, which it gives to no process by default.
pub(crate) fn enable() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
        // SAFETY: the call takes no pointer.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
}

#[repr(C, align(64))]
#[derive(Default)]
struct Config {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

#[repr(align(64))]
struct Spill([[f32; BLOCK]; BLOCK]);

/// This thread's registers, set up for a depth. Registers 0 to 3 are sums, 4 and 5 of the left factor, and 6
/// and 7 of the right one.
pub(super) struct Tiles {
    depth: usize,
    /// The pairs that are multiplied at once. If the depth is no multiple of it, the last step goes back over
    /// some rows of the right factor, and the left one has zeros for those.
    step: usize,
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: they were configured. Released, they cost a context switch nothing.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}

impl Tiles {
    /// # Safety
    ///
    /// [`enable`] must have succeeded.
    pub unsafe fn new(depth: usize) -> Self {
        assert!((1..=DEPTH).contains(&depth));
        let (step, mut config) = (depth.min(SIDE), Config::default());
        let shapes = [[SIDE, SIDE], [SIDE, SIDE], [SIDE, step], [step, SIDE]];
        config.palette[0] = 1;
        for register in 0..8 {
            let [rows, columns] = shapes[register / 2];
            config.rows[register] = rows as u8;
            config.row_bytes[register] = (columns * size_of::<f32>()) as u16;
        }
        // SAFETY: the configuration is a valid one, and the caller vouches for the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) };
        Self { depth, step }
    }

    /// Copies at most a block's rows of the left factor, whose element `[i, k]` is at
    /// `origin + rows[i] + depth[k]`.
    #[inline(always)]
    pub fn pack(
        &self,
        arch: Arch,
        (left, origin): (&Operand, usize),
        [rows, depth]: [&[isize]; 2],
        strip: &mut [f32],
    ) {
        let (strip, whole) = (&mut strip[..BLOCK * STRIDE], self.depth - self.depth % self.step);
        assert!(rows.len() <= BLOCK && depth.len() == self.depth);
        let rest = whole + self.depth.next_multiple_of(self.step) - self.depth;
        if whole < self.depth {
            strip.chunks_exact_mut(STRIDE).for_each(|row| row[whole..whole + self.step].fill(0.0));
        }
        let runs = |a: &isize, b: &isize| a + 1 == *b;
        for (depth, mut at) in [(&depth[..whole], 0), (&depth[whole..], rest)] {
            if left.grid.columns.step() == 1 {
                for run in depth.chunk_by(runs) {
                    for (to, row) in strip.chunks_exact_mut(STRIDE).zip(rows) {
                        let from = &left.values[origin.wrapping_add_signed(row + run[0])..];
                        to[at..at + run.len()].copy_from_slice(&from[..run.len()]);
                    }
                    at += run.len();
                }
                continue;
            }
            for run in rows.chunk_by(runs) {
                let from = left.values.as_ptr().wrapping_add(origin).wrapping_offset(run[0]);
                let to = (strip.as_mut_ptr().wrapping_add(at), |row| (row * STRIDE) as isize);
                // SAFETY: the factor fits its buffer, and the strip holds these rows of it.
                unsafe { transpose(arch, (from, depth), to, run.len()) };
                at += run.len() * STRIDE;
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Panel::multiply`], with a [packed](Self::pack) strip for its left factor.
    #[inline(always)]
    pub unsafe fn multiply(&self, panel: &Panel) {
        let rows = panel.output_rows;
        let is_even =
            rows.len() == BLOCK && rows.windows(3).all(|it| it[1] - it[0] == it[2] - it[1]);
        for first in (0..panel.width).step_by(BLOCK) {
            let (output, width) =
                (panel.output.wrapping_add(first), BLOCK.min(panel.width - first));
            // SAFETY: each lies within the panel, or is the spill.
            unsafe {
                if is_even && width == BLOCK {
                    let place = (output.offset(rows[0]), rows[1] - rows[0]);
                    match panel.addend {
                        Addend::Nothing => clear_sums(),
                        Addend::Output => load_sums(place.0, place.1),
                        Addend::Bias(bias) => load_sums(bias[first..first + BLOCK].as_ptr(), 0),
                    }
                    self.add_products(panel, first);
                    store_sums(place.0, place.1);
                    continue;
                }
                let row = |offset: isize| slice::from_raw_parts_mut(output.offset(offset), width);
                let mut spill = Spill([[0.0; BLOCK]; BLOCK]);
                for (to, &offset) in spill.0.iter_mut().zip(rows) {
                    match panel.addend {
                        Addend::Nothing => {}
                        Addend::Output => to[..width].copy_from_slice(row(offset)),
                        Addend::Bias(bias) => {
                            to[..width].copy_from_slice(&bias[first..first + width])
                        }
                    }
                }
                load_sums(spill.0.as_ptr().cast(), BLOCK as isize);
                self.add_products(panel, first);
                store_sums(spill.0.as_mut_ptr().cast(), BLOCK as isize);
                spill
                    .0
                    .iter()
                    .zip(rows)
                    .for_each(|(from, &it)| row(it).copy_from_slice(&from[..width]));
            }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply).
    #[inline(always)]
    unsafe fn add_products(&self, panel: &Panel, column: usize) {
        // Where the panel has no second register's worth, the first is multiplied again, and dropped.
        let beside = if panel.width - column > SIDE { SIDE } else { 0 };
        let mut next_rows = panel.output_rows.iter();
        for at in (0..self.depth).step_by(self.step) {
            let (left, row) =
                (panel.left.wrapping_add(at), at.min(self.depth - self.step) as isize);
            let right = panel.right.wrapping_add(column).wrapping_offset(row * panel.right_stride);
            for &offset in next_rows.by_ref().take(4) {
                let next = panel.output.wrapping_offset(offset).wrapping_add(column + BLOCK);
                prefetch_lines(next, BLOCK);
            }
            // SAFETY: the loads lie in the strip and the panel. The right factor passes through the
            // first-level cache, so that the strip stays there.
            unsafe {
                asm!(
                    "tileloadd tmm4, [{top} + {left_stride}]",
                    "tileloaddt1 tmm6, [{first} + {right_stride}]",
                    "tdpbf16ps tmm0, tmm4, tmm6",
                    "tileloaddt1 tmm7, [{second} + {right_stride}]",
                    "tdpbf16ps tmm1, tmm4, tmm7",
                    "tileloadd tmm5, [{bottom} + {left_stride}]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    top = in(reg) left,
                    bottom = in(reg) left.wrapping_add(SIDE * STRIDE),
                    left_stride = in(reg) STRIDE as isize * FLOAT,
                    first = in(reg) right,
                    second = in(reg) right.wrapping_add(beside),
                    right_stride = in(reg) panel.right_stride * FLOAT,
                    options(nostack, readonly),
                );
            }
        }
    }
}

#[inline(always)]
unsafe fn clear_sums() {
    // SAFETY: the caller has configured the registers.
    unsafe {
        asm!(
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            options(nostack, nomem)
        );
    }
}

#[inline(always)]
unsafe fn load_sums(block: *const f32, stride: isize) {
    // SAFETY: the caller has configured the registers, and vouches for the block.
    unsafe {
        asm!(
            "tileloadd tmm0, [{top} + {stride}]",
            "tileloadd tmm1, [{top} + {stride} + 64]",
            "tileloadd tmm2, [{bottom} + {stride}]",
            "tileloadd tmm3, [{bottom} + {stride} + 64]",
            top = in(reg) block,
            bottom = in(reg) block.offset(SIDE as isize * stride),
            stride = in(reg) stride * FLOAT,
            options(nostack, readonly),
        );
    }
}

#[inline(always)]
unsafe fn store_sums(block: *mut f32, stride: isize) {
    // SAFETY: the caller has configured the registers, and vouches for the block.
    unsafe {
        asm!(
            "tilestored [{top} + {stride}], tmm0",
            "tilestored [{top} + {stride} + 64], tmm1",
            "tilestored [{bottom} + {stride}], tmm2",
            "tilestored [{bottom} + {stride} + 64], tmm3",
            top = in(reg) block,
            bottom = in(reg) block.offset(SIDE as isize * stride),
            stride = in(reg) stride * FLOAT,
            options(nostack),
        );
    }
}
