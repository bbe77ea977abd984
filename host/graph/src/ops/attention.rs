//! Attention, on its tensors as they lie. No score is kept for the backward pass.

use crate::ElementType::Float32;
use crate::autodiff::Lowered;
use crate::ir::AttentionOp;
use crate::strided::Strided;
use crate::tape::Tensor;
use crate::{Attention, Axis, Kernel, Mask, Strides};

pub(super) fn attention<'t>(
    inputs: &[Tensor<'t>],
    op: AttentionOp,
    shape: &[usize],
) -> Lowered<'t> {
    let (tape, shapes) = (inputs[0].tape, Vec::from_iter(inputs.iter().map(|it| it.shape())));
    let tensors @ [q, k, v] = [0, 1, 2].map(|nth| with_whole_rows(as_heads(inputs[nth])));
    let mask = inputs.get(3).map(|mask| {
        let mask = as_heads(
            mask.to(Float32).broadcast(&[&shape[..shape.len() - 1], &[k.size(2)]].concat()),
        );
        if mask.axes().iter().all(|axis| axis.stride >= 0) { mask } else { mask.contiguous() }
    });
    let (element, order) = (q.element(), rows_last(q));
    let layout = Strided::dense(&[q.size(0), q.size(1), q.size(2), v.size(3)], &order);
    let is_packed = are_packed(tensors);
    let gradients = tensors
        .map(|it| if is_packed { it.layout } else { Strided::dense(&it.shape(), &rows_last(it)) });
    let attention = Attention {
        batch: q.size(0),
        heads: q.size(1),
        key_heads: k.size(1),
        queries: q.size(2),
        keys: k.size(2),
        width: q.size(3),
        value_width: v.size(3),
        scale: op.scale.into(),
        causal: op.causal,
        mask: mask.map(|mask| Mask {
            strides: strides(mask.layout),
            key_stride: mask.axes()[3].stride as usize,
            replaces: op.mask_replaces,
            allows_empty_rows: op.allows_empty_rows,
        }),
        dropout: op.dropout,
        strides: [q.layout, k.layout, v.layout, layout].map(strides),
        gradient_strides: gradients.map(strides),
    };
    let notes = Strided::row_major(&q.shape()[..3]);
    let types = [(element, layout.count()), (Float32, notes.count())];
    let operands = Vec::from_iter(tensors.into_iter().chain(mask));
    let made = tape.run(Kernel::Attention(attention), &operands, &types);
    let (y, notes) = (tape.tensor(made[0], layout), tape.tensor(made[1], notes));

    Lowered::new(y.reshape(shape), move |dy, inputs| {
        let dy = dy.reshape(&y.shape()).stored(&order, element);
        let operands = Vec::from_iter([q, k, v, y, notes, dy].into_iter().chain(mask));
        let counts =
            if is_packed { vec![q.buffer_count()] } else { tensors.map(|it| it.count()).into() };
        let types = Vec::from_iter(counts.into_iter().map(|count| (element, count)));
        let made = tape.run(Kernel::AttentionGradient(attention), &operands, &types);
        for (nth, layout) in gradients.into_iter().enumerate() {
            inputs
                .add(nth, tape.tensor(made[nth.min(made.len() - 1)], layout).reshape(&shapes[nth]));
        }
    })
}

/// As `[batch, heads, rows, columns]`.
fn as_heads(x: Tensor<'_>) -> Tensor<'_> {
    let shape = [&[1], &x.shape()[..]].concat();
    let (batch, rest) = shape.split_at(shape.len() - 3);
    x.reshape(&[&[batch.iter().product()], rest].concat())
}

fn rows_last(x: Tensor) -> Vec<usize> {
    let mut order = x.order();
    order.sort_by_key(|&axis| axis == 3);
    order
}

fn with_whole_rows(x: Tensor<'_>) -> Tensor<'_> {
    let runs_forward = x.axes().iter().all(|axis| axis.count == 1 || axis.stride > 0);
    if runs_forward && x.axes()[3].stride == 1 { x } else { x.dense(&rows_last(x)) }
}

fn strides(x: Strided) -> Strides {
    let [batch, head, row] = [0, 1, 2].map(|axis| x.axes()[axis].stride.unsigned_abs());
    Strides { offset: x.offset, batch, head, row }
}

/// Whether the three are the thirds of one buffer, as after one linear layer. Their gradients then
/// make one buffer too, which needs no joining.
fn are_packed([q, k, v]: [Tensor; 3]) -> bool {
    let stacked = Strided::new(0, q.axes().iter().copied().chain([Axis::new(3, k.offset)]));
    [k, v].iter().all(|it| it.value == q.value && it.axes() == q.axes())
        && (q.offset, v.offset) == (0, 2 * k.offset)
        && q.with_layout(stacked).is_dense(&stacked.order())
}
