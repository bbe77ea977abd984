//! Rotary embeddings swap the halves of each head, and negate one. The swap is only a view, so the
//! whole rotation becomes one elementwise pass.

use trainer_core::Tensor;
use trainer_core::op::{Binary, Op as CoreOp, Unary};

use crate::ir::{Id, Ir};

/// Rewrites `cat(-x[.., half:], x[.., :half])`.
pub(super) fn rule(ir: &mut Ir, id: Id) -> Option<Id> {
    let (&CoreOp::Concat { axis }, &[negated, first]) = ir.core(id)? else { return None };
    let (second, shape) = (ir.as_unary(negated, Unary::Neg)?, ir[id].shape.clone());
    let half = shape[axis] / 2;
    let whole_of = |part: Id, start| {
        let (op, &[x]) = ir.core(part)? else { return None };
        (*op == CoreOp::Slice { axis, start, count: half, step: 1 }).then_some(x)
    };
    let x = whole_of(first, 0)
        .filter(|&x| whole_of(second, half) == Some(x) && ir[x].shape == shape)?;
    if axis + 1 != shape.len() {
        return None;
    }
    let halves = ir.reshape(x, &[&shape[..axis], &[2, half]].concat())?;
    let swapped = ir.slice(halves, axis, 1, 2, -1)?;
    let signs = [-1f32, 1.0].map(|sign| vec![sign; half]).concat();
    let signs = ir.constant(&Tensor::new([2, half], signs).ok()?);
    let turned = ir.combine(Binary::Mul, swapped, signs)?;
    ir.reshape(turned, &shape)
}
