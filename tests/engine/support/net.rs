//! Builds graphs in a few words. A graph that does not check is a mistake in the test.

use std::cell::RefCell;

use trainer_core::graph::{CheckedGraph, Init, Node, Operation, Rule, Variable, VariableKind};
use trainer_core::op::{Binary, Op, Reduce};
use trainer_core::{Named, Tensor, TensorType, find};

use super::cotangent;

/// A graph under construction. Its methods take `&self`, so that calls can nest.
pub struct Net(RefCell<CheckedGraph>);

impl Net {
    pub fn new(inputs: Named<TensorType>) -> Self {
        Self(RefCell::new(CheckedGraph::new(inputs)))
    }

    /// A loss, which reads the model's outputs and its fields.
    pub fn after(model: &CheckedGraph) -> Self {
        Self::new([model.output_types(), model.inputs().clone()].concat())
    }

    /// A loss that tests every element of output `y`: `sum(y * cotangent)`, for a count of one.
    pub fn projection(model: &CheckedGraph) -> CheckedGraph {
        let net = Self::after(model);
        let shape = find(&model.output_types(), "y").unwrap().shape.clone();
        let weights = net.push(Node::Constant(cotangent(&shape)));
        let total = net.sum(net.binary(Binary::Mul, net.input("y"), weights));
        net.finish(&[("loss", total), ("count", net.scalar(1.0))])
    }

    pub fn push(&self, node: Node) -> usize {
        self.0.borrow_mut().push(node).unwrap()
    }

    pub fn input(&self, name: &str) -> usize {
        self.push(Node::Input(name.to_owned()))
    }

    pub fn scalar(&self, value: f32) -> usize {
        self.push(Node::Constant(Tensor::scalar(value)))
    }

    pub fn variable(&self, name: &str, kind: VariableKind, start: &Tensor) -> usize {
        let (name, shape) = (name.to_owned(), start.shape.clone());
        let init = Init::Values(start.values().unwrap().to_vec());
        self.push(Node::Variable(Variable { name, kind, shape, init }))
    }

    pub fn parameter(&self, name: &str, start: &[f32]) -> usize {
        self.variable(name, VariableKind::Parameter, &Tensor::vector(start.to_vec()))
    }

    pub fn buffer(&self, name: &str, start: &[f32], rule: Rule) {
        self.variable(name, VariableKind::Buffer, &Tensor::vector(start.to_vec()));
        self.0.borrow_mut().set_update(name, rule).unwrap();
    }

    pub fn op(&self, op: Op, inputs: &[usize]) -> usize {
        self.push(Node::Operation(Operation { op, inputs: inputs.to_vec() }))
    }

    pub fn binary(&self, function: Binary, a: usize, b: usize) -> usize {
        self.op(Op::Binary { function }, &[a, b])
    }

    /// The sum of all elements.
    pub fn sum(&self, x: usize) -> usize {
        let axes = (0..self.0.borrow().types()[x].shape.len()).collect();
        self.op(Op::Reduce { function: Reduce::Sum, axes, keep_axes: false }, &[x])
    }

    pub fn finish(&self, outputs: &[(&str, usize)]) -> CheckedGraph {
        let mut graph = self.0.borrow().clone();
        for &(name, node) in outputs {
            graph.set_output(name, node).unwrap();
        }
        graph
    }
}
