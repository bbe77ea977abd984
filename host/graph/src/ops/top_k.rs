//! The indices of the largest or smallest values. A gather of them has the gradient.

use crate::ElementType::{Float32, Int64};
use crate::autodiff::Lowered;
use crate::strided::Strided;
use crate::tape::Tensor;
use crate::{Kernel, Ranking};

pub(super) fn top_k<'t>(x: Tensor<'t>, axis: usize, largest: bool, shape: &[usize]) -> Lowered<'t> {
    let order = Vec::from_iter((0..x.rank()).filter(|&it| it != axis).chain([axis]));
    let rows = x.lines(&order, axis).outer;
    let kernel = Kernel::TopK(Ranking { rows, length: x.size(axis), count: shape[axis], largest });
    let (inputs, layout) = ([x.stored(&order, Float32)], Strided::dense(shape, &order));
    Lowered::without_gradient(x.tape.run_into(kernel, &inputs, Int64, layout))
}
