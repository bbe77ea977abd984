//! ONNX's operators, each written in the graph's own operations.

mod activations;
mod arithmetic;
mod conv_pool;
mod creation;
mod einsum;
mod indexing;
mod layout;
mod matmul;
mod norms;
mod recurrent;
mod reductions;
mod resize;

use trainer_sdk::prelude::*;

use crate::call::{Call, Item};

/// The most indices that an operator lists as a constant.
const MAX_INDICES: usize = 1 << 24;
/// The most parts that an operator cuts a tensor into, each of which takes nodes of its own.
const MAX_PARTS: usize = 1 << 14;

#[derive(Clone, Copy)]
pub enum Rule {
    One(for<'g> fn(&Call<'g>) -> Result<Value<'g>>),
    Many(for<'g> fn(&Call<'g>) -> Result<Vec<Item<'g>>>),
}

/// Its name, the attributes that it understands with spaces between, and its rule.
pub type Operator = (&'static str, &'static str, Rule);

const FAMILIES: [&[Operator]; 12] = [
    activations::OPERATORS,
    arithmetic::OPERATORS,
    einsum::OPERATORS,
    indexing::OPERATORS,
    layout::OPERATORS,
    norms::OPERATORS,
    matmul::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resize::OPERATORS,
    creation::OPERATORS,
    conv_pool::OPERATORS,
];

pub fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.into_iter().flatten()
}

impl Rule {
    pub fn apply<'g>(self, call: &Call<'g>) -> Result<Vec<Item<'g>>> {
        match self {
            Self::One(rule) => Ok(vec![Item::Live(rule(call)?)]),
            Self::Many(rule) => rule(call),
        }
    }
}

fn live<'g>(values: impl IntoIterator<Item = Value<'g>>) -> Result<Vec<Item<'g>>> {
    Ok(values.into_iter().map(Item::Live).collect())
}

/// Applies a function of floats to any type. Integers are exact up to 2²⁴.
fn as_float<'g>(
    x: Value<'g>,
    function: impl FnOnce(Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    function(x.float()?)?.cast(x.dtype())
}

/// Zeros of `like`'s type.
fn zeros<'g>(like: Value<'g>, shape: &[usize]) -> Result<Value<'g>> {
    trainer_sdk::graph::Operand::beside(0, like)?.broadcast(shape)
}
