//! Matmuls and linear layers. A transposed operand is read where it lies.

use crate::autodiff::{InputGradients, Lowered};
use crate::strided::Strided;
use crate::tape::Tensor;
use crate::{ElementType, Kernel, Matmul};

const PLAIN: [usize; 3] = [0, 1, 2];
const TRANSPOSED: [usize; 3] = [0, 2, 1];

pub(super) fn matmul<'t>(a: Tensor<'t>, b: Tensor<'t>, shape: &[usize]) -> Lowered<'t> {
    let leading = &shape[..shape.len() - 2];
    let whole = [a, b].map(|it| [leading, &it.shape()[it.rank() - 2..]].concat());
    let [a, b] = [(a, &whole[0]), (b, &whole[1])].map(|(it, whole)| {
        let matrices = [leading.iter().product(), it.size(it.rank() - 2), it.size(it.rank() - 1)];
        factor(it.broadcast(whole).reshape(&matrices), it.element())
    });
    let y = product(a, b, None, a.element());
    Lowered::new(y.reshape(shape), move |dy, inputs| {
        let dy = factor(dy.reshape(&y.shape()), y.element());
        inputs.add(1, gradient_of(b, [a.transposed(), dy], None).reshape(&whole[1]));
        inputs.add(0, gradient_of(a, [dy, b.transposed()], None).reshape(&whole[0]));
    })
}

pub(super) fn linear<'t>(inputs: &[Tensor<'t>], shape: &[usize]) -> Lowered<'t> {
    let (element, shapes) = (inputs[0].element(), [inputs[0].shape(), inputs[1].shape()]);
    let [x, weight] = [inputs[0], inputs[1]].map(|it| factor(as_matrix(it), element));
    let y = product(x, weight.transposed(), inputs.get(2).copied(), element);
    Lowered::new(y.reshape(shape), move |dy, inputs| {
        let dy = factor(dy.reshape(&y.shape()), element);
        // The bias first, so that its sum is taken by whatever makes `dy`.
        inputs.add(2, dy);
        for (nth, of, factors) in [(1, weight, [dy.transposed(), x]), (0, x, [dy, weight])] {
            let sum = earlier_gradient(inputs, nth, of);
            inputs.add(nth, gradient_of(of, factors, sum).reshape(&shapes[nth]));
        }
    })
}

/// `[.., columns]` as `[1, rows, columns]`.
pub(crate) fn as_matrix(x: Tensor<'_>) -> Tensor<'_> {
    let shape = x.shape();
    let (&columns, leading) = shape.split_last().expect("a linear layer's input has a dimension");
    x.reshape(&[1, leading.iter().product(), columns])
}

/// `[batch, rows, columns]` as the kernel takes it: dense, and perhaps transposed.
pub(crate) fn factor(x: Tensor<'_>, element: ElementType) -> Tensor<'_> {
    x.stored(order(x), element)
}

fn order(x: Tensor) -> &'static [usize] {
    let [rows, columns] = [1, 2].map(|axis| x.axes()[axis].stride.unsigned_abs());
    if x.varies(1) && x.varies(2) && rows < columns { &TRANSPOSED } else { &PLAIN }
}

fn run<'t>(
    [a, b]: [Tensor<'t>; 2],
    third: Option<Tensor<'t>>,
    accumulates: bool,
    element: ElementType,
) -> Tensor<'t> {
    let (batch, rows, depth, columns) = (a.size(0), a.size(1), a.size(2), b.size(2));
    let transposed = [a, b].map(|it| order(it) == TRANSPOSED);
    let kernel = Kernel::Matmul(Matmul { batch, rows, depth, columns, transposed, accumulates });
    let inputs = Vec::from_iter([a, b].into_iter().chain(third));
    a.tape.run_into(kernel, &inputs, element, Strided::row_major(&[batch, rows, columns]))
}

/// Of two [`factor`]s.
pub(crate) fn product<'t>(
    a: Tensor<'t>,
    b: Tensor<'t>,
    bias: Option<Tensor<'t>>,
    element: ElementType,
) -> Tensor<'t> {
    run([a, b], bias.map(|bias| bias.stored(&[0], element).hoisted()), false, element)
}

/// The product of two factors, laid out like the factor `of`, and added to `sum`, which lies so too.
pub(super) fn gradient_of<'t>(
    of: Tensor<'t>,
    [a, b]: [Tensor<'t>; 2],
    sum: Option<Tensor<'t>>,
) -> Tensor<'t> {
    match order(of) == TRANSPOSED {
        true => run([b.transposed(), a.transposed()], sum, sum.is_some(), of.gradient_element())
            .transposed(),
        false => run([a, b], sum, sum.is_some(), of.gradient_element()),
    }
}

/// An input's gradient so far, if a matmul can add to it.
fn earlier_gradient<'t>(
    inputs: &mut InputGradients<'_, 't>,
    nth: usize,
    of: Tensor<'t>,
) -> Option<Tensor<'t>> {
    inputs.take(nth, |sum| {
        let sum = sum.with_layout(sum.reshaped(&of.shape())?);
        (sum.is_dense(order(of)) && sum.element() == of.gradient_element()).then_some(sum)
    })
}
