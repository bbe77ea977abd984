//! Assertions on floats, and on many cases at once.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::support::Case;

/// Room for float32's rounding over a few operations.
const TOLERANCE: f32 = 2e-5;

/// Runs every case even after a failure, since the set that fails tells more than the first.
pub fn each_case(cases: Vec<Case>, test: impl Fn(&Case)) {
    let fails = |case: &&Case| {
        let failed = catch_unwind(AssertUnwindSafe(|| test(case))).is_err();
        if failed {
            eprintln!("in case `{}`", case.name);
        }
        failed
    };
    let failed: Vec<_> = cases.iter().filter(fails).map(|case| &case.name).collect();
    assert!(failed.is_empty(), "{} of {} cases failed: {failed:?}", failed.len(), cases.len());
}

/// Each error is small beside its own element, or beside `scale` where terms have cancelled.
#[track_caller]
pub fn assert_close_at_scale(actual: &[f32], expected: &[f32], scale: f32) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let allowed = TOLERANCE * (expected.abs() + scale);
        assert!((actual - expected).abs() <= allowed, "element {at} is {actual}, not {expected}");
    }
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_close_at_scale(actual, expected, 1.0);
}

#[track_caller]
pub fn assert_same_bits(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(actual.to_bits() == expected.to_bits(), "element {at} is {actual}, not {expected}");
    }
}
