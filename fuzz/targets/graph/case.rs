//! One input of the fuzzer: a model's nodes, and how to plan it. It is kept as JSON, so a finding
//! can be read.

use serde::{Deserialize, Serialize};
use trainer_core::graph::{
    Average, CheckedGraph, Follow, Init, Node, Operation, Rule, Variable, VariableKind,
};
use trainer_core::wire::Wire;
use trainer_core::{Batch, Element, Key, Named, Result, Tensor, TensorType};
use trainer_core::{DType, ensure, with_dtype};

/// A larger tensor is planned for, and never made.
pub const MOST_ELEMENTS: usize = 1 << 15;

#[derive(Clone, Serialize, Deserialize)]
pub struct Case {
    /// Bits, which `Settings` reads.
    pub settings: u32,
    /// The last is an output.
    pub items: Vec<Item>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Item {
    Leaf(Leaf),
    /// An operation as it crosses the contract.
    Op(String, Vec<u32>),
    /// These three stand for the item that they name.
    Output(u32),
    /// A new buffer moves toward it.
    Averaged(u32),
    /// A new variable is tied to it, or with a momentum under 1, follows it.
    Followed(u32, f32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Leaf {
    pub kind: Kind,
    pub dtype: DType,
    pub shape: Vec<u32>,
    pub fill: Fill,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    Parameter,
    Frozen,
    Counter,
    Field,
    Constant,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Fill {
    /// Between these bounds.
    Noise(f64, f64),
    /// Over and over.
    Values(Vec<f64>),
    /// One value on and below the diagonal of the last two axes, and one above it.
    Triangle(f64, f64),
    NaN,
}

impl Item {
    pub fn inputs_mut(&mut self) -> &mut [u32] {
        match self {
            Self::Leaf(_) => &mut [],
            Self::Op(_, inputs) => inputs,
            Self::Output(at) | Self::Averaged(at) | Self::Followed(at, _) => {
                std::slice::from_mut(at)
            }
        }
    }
}

impl Leaf {
    fn tensor_type(&self) -> Result<TensorType> {
        let tensor_type = TensorType { dtype: self.dtype, shape: Wire::lift(self.shape.clone())? };
        tensor_type.check().map(|()| tensor_type)
    }

    fn tensor(&self, key: Key) -> Result<Tensor> {
        let tensor_type = self.tensor_type()?;
        ensure!(tensor_type.count() <= MOST_ELEMENTS, "it is too large to make");
        let size = |back| tensor_type.shape.iter().nth_back(back).copied().unwrap_or(1);
        let value = |at: usize| match self.fill {
            Fill::Noise(low, high) => low + (high - low) * f64::from(key.uniform(at as u64)),
            Fill::Values(ref values) => values.get(at % values.len().max(1)).map_or(0.0, |it| *it),
            Fill::Triangle(below, _) if at % size(0) <= at / size(0) % size(1) => below,
            Fill::Triangle(_, above) => above,
            Fill::NaN => f64::NAN,
        };
        let values = (0..tensor_type.count()).map(value);
        let shape = tensor_type.shape.clone();
        with_dtype!(self.dtype, T => Tensor::new(shape, values.map(T::from_f64).collect()))
    }
}

fn name(at: usize) -> String {
    format!("item{at}")
}

impl Case {
    fn fields(&self) -> impl Iterator<Item = (usize, &Leaf)> {
        self.items.iter().enumerate().filter_map(|(at, item)| match item {
            Item::Leaf(leaf @ Leaf { kind: Kind::Field, .. }) => Some((at, leaf)),
            _ => None,
        })
    }

    pub fn batch(&self) -> Batch {
        let made = |(at, leaf): (_, &Leaf)| Some((name(at), leaf.tensor(Key(at as u64)).ok()?));
        Batch { size: 1, tensors: self.fields().filter_map(made).collect(), ..Batch::default() }
    }

    /// Also gives each item's node. One that is refused stands for its first input, so that the
    /// items after it still count.
    pub fn model(&self) -> (CheckedGraph, Vec<usize>) {
        let typed = |(at, leaf): (_, &Leaf)| Some((name(at), leaf.tensor_type().ok()?));
        let fields: Named<_> = self.fields().filter_map(typed).collect();
        let (mut graph, mut nodes) = (CheckedGraph::new(fields), Vec::new());
        for (at, item) in self.items.iter().enumerate() {
            let node_of = |&at: &u32| nodes.get(at as usize).copied().unwrap_or(usize::MAX);
            let inputs: Vec<_> = item.clone().inputs_mut().iter().map(node_of).collect();
            let stand_in = inputs.first().copied().unwrap_or(0);
            nodes.push(add(&mut graph, at, item, inputs).unwrap_or(stand_in));
        }
        nodes.last().inspect(|&&last| _ = graph.set_output("y", last));
        (graph, nodes)
    }
}

fn add(graph: &mut CheckedGraph, at: usize, item: &Item, inputs: Vec<usize>) -> Result<usize> {
    let variable =
        |kind, shape, init| Node::Variable(Variable { name: name(at), kind, shape, init });
    let rule = match *item {
        Item::Op(ref json, _) => {
            let op = Wire::lift(json.clone())?;
            return graph.push(Node::Operation(Operation { op, inputs }));
        }
        Item::Leaf(ref leaf) => {
            let (shape, noise) = (Wire::lift(leaf.shape.clone())?, Init::Uniform((-1.0, 1.0)));
            let node = graph.push(match leaf.kind {
                Kind::Parameter => variable(VariableKind::Parameter, shape, noise),
                Kind::Frozen => variable(VariableKind::Frozen, shape, noise),
                Kind::Counter => variable(VariableKind::Buffer, shape, Init::Count),
                Kind::Field => Node::Input(name(at)),
                Kind::Constant => Node::Constant(leaf.tensor(Key(at as u64))?),
            })?;
            // Any other kind of leaf refuses it.
            _ = graph.set_update(&name(at), Rule::Count);
            return Ok(node);
        }
        Item::Output(_) => return graph.set_output(&name(at), inputs[0]).map(|()| inputs[0]),
        Item::Averaged(_) => {
            Rule::Average(Average { value: inputs[0], weight: 1.0, momentum: 0.1 })
        }
        Item::Followed(source, momentum) => {
            Rule::Follow(Follow { variable: name(source as usize), momentum })
        }
    };
    let init = match &rule {
        Rule::Follow(follow) => Init::Copy(follow.variable.clone()),
        _ => Init::Constant(0.0),
    };
    graph.push(variable(VariableKind::Buffer, graph.type_of(inputs[0])?.shape.clone(), init))?;
    graph.set_update(&name(at), rule).map(|()| inputs[0])
}
