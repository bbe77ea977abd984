//! Lowers a graph's operations onto the tape.
//!
//! Convolution and pooling leave their results channels-last, and whatever can work in either
//! order keeps that of its inputs, so that no transpose comes between the layers of a network.

mod layers;
mod norms;
mod shaped;
mod statistics;

use trainer_core::graph::{CheckedGraph, Node, Variable};
use trainer_core::op::{Binary, Compare, Distribution, Op};
use trainer_core::{DType, Result, TensorType};

pub(crate) use self::shaped::{Order, Shaped};
use crate::tape::{Source, Tape, Value};
use crate::{Axis, Kernel, Lines, Lookup, View};

/// A node whose value comes from outside its graph.
pub(crate) enum Leaf<'a> {
    Input(&'a str, &'a TensorType),
    Variable(&'a Variable),
}

/// The tensor of each node. Node `i` draws its random numbers from stream `first_stream + i`.
pub(crate) fn lower(
    tape: &mut Tape,
    graph: &CheckedGraph,
    first_stream: u64,
    bind: &mut dyn FnMut(&mut Tape, Leaf) -> Result<Shaped>,
) -> Result<Vec<Shaped>> {
    let mut nodes: Vec<Shaped> = Vec::with_capacity(graph.types().len());
    for (node, result) in graph.graph().nodes.iter().zip(graph.types()) {
        nodes.push(match node {
            Node::Input(name) => bind(tape, Leaf::Input(name, result))?,
            Node::Variable(variable) => bind(tape, Leaf::Variable(variable))?,
            Node::Constant(tensor) => {
                Shaped::new(tape.constant(tensor.clone()), &tensor.shape, Order::RowMajor)
            }
            Node::Operation(operation) => {
                let inputs: Vec<_> = operation.inputs.iter().map(|&id| &nodes[id]).collect();
                let stream = first_stream + nodes.len() as u64;
                let mut lowering = Lowering { tape, inputs: &inputs, result, stream };
                let (value, order) = lowering.operation(&operation.op);
                Shaped::new(value, &result.shape, order)
            }
        });
    }
    Ok(nodes)
}

/// One operation, whose inputs have passed its shape rule.
struct Lowering<'a> {
    tape: &'a mut Tape,
    inputs: &'a [&'a Shaped],
    result: &'a TensorType,
    stream: u64,
}

impl Lowering<'_> {
    fn operation(&mut self, op: &Op) -> (Value, Order) {
        let (inputs, order) = (self.inputs, self.inherited_order());
        let row_major = |value| (value, Order::RowMajor);
        let value = match *op {
            Op::Unary { function } => self.tape.unary(function, inputs[0].value),
            Op::Binary { function: Binary::Add } if let Some(sum) = self.biased_product() => sum,
            Op::Binary { function } => {
                let [a, b] = self.broadcast_inputs();
                self.tape.binary(function, a, b)
            }
            Op::Compare { function } => {
                let [a, b] = self.broadcast_inputs();
                self.tape.compare(function, a, b)
            }
            Op::Select => {
                let [condition, a, b] = self.broadcast_inputs();
                self.tape.select(condition, a, b)
            }
            Op::Cast { to } => self.tape.cast(inputs[0].value, to),
            Op::StopGradient => self.emit(Source::Detached, &[inputs[0].value]),
            Op::Broadcast { .. } => self.broadcast_inputs::<1>()[0],
            Op::Slice { axis, start, count, step } => self.slice(axis, start, count, step),
            Op::Concat { axis } => self.concat(axis),
            Op::Pad { axis, before, value, .. } => self.pad(axis, before, value),
            Op::Softmax { axis } => self.softmax(axis, false),
            Op::LogSoftmax { axis } => self.softmax(axis, true),
            Op::BatchNorm { epsilon } => self.batch_norm(epsilon),
            Op::Gelu { approximate } => {
                self.kernel(Kernel::Gelu { approximate }, &[inputs[0].value])
            }
            Op::Dropout { probability } => self.dropout(probability),
            Op::Random { distribution, .. } => self.random(distribution),

            Op::Reduce { function, ref axes, .. } => return row_major(self.reduce(function, axes)),
            Op::Argmax { axis } => return row_major(self.argmax(axis)),
            Op::Reshape { .. } => return row_major(inputs[0].row_major(self.tape)),
            Op::Permute { ref axes } => return row_major(self.permute(axes)),
            Op::Gather { axis } => return row_major(self.gather(axis, false)),
            Op::Take { axis } => return row_major(self.gather(axis, true)),
            Op::Matmul => return row_major(self.matmul()),
            Op::Attention { causal } => return row_major(self.attention(causal)),
            Op::LayerNorm { epsilon } => return row_major(self.layer_norm(epsilon)),
            Op::Linear => return row_major(self.linear()),

            Op::Conv2d { stride, padding, dilation, groups } => {
                return (self.conv(stride, padding, dilation, groups), Order::ChannelsLast);
            }
            Op::ConvTranspose2d { stride, padding, dilation, groups, .. } => {
                let images = self.transposed_conv(stride, padding, dilation, groups);
                return (images, Order::ChannelsLast);
            }
            Op::Pool2d { function, size, stride, padding } => {
                return (self.pool(function, size, stride, padding), Order::ChannelsLast);
            }
        };
        (value, order)
    }

    /// Channels-last if an input lies that way and the result has four dimensions too.
    fn inherited_order(&self) -> Order {
        let any = self.inputs.iter().any(|input| input.order == Order::ChannelsLast);
        if any && self.result.shape.len() == 4 { Order::ChannelsLast } else { Order::RowMajor }
    }

    /// An entry of the result's type.
    fn emit(&mut self, source: Source, inputs: &[Value]) -> Value {
        self.tape.push(source, inputs, self.result.dtype, self.result.count())
    }

    fn kernel(&mut self, kernel: Kernel, inputs: &[Value]) -> Value {
        self.emit(Source::Kernel(kernel), inputs)
    }

    fn broadcast_inputs<const N: usize>(&mut self) -> [Value; N] {
        let order = self.inherited_order();
        std::array::from_fn(|at| self.inputs[at].arranged(self.tape, &self.result.shape, order))
    }

    /// The result's lines along a dimension, in the inherited order.
    fn lines(&self, axis: usize) -> Lines {
        let order = self.inherited_order();
        Lines::along(&order.stored(&self.result.shape), order.position(axis))
    }

    fn permute(&mut self, axes: &[usize]) -> Value {
        let own = self.inputs[0].axes();
        self.tape.copy(self.inputs[0].value, View::new(0, axes.iter().map(|&axis| own[axis])))
    }

    fn slice(&mut self, axis: usize, start: usize, count: usize, step: isize) -> Value {
        let x = self.inputs[0];
        let mut axes = x.axes();
        let stride = axes[axis].stride;
        axes[axis] = Axis { count, stride: stride * step };
        self.tape.copy(x.value, View::new(start * stride as usize, x.order.stored(&axes)))
    }

    fn concat(&mut self, axis: usize) -> Value {
        let order = self.inherited_order();
        let parts: Vec<_> = self.inputs.iter().map(|x| x.in_order(self.tape, order)).collect();
        self.kernel(Kernel::Concat { rows: self.lines(axis).outer }, &parts)
    }

    fn pad(&mut self, axis: usize, before: usize, fill: f32) -> Value {
        let x = self.inputs[0];
        let Lines { outer, length, inner } = self.lines(axis);
        let axes = [Axis::new(outer, length * inner), Axis::new(x.shape[axis] * inner, 1)];
        self.tape.place(x.value, View::new(before * inner, axes), fill, self.result.count())
    }

    fn softmax(&mut self, axis: usize, log: bool) -> Value {
        self.kernel(Kernel::Softmax { log, lines: self.lines(axis) }, &[self.inputs[0].value])
    }

    fn argmax(&mut self, axis: usize) -> Value {
        let x = self.inputs[0].row_major(self.tape);
        self.kernel(Kernel::Argmax(Lines::along(&self.inputs[0].shape, axis)), &[x])
    }

    fn gather(&mut self, axis: usize, shared: bool) -> Value {
        let [x, indices] = [0, 1].map(|at| self.inputs[at].row_major(self.tape));
        let picks = if shared { self.tape[indices].count } else { self.result.shape[axis] };
        let lines = Lines::along(&self.inputs[0].shape, axis);
        self.kernel(Kernel::Gather(Lookup { lines, picks, shared }), &[x, indices])
    }

    fn random(&mut self, distribution: Distribution) -> Value {
        let kernel = Kernel::Random { distribution, stream: self.stream };
        self.tape.push(Source::Kernel(kernel), &[], DType::Float32, self.result.count())
    }

    fn dropout(&mut self, probability: f32) -> Value {
        let x = self.inputs[0].value;
        if probability == 0.0 {
            return x;
        }
        let draws = self.random(Distribution::Uniform);
        let [threshold, scale, zeros] = [probability, 1.0 / (1.0 - probability), 0.0]
            .map(|number| self.tape.filled(number, self.result.count()));
        let kept = self.tape.compare(Compare::Ge, draws, threshold);
        let mask = self.tape.select(kept, scale, zeros);
        self.tape.binary(Binary::Mul, x, mask)
    }
}
