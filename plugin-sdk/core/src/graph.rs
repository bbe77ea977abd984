//! A tensor graph, checked node by node as it is built.

use std::collections::HashMap;

use crate::attributes::{SavedType, VariableAttributes};
use crate::op::Op;
use crate::tensor::checked_count;
use crate::{Error, Key, Named, Result, Tensor, TensorType, bail, ensure, find};

/// How a variable is initialised.
#[derive(Clone, Debug, PartialEq)]
pub enum Init {
    /// This value throughout.
    Constant(f32),
    /// Lower and upper bound.
    Uniform((f32, f32)),
    /// Mean and standard deviation.
    Normal((f32, f32)),
    /// Every element, in row-major order.
    Values(Vec<f32>),
    /// A copy of the initial values of that earlier variable, even if a weights file gives them.
    Copy(String),
    /// Zero. The variable holds whole numbers, and is saved as int64.
    Count,
}

impl Init {
    /// PyTorch's default for linear and convolution layers.
    pub fn fan_in(inputs: usize) -> Self {
        let bound = 1.0 / (inputs.max(1) as f32).sqrt();
        Self::Uniform((-bound, bound))
    }

    /// Writes the initial values. A copy gets zeros, until its source is known.
    pub fn fill(&self, key: Key, values: &mut [f32]) {
        for (at, value) in values.iter_mut().enumerate() {
            *value = match self {
                Self::Constant(constant) => *constant,
                Self::Uniform((low, high)) => low + (high - low) * key.uniform(at as u64),
                Self::Normal((mean, deviation)) => mean + deviation * key.normal(at as u64),
                Self::Values(given) => given[at],
                Self::Copy(_) | Self::Count => 0.0,
            };
        }
    }

    /// A mask may hold infinities, if nothing changes it.
    fn check(&self, count: usize, is_frozen: bool) -> Result<()> {
        let finite = match self {
            Self::Constant(constant) => constant.is_finite(),
            Self::Uniform((a, b)) | Self::Normal((a, b)) => (a - b).is_finite(),
            Self::Values(given) => {
                ensure!(given.len() == count, "{} initial values for {count}", given.len());
                given.iter().all(|value| value.is_finite() || is_frozen && value.is_infinite())
            }
            Self::Copy(_) | Self::Count => true,
        };
        ensure!(finite, "its initial values are not finite");
        Ok(())
    }
}

/// What changes a variable. All kinds are saved with the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableKind {
    /// The optimizer changes it.
    Parameter,
    /// Nothing changes it.
    Frozen,
    /// Its [`Rule`] changes it.
    Buffer,
}

/// A float32 tensor that outlives a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// Its name in weights files. Nodes with one name are one variable.
    pub name: String,
    /// What changes it.
    pub kind: VariableKind,
    /// The same in every mode, and for any size of micro-batch.
    pub shape: Vec<usize>,
    /// Its values, unless a weights file gives them.
    pub init: Init,
}

/// An operation applied to earlier nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Operation {
    /// What is computed, with its attributes.
    pub op: Op,
    /// Indices into [`Graph::nodes`], in the order that the [`Op`] gives.
    pub inputs: Vec<usize>,
}

/// One tensor of a graph.
#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    /// The field of that name or, in a loss, the model's output.
    Input(String),
    /// A variable's values at the start of the step.
    Variable(Variable),
    /// Values that never change and are not saved.
    Constant(Tensor),
    /// The result of an operation.
    Operation(Operation),
}

/// The mean of node `value` over a step's micro-batches, each counted `weight` times.
#[derive(Clone, Debug, PartialEq)]
pub struct Average {
    /// The index of a float32 node in the buffer's shape.
    pub value: usize,
    /// This micro-batch's weight in the mean, such as its number of samples. 0 leaves it out.
    pub weight: f32,
    /// The fraction of the way that the buffer moves at each step, in `[0, 1]`.
    pub momentum: f32,
}

/// The variable of that name, after the optimizer has run.
#[derive(Clone, Debug, PartialEq)]
pub struct Follow {
    /// Another variable, in the buffer's shape.
    pub variable: String,
    /// The fraction of the way that the buffer moves at each step, in `[0, 1]`.
    pub momentum: f32,
}

/// At each committed step, `buffer += momentum * (target - buffer)`; `Count` adds one.
#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// Toward a value of the graph, as batch norm's running statistics move. A parameter may have this
    /// rule too, and then moves before the optimizer steps it.
    Average(Average),
    /// Toward another variable, as a teacher's weights move.
    Follow(Follow),
    /// The buffer counts the steps.
    Count,
}

/// A graph as a plugin hands it over, before any check.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// Each refers only to nodes before it.
    pub nodes: Vec<Node>,
    /// The index of each node that the host gets back.
    pub outputs: Named<usize>,
    /// Buffers by name, each with its rule. Only a training graph has any.
    pub updates: Named<Rule>,
}

/// A graph in which every node has a type, and refers only to nodes before it.
#[derive(Clone, Debug)]
pub struct CheckedGraph {
    graph: Graph,
    inputs: Named<TensorType>,
    types: Vec<TensorType>,
    variables: HashMap<String, usize>,
    attributes: HashMap<String, VariableAttributes>,
}

impl CheckedGraph {
    /// An empty graph that may read these inputs.
    pub fn new(inputs: Named<TensorType>) -> Self {
        let (graph, types, variables, attributes) = Default::default();
        Self { graph, inputs, types, variables, attributes }
    }

    /// Checks a whole graph. The error names the node, output or update at fault.
    pub fn check(graph: Graph, inputs: Named<TensorType>) -> Result<Self> {
        let mut checked = Self::new(inputs);
        for (at, node) in graph.nodes.into_iter().enumerate() {
            checked.push(node).map_err(|error| error.at(format_args!("node {at}")))?;
        }
        for (name, node) in graph.outputs {
            checked.set_output(&name, node)?;
        }
        for (buffer, rule) in graph.updates {
            checked.set_update(&buffer, rule)?;
        }
        Ok(checked)
    }

    /// Adds a node if it fits those before it, and gives its index.
    pub fn push(&mut self, node: Node) -> Result<usize> {
        let id = self.types.len();
        let tensor_type = match &node {
            Node::Input(name) => find(&self.inputs, name)?.clone(),
            Node::Constant(tensor) => tensor.check().map(|()| tensor.tensor_type())?,
            Node::Operation(operation) => self.infer(operation)?,
            Node::Variable(variable) => {
                let place = format_args!("variable `{}`", variable.name);
                self.check_variable(variable).map_err(|error| error.at(place))?;
                self.variables.entry(variable.name.clone()).or_insert(id);
                TensorType::float(variable.shape.clone())
            }
        };
        self.types.push(tensor_type);
        self.graph.nodes.push(node);
        Ok(id)
    }

    fn infer(&self, Operation { op, inputs }: &Operation) -> Result<TensorType> {
        let types = inputs.iter().map(|&id| self.type_of(id)).collect::<Result<Vec<_>>>()?;
        op.infer(&types).map_err(|error| {
            let types: Vec<_> = types.iter().take(5).map(ToString::to_string).collect();
            error.at(format_args!("{op:?} of ({})", types.join(", ")))
        })
    }

    fn check_variable(&self, variable: &Variable) -> Result<()> {
        // safetensors keeps its own header under this name.
        ensure!(!["", "__metadata__"].contains(&&*variable.name), "that name cannot be saved");
        let count = checked_count(&variable.shape)?;
        ensure!(count > 0, "it has no elements");
        let same = self.variable(&variable.name).ok().is_none_or(|first| first == variable);
        ensure!(same, "it is declared twice, with another kind, shape or initialiser");
        if let Init::Copy(source) = &variable.init {
            let shape = &self.variable(source)?.shape;
            ensure!(
                *shape == variable.shape,
                "it is initialised from `{source}`, which is {shape:?}"
            );
        }
        variable.init.check(count, variable.kind == VariableKind::Frozen)
    }

    /// Makes a node an output, under a name that no other has.
    pub fn set_output(&mut self, name: &str, node: usize) -> Result<()> {
        self.type_of(node).map_err(|error| error.at(format_args!("output `{name}`")))?;
        let taken = self.graph.outputs.iter().any(|(other, _)| other == name);
        ensure!(!taken, "there are two outputs named `{name}`");
        self.graph.outputs.push((name.to_owned(), node));
        Ok(())
    }

    /// Gives a declared buffer its one rule.
    pub fn set_update(&mut self, buffer: &str, rule: Rule) -> Result<()> {
        let place = format_args!("the update of `{buffer}`");
        self.check_update(buffer, &rule).map_err(|error| error.at(place))?;
        self.graph.updates.push((buffer.to_owned(), rule));
        Ok(())
    }

    fn check_update(&self, name: &str, rule: &Rule) -> Result<()> {
        let buffer = self.variable(name)?;
        let is_averaged =
            buffer.kind == VariableKind::Parameter && matches!(rule, Rule::Average(_));
        ensure!(
            buffer.kind == VariableKind::Buffer || is_averaged,
            "only a buffer can have this update rule"
        );
        ensure!(self.graph.updates.iter().all(|(other, _)| other != name), "it has one already");
        let (target, momentum) = match rule {
            Rule::Count => return Ok(()),
            Rule::Average(Average { value, weight, momentum }) => {
                ensure!(weight.is_finite() && *weight >= 0.0, "{weight} cannot be a weight");
                (self.type_of(*value)?.clone(), momentum)
            }
            Rule::Follow(Follow { variable, momentum }) => {
                ensure!(variable != name, "it cannot follow itself");
                (TensorType::float(self.variable(variable)?.shape.clone()), momentum)
            }
        };
        ensure!((0.0..=1.0).contains(momentum), "momentum {momentum} is not in [0, 1]");
        let own = TensorType::float(buffer.shape.clone());
        ensure!(target == own, "the buffer is {own}, and its target {target}");
        Ok(())
    }

    /// Gives a declared variable its attributes.
    pub fn set_attributes(&mut self, name: &str, attributes: VariableAttributes) -> Result<()> {
        let Variable { kind, shape, .. } = self.variable(name)?;
        let is_whole = attributes.dtype != SavedType::Float32;
        ensure!(
            !is_whole || *kind != VariableKind::Parameter,
            "parameter `{name}` must be float32"
        );
        let fits = |values: &Vec<_>| {
            is_whole
                && *kind == VariableKind::Frozen
                && values.len() == shape.iter().product::<usize>()
        };
        let why = "must be frozen, have a `dtype` of whole numbers, and an element for each";
        ensure!(attributes.values.as_ref().is_none_or(fits), "`{name}` has `values`, so it {why}");
        self.attributes.insert(name.to_owned(), attributes);
        Ok(())
    }

    /// Those of a variable.
    pub fn attributes(&self, name: &str) -> VariableAttributes {
        self.attributes.get(name).cloned().unwrap_or_default()
    }

    /// The declaration of that name, or an error if there is none.
    pub fn variable(&self, name: &str) -> Result<&Variable> {
        match self.variables.get(name).map(|&id| &self.graph.nodes[id]) {
            Some(Node::Variable(variable)) => Ok(variable),
            _ => bail!("there is no variable `{name}`"),
        }
    }

    /// Each variable once, in the order of first declaration.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.graph.nodes.iter().enumerate().filter_map(|(id, node)| match node {
            Node::Variable(variable) if self.variables[&variable.name] == id => Some(variable),
            _ => None,
        })
    }

    /// The type of the node at that index, or an error if there is none yet.
    pub fn type_of(&self, node: usize) -> Result<&TensorType> {
        self.types.get(node).ok_or_else(|| Error::new(format!("node {node} does not come before")))
    }

    /// The type of each node.
    pub fn types(&self) -> &[TensorType] {
        &self.types
    }

    /// All that it may read, whether it does or not.
    pub fn inputs(&self) -> &Named<TensorType> {
        &self.inputs
    }

    /// The type of each output, in the order they were set.
    pub fn output_types(&self) -> Named<TensorType> {
        let outputs = self.graph.outputs.iter();
        outputs.map(|(name, node)| (name.clone(), self.types[*node].clone())).collect()
    }

    /// Its nodes, outputs and updates.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Drops the types, which leaves what crosses the sandbox's boundary.
    pub fn into_graph(self) -> Graph {
        self.graph
    }
}
