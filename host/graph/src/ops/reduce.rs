//! Reductions, which keep their dimensions.

use trainer_core::op::{Binary, Compare, Reduce};

use crate::autodiff::Lowered;
use crate::tape::Tensor;
use crate::{ElementType, Fold};

/// A variance is taken about the mean of one element in this many.
const SAMPLED: usize = 32;

pub(super) fn reduce<'t>(function: Reduce, x: Tensor<'t>, axes: &[usize]) -> Lowered<'t> {
    let count = x.divisor(axes);
    match function {
        Reduce::Sum => Lowered::new(x.sum(axes), move |dy, inputs| {
            inputs.add(0, dy.broadcast(&x.shape()));
        }),
        Reduce::Mean => Lowered::new(x.sum(axes) / count, move |dy, inputs| {
            inputs.add(0, (dy / count).to(x.gradient_element()).broadcast(&x.shape()));
        }),
        Reduce::Variance => moment(x, axes, true),
        Reduce::Max => extremum(Fold::Max, x, axes.to_vec()),
        Reduce::Min => extremum(Fold::Min, x, axes.to_vec()),
    }
}

/// The elements that tie for it share its gradient evenly.
fn extremum(fold: Fold, x: Tensor<'_>, axes: Vec<usize>) -> Lowered<'_> {
    let y = x.fold(fold, &axes);
    Lowered::new(y, move |dy, inputs| {
        let wins = x.compare(Compare::Eq, y).to(ElementType::Float32);
        inputs.add(0, wins * (dy / wins.sum(&axes)));
    })
}

pub(super) fn moment<'t>(x: Tensor<'t>, axes: &[usize], is_variance: bool) -> Lowered<'t> {
    let ([mean, variance], count) = (moments(x, axes), x.divisor(axes));
    Lowered::new(if is_variance { variance } else { mean }, move |dy, inputs| {
        let dx = if is_variance { (x - mean) * (dy * (2.0 / count)) } else { dy / count };
        inputs.add(0, dx.broadcast(&x.shape()));
    })
}

/// The mean and the variance, in one pass. Squares are taken about a sample's mean, which lies
/// within √[`SAMPLED`] deviations of the true one, so that little cancels.
pub(super) fn moments<'t>(x: Tensor<'t>, axes: &[usize]) -> [Tensor<'t>; 2] {
    let mean = |x: Tensor<'t>| x.sum(axes).to(ElementType::Float32) / x.divisor(axes);
    let longest = axes.iter().copied().max_by_key(|&axis| x.size(axis));
    let sample = longest.map_or(x, |axis| {
        x.with_layout(x.sliced(axis, 0, x.size(axis).div_ceil(SAMPLED), SAMPLED as isize))
    });
    let centre = mean(sample);
    let offsets = x.to(ElementType::Float32) - centre;
    let sums = [offsets, offsets * offsets].map(|terms| terms.sum(axes));
    let [drift, square] = sums.map(|sum| sum / x.divisor(axes));
    [centre + drift, (square - drift * drift).binary(Binary::Maximum, 0.0)]
}
