//! Reads what `fixtures/make.py` wrote.

use std::fs;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use trainer_core::graph::{CheckedGraph, Node, VariableKind};
use trainer_core::op::{Binary, Op};
use trainer_core::{Batch, Elements, Tensor};

use super::Net;

/// The records of one fixture file.
pub fn read<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let path = format!("{}/fixtures/{name}.jsonl", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(&path).unwrap();
    assert!(!text.trim().is_empty(), "{path} is empty");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Multiples of 1/64 in [-1, 1), the same as `noise` in `fixtures/reference.py`. Products of so few
/// bits add up exactly, so a large maximum has the same winner here as in float64.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    const MODULUS: u64 = (1 << 31) - 1;
    let values = (0..shape.iter().product::<usize>() as u64).map(|at| {
        let x = (at + seed * 7919 + 1) * 48271 % MODULUS;
        (x * x % MODULUS * x % MODULUS % 128) as f32 / 64.0 - 1.0
    });
    Tensor::new(shape, values.collect()).unwrap()
}

/// The gradient that the fixtures give an output of this shape.
pub fn cotangent(shape: &[usize]) -> Tensor {
    noise(shape, 0)
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    Given(Tensor),
    Noise { shape: Vec<usize>, seed: u64 },
}

impl Source {
    fn tensor(&self) -> Tensor {
        match self {
            Self::Given(tensor) => tensor.clone(),
            Self::Noise { shape, seed } => noise(shape, *seed),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Leaf {
    Parameter(Source),
    Field(Source),
    Constant(Source),
}

/// What a model makes of a fixture's parameter.
enum Role {
    Parameter,
    Field,
    Scaled,
}

/// A graph with its data. Leaves are numbered first, and the last node is the result.
#[derive(Deserialize)]
pub struct GraphSpec {
    leaves: Vec<Leaf>,
    pub nodes: Vec<(Op, Vec<usize>)>,
}

impl GraphSpec {
    /// A model whose output `y` is the result, and the batch that it reads.
    pub fn model(&self) -> (CheckedGraph, Batch) {
        self.build(|_| Role::Parameter)
    }

    /// The same, with the parameters moved into the batch.
    pub fn model_without_variables(&self) -> (CheckedGraph, Batch) {
        self.build(|_| Role::Field)
    }

    /// The same, with some of the parameters, by their number, multiplied by ones in the batch.
    pub fn model_scaled_by_batch(&self, is_scaled: fn(usize) -> bool) -> (CheckedGraph, Batch) {
        self.build(|at| if is_scaled(at) { Role::Scaled } else { Role::Parameter })
    }

    fn build(&self, role: impl Fn(usize) -> Role) -> (CheckedGraph, Batch) {
        let mut batch = Batch { size: 1, ..Batch::default() };
        for (at, leaf) in self.leaves.iter().enumerate() {
            let (Leaf::Field(source) | Leaf::Parameter(source)) = leaf else { continue };
            let mut tensor = source.tensor();
            match (leaf, role(at)) {
                (Leaf::Parameter(_), Role::Parameter) => continue,
                (Leaf::Parameter(_), Role::Scaled) => tensor.make_float().fill(1.0),
                _ => {}
            }
            batch.set(&format!("leaf{at}"), tensor);
        }
        let net = Net::new(batch.types());
        let leaves = self.leaves.iter().enumerate().map(|(at, leaf)| {
            let name = format!("leaf{at}");
            let parameter =
                |it: &Source| net.variable(&name, VariableKind::Parameter, &it.tensor());
            match (leaf, role(at)) {
                (Leaf::Parameter(source), Role::Parameter) => parameter(source),
                (Leaf::Parameter(source), Role::Scaled) => {
                    net.binary(Binary::Mul, parameter(source), net.input(&name))
                }
                (Leaf::Parameter(_) | Leaf::Field(_), _) => net.input(&name),
                (Leaf::Constant(source), _) => net.push(Node::Constant(source.tensor())),
            }
        });
        let mut nodes: Vec<_> = leaves.collect();
        for (op, inputs) in &self.nodes {
            let inputs: Vec<_> = inputs.iter().map(|&input| nodes[input]).collect();
            nodes.push(net.op(op.clone(), &inputs));
        }
        (net.finish(&[("y", *nodes.last().unwrap())]), batch)
    }
}

/// PyTorch's elements of a tensor: all of them, or those `stride` apart.
#[derive(Deserialize)]
pub struct Expected {
    pub shape: Vec<usize>,
    pub stride: usize,
    pub elements: Elements,
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub graph: GraphSpec,
    pub output: Expected,
    /// The gradient of `sum(y * cotangent)` for each parameter; none if `y` is not float32.
    pub gradients: Vec<Expected>,
}

impl Case {
    pub fn all() -> Vec<Self> {
        ["smooth", "edges", "sizeable"].into_iter().flat_map(read).collect()
    }

    pub fn differentiable(cases: Vec<Self>) -> Vec<Self> {
        cases.into_iter().filter(|case| !case.gradients.is_empty()).collect()
    }
}
