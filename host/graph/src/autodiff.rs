//! Reverse-mode differentiation of a lowered graph.

use std::collections::HashMap;

use trainer_core::op::Binary;

use crate::Function;
use crate::ir::{Id, Ir};
use crate::tape::Tensor;

/// From the gradient of an operation's result, adds to those of its inputs.
type Backward<'t> = Box<dyn Fn(Tensor<'t>, &mut InputGradients<'_, 't>) + 't>;

/// A node on the tape.
pub(crate) struct Lowered<'t> {
    pub result: Tensor<'t>,
    backward: Option<Backward<'t>>,
}

impl<'t> Lowered<'t> {
    /// `backward` writes down the gradient of every input. The plan leaves out those nobody reads.
    pub fn new(
        result: Tensor<'t>,
        backward: impl Fn(Tensor<'t>, &mut InputGradients<'_, 't>) + 't,
    ) -> Self {
        Self { result, backward: Some(Box::new(backward)) }
    }

    pub fn without_gradient(result: Tensor<'t>) -> Self {
        Self { result, backward: None }
    }
}

/// The gradient of a slice of a node.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'t> {
    pub gradient: Tensor<'t>,
    pub axis: usize,
    pub start: usize,
    pub step: isize,
}

/// The gradient of each node, if the seeds reach it.
pub(crate) struct Gradients<'t> {
    ir: &'t Ir,
    results: Vec<Tensor<'t>>,
    sums: Vec<Option<Tensor<'t>>>,
    /// These are not yet in the sums.
    pieces: HashMap<Id, Vec<Piece<'t>>>,
}

impl<'t> Gradients<'t> {
    /// Extends the tape by one backward pass from `seeds`: nodes, each with its gradient.
    pub fn new(ir: &'t Ir, nodes: &[Lowered<'t>], seeds: &[(Id, Tensor<'t>)]) -> Self {
        let results = nodes.iter().map(|node| node.result).collect();
        let mut all = Self { ir, results, sums: vec![None; nodes.len()], pieces: HashMap::new() };
        seeds.iter().for_each(|&(id, gradient)| all.add(id, gradient));
        for id in ir.ids().rev() {
            all.join_pieces(id);
            if let Some((gradient, backward)) = all.of(id).zip(nodes[id.0].backward.as_ref()) {
                backward(gradient, &mut InputGradients { all: &mut all, inputs: &ir[id].inputs });
            }
        }
        all
    }

    pub fn of(&self, id: Id) -> Option<Tensor<'t>> {
        self.sums[id.0]
    }

    fn add(&mut self, id: Id, part: Tensor<'t>) {
        if !self.ir[id].is_differentiable {
            return;
        }
        let (part, element) =
            (part.sum_to(&self.ir[id].shape), self.results[id.0].gradient_element());
        let add = |sum| part.tape.map_to(Function::Binary(Binary::Add), &[sum, part], element);
        self.sums[id.0] = Some(self.of(id).map_or(part, add));
    }

    /// Slices that cover a node side by side have their gradients joined. Adding them would cost a
    /// pass over the whole node for each.
    fn join_pieces(&mut self, id: Id) {
        let Some(mut pieces) = self.pieces.remove(&id) else { return };
        pieces.sort_by_key(|piece| piece.start);
        let (whole, axis, mut end) = (self.results[id.0], pieces[0].axis, 0);
        let are_side_by_side = pieces.iter().all(|piece| {
            let start = end;
            end += piece.gradient.size(axis);
            (piece.axis, piece.start, piece.step) == (axis, start, 1)
        });
        if are_side_by_side && end == whole.size(axis) {
            let parts = Vec::from_iter(pieces.iter().map(|piece| piece.gradient));
            return self.add(id, Tensor::concat(&parts, axis, whole.gradient_element()));
        }
        for Piece { gradient, axis, start, step } in pieces {
            self.add(id, gradient.place(axis, whole.size(axis), (start, step), 0.0));
        }
    }
}

/// The gradients of one operation's inputs, by their places among its inputs.
pub(crate) struct InputGradients<'a, 't> {
    all: &'a mut Gradients<'t>,
    inputs: &'a [Id],
}

impl<'t> InputGradients<'_, 't> {
    /// Sums over any broadcast. It does nothing for an optional input that was not given.
    pub fn add(&mut self, nth: usize, gradient: Tensor<'t>) {
        self.inputs.get(nth).into_iter().for_each(|&id| self.all.add(id, gradient));
    }

    pub fn add_piece(&mut self, nth: usize, piece: Piece<'t>) {
        self.all.pieces.entry(self.inputs[nth]).or_default().push(piece);
    }

    /// The gradient so far, if it `fits`, for a kernel that adds to it at no cost.
    pub fn take(
        &mut self,
        nth: usize,
        fits: impl FnOnce(Tensor<'t>) -> Option<Tensor<'t>>,
    ) -> Option<Tensor<'t>> {
        let sum = &mut self.all.sums[self.inputs[nth].0];
        sum.and_then(fits).inspect(|_| *sum = None)
    }
}
