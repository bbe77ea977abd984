//! Runs a file that was exported with a fixed batch size on a micro-batch of any size.
//!
//! Such a file has its batch size in its constants, where it cannot be told from other numbers.
//! So the graph is built for that size, a *chunk*, and each of its operations is then batched over
//! many chunks, as `torch.vmap` would. Only batch norm looks across them.

use trainer_core::graph::{CheckedGraph, Node, Variable, VariableKind};
use trainer_core::op::Op;
use trainer_sdk::prelude::*;

use crate::convert::Norm;
use crate::{EXPORT, Onnx, batch_dim};

/// A tensor of the chunk's graph.
#[derive(Clone)]
struct Batched<'g> {
    /// Its shape there.
    shape: Vec<usize>,
    value: Value<'g>,
    /// Whether each chunk has its own. They then lie end to end along the first axis.
    varies: bool,
}

struct Batcher<'g> {
    graph: &'g Graph,
    /// The samples in a chunk, and in the micro-batch. Repeats fill the last chunk up.
    size: usize,
    samples: usize,
    chunks: usize,
}

/// As [`Onnx::convert`], for a file whose batch has this size.
pub fn convert<'g>(
    model: &'g Onnx,
    graph: &'g Graph,
    size: usize,
) -> Result<(Vec<Value<'g>>, Vec<Norm<'g>>)> {
    let (mut fields, mut samples) = (Vec::new(), 0);
    for name in model.ports.fields_read(graph) {
        let name = &*name;
        let field = graph.input(name)?;
        samples = field.size(0)?;
        let shape = [&[size], &field.shape()[1..]].concat();
        fields.push((name.to_owned(), TensorType::new(field.dtype(), shape)));
    }
    let chunk = Graph::new(graph.mode(), fields);
    let (outputs, norms) = model.convert(&chunk)?;
    for (nth, value) in outputs.iter().chain(norms.iter().map(|it| &it.input)).enumerate() {
        chunk.output(&nth.to_string(), *value)?;
    }
    let (count, norms) = (outputs.len(), Vec::from_iter(norms.into_iter().map(|it| it.running)));

    let batcher = Batcher { graph, size, samples, chunks: samples.div_ceil(size) };
    let batch_graph = || {
        let chunk = chunk.finish();
        if !model.accepts_batch {
            batch_dim::check_independent(&chunk, size)?;
        }
        let mut outputs = batcher.batch_graph(chunk)?;
        let norms = outputs.split_off(count).into_iter().zip(norms);
        let norms = norms.map(|(x, running)| Ok(Norm { input: batcher.real_rows(&x)?, running }));
        let outputs = outputs.iter().map(|output| {
            ensure!(output.shape.first() == Some(&size), "an output has no batch dimension");
            batcher.real_rows(output)
        });
        Ok((outputs.collect::<Result<_>>()?, norms.collect::<Result<_>>()?))
    };
    batch_graph().map_err(|error: Error| {
        Error::new(format!(
            "its batch size is fixed at {size}, and cannot be changed to {samples}: {error}. \
             Export it with {EXPORT}"
        ))
    })
}

impl<'g> Batcher<'g> {
    /// Gives the outputs.
    fn batch_graph(&self, chunk: CheckedGraph) -> Result<Vec<Batched<'g>>> {
        let shapes = Vec::from_iter(chunk.types().iter().map(|it| it.shape.clone()));
        let (chunk, mut tensors) = (chunk.into_graph(), Vec::<Batched>::new());
        for (node, shape) in chunk.nodes.into_iter().zip(shapes) {
            let (value, varies) = match node {
                Node::Input(name) => (self.pad_batch(self.graph.input(&name)?)?, true),
                Node::Constant(tensor) => (self.graph.constant(tensor)?, false),
                Node::Variable(variable) => (self.declare(variable)?, false),
                Node::Operation(it) => {
                    let inputs: Vec<_> = it.inputs.iter().map(|&id| &tensors[id]).collect();
                    let is_random = matches!(it.op, Op::Dropout { .. } | Op::Random { .. });
                    if is_random || inputs.iter().any(|input| input.varies) {
                        let value = self.operation(it.op, &inputs, &shape)?;
                        (value.reshape(&self.joined_shape(&shape))?, true)
                    } else {
                        let values: Vec<_> = inputs.iter().map(|input| input.value).collect();
                        (self.graph.apply(it.op, &values)?, false)
                    }
                }
            };
            tensors.push(Batched { shape, value, varies });
        }
        Ok(chunk.outputs.iter().map(|(_, id)| tensors[*id].clone()).collect())
    }

    fn declare(&self, Variable { name, kind, shape, init }: Variable) -> Result<Value<'g>> {
        match kind {
            VariableKind::Parameter => self.graph.parameter(&name, &shape, init),
            VariableKind::Frozen => self.graph.frozen(&name, &shape, init),
            VariableKind::Buffer => self.graph.buffer(&name, &shape, init),
        }
    }

    fn pad_batch(&self, field: Value<'g>) -> Result<Value<'g>> {
        let rows = crate::call::check_limit(self.chunks * self.size, 1 << 24, "samples")?;
        if rows == self.samples {
            return Ok(field);
        }
        let rows = (0..rows).map(|row| (row % self.samples) as i64).collect();
        field.take(0, self.graph.constant(Tensor::vector(rows))?)
    }

    /// Without the repeats.
    fn real_rows(&self, x: &Batched<'g>) -> Result<Value<'g>> {
        if self.chunks * self.size == self.samples {
            return self.joined(x);
        }
        ensure!(x.shape.first() == Some(&self.size), "a batch norm has no batch dimension");
        self.joined(x)?.slice(0, 0..self.samples)
    }

    fn joined_shape(&self, shape: &[usize]) -> Vec<usize> {
        let (first, rest) = shape.split_first().unwrap_or((&1, &[]));
        [&[first.saturating_mul(self.chunks)], rest].concat()
    }

    /// With the chunks end to end.
    fn joined(&self, x: &Batched<'g>) -> Result<Value<'g>> {
        if x.varies { Ok(x.value) } else { self.stacked(x)?.reshape(&self.joined_shape(&x.shape)) }
    }

    /// With the chunks along a new first axis.
    fn stacked(&self, x: &Batched<'g>) -> Result<Value<'g>> {
        let shape = [&[self.chunks], &x.shape[..]].concat();
        if x.varies { x.value.reshape(&shape) } else { x.value.broadcast(&shape) }
    }

    /// Ready to broadcast to a stacked tensor that has `rank` axes in a chunk.
    fn aligned(&self, x: &Batched<'g>, rank: usize) -> Result<Value<'g>> {
        let shape = [&[self.chunks], &vec![1; rank - x.shape.len()][..], &x.shape].concat();
        if x.varies { x.value.reshape(&shape) } else { Ok(x.value) }
    }

    /// The result, joined or stacked. Images stay joined, so that they keep their order in memory.
    fn operation(
        &self,
        mut op: Op,
        inputs: &[&Batched<'g>],
        result: &[usize],
    ) -> Result<Value<'g>> {
        let apply = |op, form: &dyn Fn(&Batched<'g>) -> Result<Value<'g>>| {
            self.graph.apply(op, &inputs.iter().map(|it| form(it)).collect::<Result<Vec<_>>>()?)
        };
        let stays_joined = |x: &&Batched| match (x.varies, x.shape.len() == result.len()) {
            (true, has_all_axes) => has_all_axes && x.shape.first() == result.first(),
            (false, has_all_axes) => !has_all_axes || x.shape.first().is_none_or(|size| *size == 1),
        };
        let has_shared_weights = inputs.iter().skip(1).all(|weight| !weight.varies);
        match &mut op {
            Op::Reshape { .. } => Ok(inputs[0].value),
            Op::Random { shape, .. } => {
                *shape = self.joined_shape(shape);
                self.graph.apply(op, &[])
            }
            Op::Unary { .. } | Op::Gelu { .. } | Op::Cast { .. } => apply(op, &|x| Ok(x.value)),
            Op::StopGradient | Op::Dropout { .. } => apply(op, &|x| self.joined(x)),
            Op::Binary { .. } | Op::Compare { .. } | Op::Select
                if inputs.iter().all(stays_joined) =>
            {
                apply(op, &|x| Ok(x.value))
            }
            Op::Binary { .. } | Op::Compare { .. } | Op::Select | Op::Matmul => {
                apply(op, &|x| self.aligned(x, result.len()))
            }
            Op::Broadcast { shape } => {
                shape.insert(0, self.chunks);
                apply(op, &|x| self.aligned(x, result.len()))
            }
            Op::Reduce { axes, .. } if axes.contains(&0) => {
                axes.iter_mut().for_each(|axis| *axis += 1);
                apply(op, &|x| self.stacked(x))
            }
            Op::Reduce { .. } => apply(op, &|x| self.joined(x)),
            Op::Permute { axes } => {
                *axes = [0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect();
                apply(op, &|x| self.stacked(x))
            }
            Op::Argmax { axis }
            | Op::Softmax { axis }
            | Op::LogSoftmax { axis }
            | Op::Slice { axis, .. }
            | Op::Concat { axis }
            | Op::Pad { axis, .. }
            | Op::Gather { axis } => {
                if *axis > 0 {
                    return apply(op, &|x| self.joined(x));
                }
                *axis = 1;
                apply(op, &|x| self.stacked(x))
            }
            Op::Take { axis } => self.take(inputs[0], inputs[1], *axis),
            Op::Linear if has_shared_weights => apply(op, &|x| self.aligned(x, x.shape.len())),
            Op::BatchNorm { epsilon } if has_shared_weights && inputs.len() == 3 => {
                self.batch_norm(inputs[0], [inputs[1].value, inputs[2].value], *epsilon)
            }
            Op::Conv2d { .. }
            | Op::ConvTranspose2d { .. }
            | Op::Conv3d { .. }
            | Op::Pool2d { .. }
            | Op::Pool3d { .. }
            | Op::BatchNorm { .. }
                if has_shared_weights =>
            {
                apply(op, &|x| Ok(x.value))
            }
            _ => bail!("a layer's weights depend on the samples"),
        }
    }

    fn take(&self, x: &Batched<'g>, indices: &Batched<'g>, axis: usize) -> Result<Value<'g>> {
        let axis = axis as isize;
        match (x.varies, indices.varies) {
            (true, false) if axis > 0 => x.value.take(axis, indices.value),
            (true, false) => self.stacked(x)?.take(1, indices.value),
            (false, _) if axis == 0 => x.value.take(0, indices.value),
            _ => {
                let mut shape = [&[self.chunks], &x.shape[..]].concat();
                let mut thin = crate::call::along(0, self.chunks, shape.len());
                thin[axis as usize + 1] = indices.shape.iter().product();
                shape[axis as usize + 1] = thin[axis as usize + 1];
                let indices = self.stacked(indices)?.reshape(&thin)?.broadcast(&shape)?;
                self.stacked(x)?.gather(axis + 1, indices)
            }
        }
    }

    fn batch_norm(
        &self,
        x: &Batched<'g>,
        [scale, bias]: [Value<'g>; 2],
        epsilon: f32,
    ) -> Result<Value<'g>> {
        let real = self.real_rows(x)?;
        let axes: Vec<_> = (0..x.shape.len() as isize).filter(|&axis| axis != 1).collect();
        x.value.batch_norm(scale, bias, Some([real.mean(&axes)?, real.variance(&axes)?]), epsilon)
    }
}
