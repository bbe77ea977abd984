//! GELU, whose gradient needs only its input.

use crate::Function;
use crate::autodiff::Lowered;
use crate::tape::Tensor;

pub(super) fn gelu(x: Tensor<'_>, approximate: bool) -> Lowered<'_> {
    let y = x.tape.map(Function::Gelu { approximate }, &[x]);
    Lowered::new(y, move |dy, inputs| {
        inputs.add(0, x.tape.map(Function::GeluGradient { approximate }, &[dy.ordered_like(y), x]));
    })
}
