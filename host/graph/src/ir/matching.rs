//! What patterns ask of a node.

use trainer_core::op::{Binary, Op as CoreOp, Unary};

use super::{Id, Ir, Op};
use crate::tape::Source;

impl Ir {
    pub fn core(&self, id: Id) -> Option<(&CoreOp, &[Id])> {
        let Op::Core(op) = &self[id].op else { return None };
        Some((op, &self[id].inputs))
    }

    pub fn as_unary(&self, id: Id, wanted: Unary) -> Option<Id> {
        let (&CoreOp::Unary { function }, &[x]) = self.core(id)? else { return None };
        (function == wanted).then_some(x)
    }

    pub fn as_binary(&self, id: Id, wanted: Binary) -> Option<[Id; 2]> {
        let (&CoreOp::Binary { function }, &[a, b]) = self.core(id)? else { return None };
        (function == wanted).then_some([a, b])
    }

    /// The operands of a sum or a product, both ways round.
    pub fn either_way(&self, id: Id, wanted: Binary) -> impl Iterator<Item = [Id; 2]> + use<> {
        self.as_binary(id, wanted).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
    }

    /// The float that all of its elements are.
    pub fn as_number(&self, mut id: Id) -> Option<f32> {
        loop {
            match &self[id].op {
                Op::Core(CoreOp::Broadcast { .. } | CoreOp::Reshape { .. }) => {
                    id = self[id].inputs[0]
                }
                &Op::Source(Source::Constant(nth)) => {
                    let &[number] = self.constants[nth].values::<f32>().ok()? else { return None };
                    return Some(number);
                }
                _ => return None,
            }
        }
    }

    /// A node of the same shape, and the number that it is multiplied by.
    pub fn as_scaled(&self, id: Id) -> Option<(Id, f32)> {
        let products =
            self.either_way(id, Binary::Mul).map(|[x, by]| Some((x, self.as_number(by)?)));
        let quotient = self.as_binary(id, Binary::Div);
        let quotient = quotient.and_then(|[x, by]| Some((x, self.as_number(by)?.recip())));
        let mut all = products.chain([quotient]).flatten();
        all.find(|&(x, factor)| self[x].shape == self[id].shape && factor.is_normal())
    }

    pub fn before_reshape(&self, id: Id) -> Id {
        if let Some((CoreOp::Reshape { .. }, &[x])) = self.core(id) { x } else { id }
    }

    /// Whether it has `len` elements, all along the last dimension, and a rank of at most `rank`.
    pub fn is_row(&self, id: Id, len: usize, rank: usize) -> bool {
        let shape = &self[id].shape;
        shape.len() <= rank && shape.last() == Some(&len) && shape.iter().product::<usize>() == len
    }
}
