//! Counts values in buckets of one width.

use super::wire::Histogram;

const BUCKETS: usize = 64;

/// The least and the greatest of the finite values, if there are any.
pub fn finite_range(values: &[f32]) -> Option<(f64, f64)> {
    let finite = values.iter().filter(|value| value.is_finite());
    let (min, max) = finite.fold((f32::MAX, f32::MIN), |(min, max), &value| {
        (if value < min { value } else { min }, if value > max { value } else { max })
    });
    (min <= max).then_some((min.into(), max.into()))
}

/// Of the finite values.
pub fn of(values: &[f32]) -> Option<Histogram> {
    let (min, max) = finite_range(values)?;
    let (buckets, scale) =
        if min < max { (BUCKETS, BUCKETS as f64 / (max - min)) } else { (1, 0.0) };
    let (mut counts, mut sum, mut sum_of_squares) = ([0u64; BUCKETS], 0.0, 0.0);
    for value in values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value)) {
        counts[(((value - min) * scale) as u32 as usize).min(BUCKETS - 1)] += 1;
        sum += value;
        sum_of_squares += value * value;
    }
    let right_edges = (1..buckets).map(|edge| min + edge as f64 / scale).chain([max]).collect();
    let counts: Vec<_> = counts[..buckets].iter().map(|&count| count as f64).collect();
    let count = counts.iter().sum();
    Some(Histogram { min, max, count, sum, sum_of_squares, right_edges, counts })
}
