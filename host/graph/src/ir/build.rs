//! Adds nodes. What fails a shape rule gives `None`, and a pass then leaves its node as it is.

use trainer_core::graph::{CheckedGraph, Node as CoreNode, Variable};
use trainer_core::op::{Binary, Op as CoreOp};
use trainer_core::{Result, Tensor, TensorType};

use super::{Id, Ir, Op, Origin};
use crate::ElementType;
use crate::tape::Source;

/// The loss draws from other random streams than the model.
const LOSS_STREAMS: u64 = 1 << 32;

impl Ir {
    /// Adds a plugin's graph, and gives the id of each of its nodes.
    pub fn import(
        &mut self,
        graph: &CheckedGraph,
        is_in_loss: bool,
        mut input: impl FnMut(&mut Self, &str, &TensorType) -> Result<Id>,
        mut variable: impl FnMut(&mut Self, &Variable) -> Result<Id>,
    ) -> Result<Vec<Id>> {
        let mut ids: Vec<Id> = Vec::new();
        for (node, result) in graph.graph().nodes.iter().zip(graph.types()) {
            let stream = u64::from(is_in_loss) * LOSS_STREAMS + ids.len() as u64;
            self.origin = Origin { is_in_loss, stream, is_learned: false };
            ids.push(match node {
                CoreNode::Input(name) => input(self, name, result)?,
                CoreNode::Variable(declared) => variable(self, declared)?,
                CoreNode::Constant(tensor) => self.constant(tensor),
                CoreNode::Operation(operation) => {
                    let inputs = Vec::from_iter(operation.inputs.iter().map(|&at| ids[at]));
                    let op = Op::Core(operation.op.clone());
                    self.push(op, &inputs, result.dtype.into(), &result.shape)
                }
            });
        }
        Ok(ids)
    }

    /// Floats that are all alike become a broadcast number, which patterns can see.
    pub fn constant(&mut self, tensor: &Tensor) -> Id {
        match tensor.values::<f32>() {
            Ok([first, rest @ ..]) if rest.iter().all(|it| it.to_bits() == first.to_bits()) => {
                let number = self.number(*first);
                self.broadcast(number, &tensor.shape)
            }
            _ => self.new_constant(tensor.clone()),
        }
    }

    fn new_constant(&mut self, tensor: Tensor) -> Id {
        let source = Op::Source(Source::Constant(self.constants.len()));
        let id = self.push(source, &[], tensor.dtype().into(), &tensor.shape);
        self.constants.push(tensor);
        id
    }

    pub fn number(&mut self, number: f32) -> Id {
        let known = self.scalars.get(&number.into()).copied();
        let id = known.unwrap_or_else(|| self.new_constant(Tensor::scalar(number)));
        self.scalars.insert(number.into(), id);
        id
    }

    pub fn tensor_type(&self, id: Id) -> TensorType {
        TensorType::new(self[id].element.dtype(), self[id].shape.clone())
    }

    pub fn apply(&mut self, op: CoreOp, inputs: &[Id]) -> Option<Id> {
        let types = Vec::from_iter(inputs.iter().map(|&input| self.tensor_type(input)));
        let result = op.infer(&Vec::from_iter(&types)).ok()?;
        Some(self.push(Op::Core(op), inputs, result.dtype.into(), &result.shape))
    }

    /// An operation whose result is float32.
    pub fn fused(&mut self, op: Op, inputs: &[Id], shape: &[usize]) -> Id {
        self.push(op, inputs, ElementType::Float32, shape)
    }

    pub fn combine(&mut self, function: Binary, a: Id, b: Id) -> Option<Id> {
        self.apply(CoreOp::Binary { function }, &[a, b])
    }

    pub fn broadcast(&mut self, x: Id, shape: &[usize]) -> Id {
        if self[x].shape == shape {
            return x;
        }
        self.push(Op::Core(CoreOp::Broadcast { shape: shape.into() }), &[x], self[x].element, shape)
    }

    /// A reshape of a reshape is one.
    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Option<Id> {
        let x = self.before_reshape(x);
        if self[x].shape == shape {
            return Some(x);
        }
        self.apply(CoreOp::Reshape { shape: shape.into() }, &[x])
    }

    /// A permutation of a permutation is one.
    pub fn permute(&mut self, x: Id, axes: &[usize]) -> Option<Id> {
        let (x, axes) = match self.core(x) {
            Some((CoreOp::Permute { axes: first }, &[x])) => {
                (x, axes.iter().map(|&axis| first[axis]).collect())
            }
            _ => (x, axes.to_vec()),
        };
        if axes.is_sorted() { Some(x) } else { self.apply(CoreOp::Permute { axes }, &[x]) }
    }

    /// Swaps the last two dimensions.
    pub fn transpose(&mut self, x: Id) -> Option<Id> {
        let rank = self[x].shape.len();
        self.permute(x, &Vec::from_iter((0..rank.checked_sub(2)?).chain([rank - 1, rank - 2])))
    }

    pub fn slice(
        &mut self,
        x: Id,
        axis: usize,
        start: usize,
        count: usize,
        step: isize,
    ) -> Option<Id> {
        if (start, count, step) == (0, self[x].shape[axis], 1) {
            return Some(x);
        }
        self.apply(CoreOp::Slice { axis, start, count, step }, &[x])
    }
}
