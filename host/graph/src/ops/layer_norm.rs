//! Layer norm and RMS norm, a row at a time. The backward pass takes the statistics again.

use crate::ElementType::Float32;
use crate::autodiff::Lowered;
use crate::strided::Strided;
use crate::tape::Tensor;
use crate::{Kernel, Rows};

pub(super) fn layer_norm<'t>(inputs: &[Tensor<'t>], epsilon: f32, centred: bool) -> Lowered<'t> {
    let (tape, shape, last) = (inputs[0].tape, inputs[0].shape(), inputs[0].rank() - 1);
    // The rows may come in any order.
    let mut order = inputs[0].order();
    order.sort_by_key(|&axis| axis == last);
    let (x, width) = (inputs[0].dense(&order), shape[last]);
    let rows =
        Rows { count: shape[..last].iter().product(), width, epsilon: epsilon.into(), centred };
    let weight = inputs.get(1).copied().unwrap_or_else(|| tape.full(&[width], 1.0));
    let affine = [Some(weight), inputs.get(2).copied()].into_iter().flatten();
    let operands = Vec::from_iter([x].into_iter().chain(affine.map(|it| it.stored(&[0], Float32))));

    let y = tape.run_into(Kernel::LayerNorm(rows), &operands, x.element(), x.layout);
    Lowered::new(y, move |dy, inputs| {
        let mut given = vec![dy.stored(&order, x.element()), x, operands[1]];
        given.extend(
            inputs.take(0, |sum| {
                (sum.is_dense(&order) && sum.element() == x.element()).then_some(sum)
            }),
        );
        let parts = Strided::row_major(&[rows.groups(), 2, width]);
        let types = [(x.element(), x.count()), (Float32, parts.count())];
        let made = tape.run(Kernel::LayerNormGradient(rows), &given, &types);
        inputs.add(0, tape.tensor(made[0], x.layout));
        for nth in 0..2 {
            inputs.add(1 + nth, tape.tensor(made[1], parts).narrow(1, nth, 1));
        }
    })
}
