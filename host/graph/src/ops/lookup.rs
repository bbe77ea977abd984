//! Reading by index. The gradient is added in place, so a tied embedding needs no second one.

use crate::ElementType::Float32;
use crate::autodiff::Lowered;
use crate::strided::{Strided, row_major};
use crate::tape::Tensor;
use crate::{Kernel, Lines, Lookup};

/// `shared` is as in [`Lookup`].
pub(super) fn gather<'t>(
    x: Tensor<'t>,
    indices: Tensor<'t>,
    axis: usize,
    shared: bool,
    shape: &[usize],
) -> Lowered<'t> {
    let (tape, x, indices) = (x.tape, x.before_widening().contiguous(), indices.contiguous());
    let picks = if shared { indices.count() } else { shape[axis] };
    let lookup = Lookup { lines: Lines::along(&x.shape(), axis), picks, shared };
    let y = tape.run_into(
        Kernel::Gather(lookup),
        &[x, indices],
        x.element(),
        Strided::row_major(shape),
    );
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.stored(&row_major(dy.rank()), Float32);
        let sum = inputs.take(0, Some).unwrap_or_else(|| tape.full(&x.shape(), 0.0));
        let sum = tape.afresh(|| sum.stored(&row_major(x.rank()), Float32));
        inputs.add(
            0,
            tape.run_into(Kernel::ScatterAdd(lookup), &[dy, indices, sum], Float32, x.layout),
        );
    })
}
