//! The threads and the instruction set that kernels run on.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use pulp::{Arch, Simd, WithSimd};
use trainer_core::Result;

use crate::aligned::{Aligned, LINE};
use crate::pool::Pool;

/// The elements that make a task of a memory-bound kernel worth handing to another thread.
pub(crate) const TASK: usize = 1 << 14;

/// How many elements to give a task, if they come in units of `unit` that read `cost` each.
pub(crate) fn task_len(unit: usize, cost: usize) -> usize {
    unit * (TASK / cost.max(1)).max(1)
}

/// Runs a copy of `work` that is compiled for this instruction set. That reaches only what is
/// inlined: `work` and all that it calls must be `#[inline(always)]`.
pub(crate) fn vectorised(arch: Arch, work: impl FnMut()) {
    // pulp would call the closure through a `FnOnce` shim, which is not always inlined.
    struct Inlined<F>(F);
    impl<F: FnMut()> WithSimd for Inlined<F> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(mut self, _: S) {
            (self.0)();
        }
    }
    arch.dispatch(Inlined(work));
}

/// A hint to bring the line at this address into the cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, and it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[inline(always)]
pub(crate) fn prefetch_lines(start: *const f32, floats: usize) {
    for offset in (0..floats).step_by(LINE) {
        prefetch(start.wrapping_add(offset));
    }
}

/// The name of the vector instructions in use.
pub fn instruction_set() -> &'static str {
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Arch::V3(_) => "AVX2",
        #[cfg(target_arch = "aarch64")]
        Arch::Neon(_) => "NEON",
        _ => "scalar",
    }
}

/// Instructions that multiply bfloat16 as it is. Each kind rounds sums in a way of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bf16Instructions {
    Avx512,
    Amx,
}

impl Bf16Instructions {
    /// The fastest that this process may use.
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if matches!(Arch::new(), Arch::V4(_)) && is_x86_feature_detected!("avx512bf16") {
            return Some(if crate::gemm::amx::enable() { Self::Amx } else { Self::Avx512 });
        }
        None
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "AVX-512 BF16",
            Self::Amx => "AMX",
        }
    }
}

pub(crate) struct Dispatcher {
    pub pool: Pool,
    pub arch: Arch,
    /// Without them, bfloat16 factors are widened.
    pub bf16: Option<Bf16Instructions>,
}

impl Dispatcher {
    pub fn new(threads: usize, progress: &'static AtomicU64) -> Result<Self> {
        Ok(Self {
            pool: Pool::new(threads, progress)?,
            arch: Arch::new(),
            bf16: Bf16Instructions::detect(),
        })
    }

    /// Splits `output` into tasks of `len` elements, and calls `work` with each and its offset.
    pub fn chunks<T: Send>(
        &self,
        output: &mut [T],
        len: usize,
        work: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        let (total, output) = (output.len(), Disjoint::new(output));
        self.pool.run(total.div_ceil(len), &|task, _| {
            let start = task * len;
            // SAFETY: each task runs once, and no two have an element in common.
            work(start, unsafe { output.part(start..total.min(start + len)) });
        });
    }

    /// Runs `work` for each task, with `floats` of `memory` that are its thread's own.
    pub fn with_scratch(
        &self,
        tasks: usize,
        (memory, floats): (&mut Aligned, usize),
        work: &(dyn Fn(usize, usize, &mut [f32]) + Sync),
    ) -> Result<()> {
        let each = floats.next_multiple_of(LINE);
        let memory = Disjoint::new(memory.at_least(self.pool.threads() * each)?);
        self.pool.run(tasks, &|task, thread| {
            // SAFETY: each thread has its own part, and runs one task at a time.
            work(task, thread, unsafe { memory.part(thread * each..thread * each + floats) });
        });
        Ok(())
    }

    /// Like [`chunks`](Self::chunks), with `work` [`vectorised`].
    pub fn vector_chunks<T: Send>(
        &self,
        output: &mut [T],
        len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.chunks(output, len, &|start, chunk| {
            vectorised(
                self.arch,
                #[inline(always)]
                || work(start, chunk),
            );
        });
    }
}

/// A mutable slice that several threads write to, each in places of its own.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands other threads exclusive access to some of the elements.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub fn as_raw(&self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// # Safety
    ///
    /// Nothing else may touch these elements while the part lives.
    #[inline(always)]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(all(test, target_arch = "aarch64"))]
#[test]
fn arm_uses_the_neon_kernels() {
    assert_eq!(instruction_set(), "NEON");
}
