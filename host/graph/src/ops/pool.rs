//! Max and average pooling, on channels-last images.

use trainer_core::op::Pool;

use crate::autodiff::Lowered;
use crate::strided::{CHANNELS_LAST, Strided};
use crate::tape::Tensor;
use crate::{Kernel, Windows};

pub(super) fn pool<'t>(
    function: Pool,
    x: Tensor<'t>,
    [size, stride, padding]: [[usize; 2]; 3],
    shape: &[usize],
) -> Lowered<'t> {
    let (tape, x) = (x.tape, x.dense(&CHANNELS_LAST));
    let (image, output) = ([x.size(2), x.size(3)], [shape[2], shape[3]]);
    let windows =
        Windows { batch: shape[0], channels: shape[1], image, output, size, stride, padding };
    let layout = Strided::dense(shape, &CHANNELS_LAST);
    let y = tape.run_into(Kernel::Pool(function, windows), &[x], x.element(), layout);
    Lowered::new(y, move |dy, inputs| {
        let dy = dy.stored(&CHANNELS_LAST, x.element());
        let (kernel, operands) = match function {
            Pool::Max => (Kernel::MaxPoolGradient(windows), &[dy, x, y][..]),
            Pool::Average => (Kernel::AveragePoolGradient(windows), &[dy][..]),
        };
        inputs.add(0, tape.run_into(kernel, operands, x.element(), x.layout));
    })
}
