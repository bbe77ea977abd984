//! What the kernels' tests share.

use std::fmt::Debug;
use std::sync::atomic::AtomicU64;

use pulp::Arch;
use trainer_core::Random;

use crate::dispatcher::Dispatcher;

pub fn numbers(random: &mut Random, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.uniform() - 0.5).collect()
}

/// The result of `work`, which must have the same bits on each instruction set that this machine
/// has, and with any number of threads.
pub fn on_every_cpu(work: impl Fn(&Dispatcher) -> Vec<f32>) -> Vec<f32> {
    static PROGRESS: AtomicU64 = AtomicU64::new(0);
    let run = |threads, arch| {
        work(&Dispatcher { arch, bf16: None, ..Dispatcher::new(threads, &PROGRESS).unwrap() })
    };
    let others = [
        Some((3, Arch::new())),
        Some((1, Arch::Scalar)),
        #[cfg(target_arch = "x86_64")]
        pulp::x86::V3::try_new().map(|simd| (2, Arch::V3(simd))),
    ];
    let result = run(1, Arch::new());
    for (threads, arch) in others.into_iter().flatten() {
        let same = run(threads, arch).iter().zip(&result).all(|(a, b)| a.to_bits() == b.to_bits());
        assert!(same, "different bits with {threads} threads on {arch:?}");
    }
    result
}

pub fn assert_close(found: &[f32], expected: &[f32], case: &impl Debug) {
    assert_eq!(found.len(), expected.len());
    let tolerance = 1e-5 * expected.iter().fold(10.0, |most, value| value.abs().max(most));
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() < tolerance, "{found} for {expected} at {at} of {case:?}");
    }
}
