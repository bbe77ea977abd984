//! Batch, group and instance norm. Each way, one pass takes the sums and one applies them, and both
//! fuse with the activation and the residual around them.

use trainer_core::op::Unary;

use super::reduce::moments;
use crate::autodiff::Lowered;
use crate::tape::Tensor;

pub(super) fn batch_norm<'t>(inputs: &[Tensor<'t>], epsilon: f32) -> Lowered<'t> {
    let x = inputs[0];
    let axes = Vec::from_iter((0..x.rank()).filter(|&axis| axis != 1));
    let shape = Vec::from_iter((0..x.rank()).map(|axis| if axis == 1 { x.size(1) } else { 1 }));
    let channels = Vec::from_iter(inputs[1..].iter().map(|it| it.reshape(&shape)));
    let [weight, bias, mean, variance] = channels[..] else {
        return normalize(x, &axes, epsilon, Some([channels[0], channels[1]]));
    };
    let sharpness = inverse_deviation(variance, epsilon);
    let (scale, centred) = (weight * sharpness, x - mean);
    Lowered::new(centred * scale + bias, move |dy, inputs| {
        let dy = dy.ordered_like(centred);
        let (dx, [leaning, total]) = (dy * scale, [dy * centred, dy].map(|it| it.sum(&axes)));
        inputs.add(0, dx);
        let of_variance = leaning * scale * sharpness * sharpness * -0.5;
        for (gradient, nth) in
            [leaning * sharpness, total, -(total * scale), of_variance].into_iter().zip(1..)
        {
            inputs.add(nth, gradient.reshape(&[x.size(1)]));
        }
    })
}

/// By the input's own statistics. A weight and a bias do not vary along `axes`.
pub(super) fn normalize<'t>(
    x: Tensor<'t>,
    axes: &[usize],
    epsilon: f32,
    affine: Option<[Tensor<'t>; 2]>,
) -> Lowered<'t> {
    let ([mean, variance], axes) = (moments(x, axes), axes.to_vec());
    let sharpness = inverse_deviation(variance, epsilon);
    let (scale, centred) = (affine.map_or(sharpness, |[weight, _]| weight * sharpness), x - mean);
    let y = affine.iter().fold(centred * scale, |scaled, [_, bias]| scaled + *bias);
    Lowered::new(y, move |dy, inputs| {
        let (dy, count) = (dy.ordered_like(centred), x.divisor(&axes));
        let [leaning, total] = [dy * centred, dy].map(|terms| terms.sum(&axes));
        let of_weight = leaning * sharpness;
        let [tilt, level] = [of_weight * sharpness / count, total / count];
        inputs.add(0, (dy - (centred * tilt + level)) * scale);
        inputs.add(1, of_weight.reshape(&[of_weight.count()]));
        inputs.add(2, total.reshape(&[total.count()]));
    })
}

fn inverse_deviation(variance: Tensor<'_>, epsilon: f32) -> Tensor<'_> {
    1.0 / (variance + epsilon).unary(Unary::Sqrt)
}
