//! Softmax, log-softmax and argmax.

use trainer_core::op::Unary;

use crate::ElementType::{Float32, Int64};
use crate::Kernel;
use crate::autodiff::Lowered;
use crate::strided::Strided;
use crate::tape::Tensor;

pub(super) fn softmax(x: Tensor<'_>, axis: usize, log: bool) -> Lowered<'_> {
    let order = x.order();
    let (x, kernel) =
        (x.stored(&order, Float32), Kernel::Softmax { log, lines: x.lines(&order, axis) });
    let y = x.tape.run_into(kernel, &[x], Float32, x.layout);
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.ordered_like(y).to(Float32);
        let dx = match log {
            true => {
                let total = dy.sum(&[axis]);
                dy - y.unary(Unary::Exp) * total
            }
            false => {
                let mean = (dy * y).sum(&[axis]);
                y * (dy - mean)
            }
        };
        inputs.add(0, dx);
    })
}

pub(super) fn argmax<'t>(x: Tensor<'t>, axis: usize, shape: &[usize]) -> Lowered<'t> {
    let (order, mut kept) = (x.order(), x.shape());
    kept[axis] = 1;
    let (kernel, layout) = (Kernel::Argmax(x.lines(&order, axis)), Strided::dense(&kept, &order));
    let y = x.tape.run_into(kernel, &[x.stored(&order, Float32)], Int64, layout);
    Lowered::without_gradient(y.reshape(shape))
}
