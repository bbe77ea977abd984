//! Builds the tensor graph of a model or a loss. Each operation is checked as it is added, so a
//! wrong shape is an error at the line that made it.
//!
//! ```
//! use trainer_sdk::prelude::*;
//!
//! # fn main() -> Result<()> {
//! let graph = Graph::new(Mode::Train, vec![("input".into(), TensorType::float([32, 8]))]);
//! let x = graph.input("input")?;
//! let gate = nn::linear(x, "gate", 8)?.sigmoid()?;
//! let y = nn::linear(((x * gate)? + 1.0)?, "head", 3)?.softmax(-1)?;
//! assert_eq!(y.shape(), [32, 3]);
//! graph.output("output", y)?;
//! # Ok(())
//! # }
//! ```

mod arithmetic;
mod layout;
pub mod nn;
mod recurrent;
mod scan;
mod scope;
mod selection;
mod value;
mod weighted;

use std::cell::RefCell;
use std::collections::HashMap;

pub use arithmetic::Operand;
pub use scan::{Direction, scan};
pub use selection::RoiAlign;
pub use trainer_core::graph::Init;
use trainer_core::graph::{
    Average, CheckedGraph, Follow, Node, Operation, Rule, Variable, VariableKind,
};
pub use trainer_core::op;
use trainer_core::op::{Distribution, Op};
pub use value::Value;
pub use weighted::{Convolution, Window};

use self::scope::Scope;
use crate::{Element, Mode, Named, Result, Tensor, TensorType, ensure};

/// A graph under construction.
///
/// A model or a loss gets one in `build`. Its [`Value`]s have types and shapes but no numbers: the
/// host computes those.
///
/// ```
/// use trainer_sdk::prelude::*;
///
/// let graph = Graph::new(Mode::Train, vec![("input".into(), TensorType::float([32, 8]))]);
/// let x = graph.input("input")?;
/// let gain = graph.parameter("gain", &[8], Init::Constant(1.0))?;
/// graph.output("output", (x * gain)?)?;
///
/// let error = x.matmul(x).unwrap_err();
/// assert!(error.message.ends_with("cannot multiply 8 columns by 32 rows"));
/// assert_eq!(graph.finish().variables().count(), 1);
/// # Result::<()>::Ok(())
/// ```
#[derive(Debug)]
pub struct Graph {
    mode: Mode,
    checked: RefCell<CheckedGraph>,
    /// The node of each variable, so that a name used again adds nothing.
    variables: RefCell<HashMap<String, usize>>,
    scope: RefCell<Scope>,
}

impl Graph {
    /// An empty graph that may read these inputs.
    pub fn new(mode: Mode, inputs: Named<TensorType>) -> Self {
        let (variables, scope) = Default::default();
        Self { mode, checked: CheckedGraph::new(inputs).into(), variables, scope }
    }

    /// What the graph is for. A loss has one graph for every mode, and sees [`Mode::Train`].
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the mode is [`Mode::Train`], outside a [frozen part](Self::frozen_part).
    pub fn is_training(&self) -> bool {
        self.mode == Mode::Train && *self.scope.borrow() != Scope::Frozen
    }

    /// Whether [`input`](Self::input) knows this name.
    pub fn has_input(&self, name: &str) -> bool {
        self.checked.borrow().inputs().iter().any(|(other, _)| other == name)
    }

    /// A field of the micro-batch or, in a loss, an output of the model.
    pub fn input(&self, name: &str) -> Result<Value<'_>> {
        self.push(Node::Input(name.to_owned()))
    }

    /// Gives a value to the host under this name.
    pub fn output(&self, name: &str, value: Value<'_>) -> Result<()> {
        self.checked.borrow_mut().set_output(name, self.node_of(value)?)
    }

    /// A tensor that never changes and is not saved.
    pub fn constant(&self, tensor: Tensor) -> Result<Value<'_>> {
        self.push(Node::Constant(tensor))
    }

    /// A constant with no axes.
    pub fn scalar<T: Element>(&self, value: T) -> Result<Value<'_>> {
        self.constant(Tensor::scalar(value))
    }

    /// A float32 constant with one value throughout.
    pub fn full(&self, shape: &[usize], value: f32) -> Result<Value<'_>> {
        self.scalar(value)?.broadcast(shape)
    }

    /// Fresh numbers on [0, 1) for each micro-batch.
    pub fn uniform(&self, shape: &[usize]) -> Result<Value<'_>> {
        self.apply(Op::Random { distribution: Distribution::Uniform, shape: shape.into() }, &[])
    }

    /// Fresh standard normal numbers for each micro-batch.
    pub fn normal(&self, shape: &[usize]) -> Result<Value<'_>> {
        self.apply(Op::Random { distribution: Distribution::Normal, shape: shape.into() }, &[])
    }

    /// Concatenates values along an existing axis.
    pub fn concat(&self, parts: &[Value<'_>], axis: isize) -> Result<Value<'_>> {
        ensure!(!parts.is_empty(), "there is nothing to concatenate");
        self.apply(Op::Concat { axis: parts[0].axis(axis)? }, parts)
    }

    /// Stacks values along a new axis.
    pub fn stack(&self, parts: &[Value<'_>], axis: isize) -> Result<Value<'_>> {
        let parts = parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// A variable that the optimizer changes. Declaring a name again gives the same variable.
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Value<'_>> {
        self.declare(VariableKind::Parameter, name, shape, init)
    }

    /// A variable that is saved and loaded, and that nothing changes.
    pub fn frozen(&self, name: &str, shape: &[usize], init: Init) -> Result<Value<'_>> {
        self.declare(VariableKind::Frozen, name, shape, init)
    }

    /// A variable that an update rule changes.
    pub fn buffer(&self, name: &str, shape: &[usize], init: Init) -> Result<Value<'_>> {
        self.declare(VariableKind::Buffer, name, shape, init)
    }

    /// The variable already declared under this name, to use its weights in a second place.
    pub fn tied(&self, name: &str) -> Result<Value<'_>> {
        self.declared(&self.scope.borrow().name(name))
    }

    /// At each step, moves a buffer by `momentum` toward the mean of `value` over the step's
    /// micro-batches, in which this one counts `weight` times.
    pub fn update_average(
        &self,
        buffer: &str,
        value: Value<'_>,
        weight: f32,
        momentum: f32,
    ) -> Result<()> {
        self.update(
            buffer,
            Rule::Average(Average { value: self.node_of(value)?, weight, momentum }),
        )
    }

    /// At each step, moves a buffer by `momentum` toward a variable's new value.
    pub fn update_follow(&self, buffer: &str, variable: &str, momentum: f32) -> Result<()> {
        self.update(buffer, Rule::Follow(Follow { variable: variable.to_owned(), momentum }))
    }

    /// At each step, adds one to a buffer.
    pub fn update_count(&self, buffer: &str) -> Result<()> {
        self.update(buffer, Rule::Count)
    }

    /// Adds any operation. The methods of [`Value`] all come down to this.
    pub fn apply(&self, op: Op, inputs: &[Value<'_>]) -> Result<Value<'_>> {
        let inputs = inputs.iter().map(|&input| self.node_of(input)).collect::<Result<_>>()?;
        self.push(Node::Operation(Operation { op, inputs }))
    }

    /// The graph as the host will see it.
    pub fn finish(self) -> CheckedGraph {
        self.checked.into_inner()
    }

    fn declare(
        &self,
        kind: VariableKind,
        name: &str,
        shape: &[usize],
        init: Init,
    ) -> Result<Value<'_>> {
        let given = Variable { name: name.to_owned(), kind, shape: shape.to_vec(), init };
        let (variable, rule) = self.scope.borrow().recast(given);
        let own_name = variable.name.clone();
        if self.checked.borrow().variable(&own_name) == Ok(&variable) {
            return self.declared(&own_name);
        }
        let value = self.push(Node::Variable(variable))?;
        self.variables.borrow_mut().insert(own_name, value.node);
        rule.map_or(Ok(()), |rule| self.update(name, rule)).map(|()| value)
    }

    fn declared(&self, name: &str) -> Result<Value<'_>> {
        self.checked.borrow().variable(name)?;
        Ok(Value { graph: self, node: self.variables.borrow()[name] })
    }

    /// Only a training graph has rules, so the same model code serves every mode.
    fn update(&self, buffer: &str, rule: Rule) -> Result<()> {
        if !self.is_training() {
            return Ok(());
        }
        self.checked.borrow_mut().set_update(&self.scope.borrow().name(buffer), rule)
    }

    fn push(&self, node: Node) -> Result<Value<'_>> {
        Ok(Value { graph: self, node: self.checked.borrow_mut().push(node)? })
    }

    fn node_of(&self, value: Value<'_>) -> Result<usize> {
        ensure!(std::ptr::eq(self, value.graph), "that value belongs to another graph");
        Ok(value.node)
    }
}
