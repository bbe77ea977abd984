//! Master weights. In bf16, passes read a bfloat16 copy of a matrix, which each update remakes. Only
//! the optimizer needs the float32 one, so in a sharded run only its owner holds it.

use std::collections::HashSet;
use std::ops::Range;

use trainer_core::graph::{CheckedGraph, Graph, Node, Rule};
use trainer_core::op::Op;

use super::{BufferRule, Layout, Slot};
use crate::{Buffer, ElementType, Place};

/// Of consecutive parameters, with their padding.
#[derive(Clone, Copy, Debug)]
pub struct Masters {
    pub weights: Buffer,
    pub bf16_copies: Buffer,
}

/// The variables that are read, and only by operations that would cast them.
fn always_cast(model: &CheckedGraph) -> HashSet<&str> {
    let Graph { nodes, outputs, updates } = model.graph();
    // By node: `None` until something reads it.
    let mut is_cast = vec![None; nodes.len()];
    let averaged = updates.iter().filter_map(|(_, rule)| match rule {
        Rule::Average(average) => Some(average.value),
        _ => None,
    });
    outputs.iter().map(|it| it.1).chain(averaged).for_each(|at| is_cast[at] = Some(false));
    let mut names = HashSet::new();
    for (at, node) in nodes.iter().enumerate().rev() {
        match (node, is_cast[at]) {
            (Node::Variable(variable), Some(true)) => _ = names.insert(&*variable.name),
            (Node::Operation(operation), Some(result_is_cast)) => {
                for (nth, &input) in operation.inputs.iter().enumerate() {
                    *is_cast[input].get_or_insert(true) &= match operation.op {
                        Op::Reshape { .. }
                        | Op::Permute { .. }
                        | Op::Broadcast { .. }
                        | Op::Slice { .. } => result_is_cast,
                        Op::Matmul
                        | Op::Linear
                        | Op::Conv2d { .. }
                        | Op::Conv3d { .. }
                        | Op::ConvTranspose2d { .. } => nth < 2,
                        Op::Take { axis } => axis == 0,
                        _ => false,
                    };
                }
            }
            _ => {}
        }
    }
    names
}

impl Layout {
    /// A parameter that an update rule reads or writes stays in float32 on every rank. So does a vector,
    /// whose outer product is not cast.
    pub(super) fn add_bf16_copies(&mut self, model: &CheckedGraph) {
        let in_rules = self.updates.iter().flat_map(|update| match update.rule {
            BufferRule::Follow { slot, .. } => [update.slot, slot],
            _ => [update.slot; 2],
        });
        let (in_rules, cast) = (HashSet::<_>::from_iter(in_rules), always_cast(model));
        for parameter in self.parameters.iter().filter(|it| !in_rules.contains(&it.slot)) {
            let Slot { variable, buffer, bf16_copy, .. } = &mut self.slots[parameter.slot];
            let is_matrix = variable.shape.iter().any(|&size| 1 < size && size < buffer.count);
            *bf16_copy = (is_matrix && cast.contains(&*variable.name))
                .then_some(Buffer { element: ElementType::BFloat16, ..*buffer });
        }
    }

    /// The master weights of the layout's parameters follow the variables in the state.
    pub(super) fn place_masters(&mut self) {
        let mut end = self.masters_start();
        for parameter in &self.parameters {
            let slot = &mut self.slots[parameter.slot];
            if slot.bf16_copy.is_some() {
                slot.buffer.place = Place::State(end);
                end += slot.master_len();
            }
        }
    }

    /// In floats. A GPU loads four at a time where they are aligned.
    pub(super) fn masters_start(&self) -> usize {
        self.variables_len.next_multiple_of(4)
    }

    fn slots_of(&self, parameters: Range<usize>) -> impl Iterator<Item = &Slot> + Clone {
        self.parameters[parameters].iter().map(|it| &self.slots[it.slot])
    }

    fn masters_of(&self, parameters: Range<usize>) -> Option<Masters> {
        let mut slots = self.slots_of(parameters);
        let count = slots.clone().map(Slot::master_len).sum();
        let (master, copy) = slots.find_map(|it| Some((it.buffer, it.bf16_copy?)))?;
        Some(Masters { weights: Buffer { count, ..master }, bf16_copies: Buffer { count, ..copy } })
    }

    pub fn masters(&self) -> Option<Masters> {
        self.masters_of(0..self.parameters.len())
    }

    /// What passes read of these parameters: those in float32, and the others' copies.
    pub fn weights(&self, parameters: Range<usize>) -> impl Iterator<Item = Buffer> + use<> {
        let plain = self.slots_of(parameters.clone()).filter(|it| it.bf16_copy.is_none());
        let plain = plain
            .map(|it| it.buffer)
            .reduce(|all, next| Buffer { count: all.count + next.count, ..all });
        plain.into_iter().chain(self.masters_of(parameters).map(|it| it.bf16_copies))
    }
}
