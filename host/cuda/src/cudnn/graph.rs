//! A graph of cuDNN's operations, as plain data, which can be counted where there is no cuDNN.

use trainer_graph::{Convolution, Float};

use crate::api::cudnn::cudnnDataType_t::{self, *};
use crate::api::cudnn::{cudnnPointwiseMode_t, cudnnReduceTensorOp_t};
use crate::conv_pass::Pass;
use crate::slice::{Slice, Typed};

/// A tensor's place in its graph, which is also its number for cuDNN.
pub(super) type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub sizes: [usize; 4],
    pub strides: [usize; 4],
}

impl Shape {
    pub fn row_major(sizes @ [_, b, c, d]: [usize; 4]) -> Self {
        Self { sizes, strides: [b * c * d, c * d, d, 1] }
    }

    pub fn channels_last(sizes @ [_, c, h, w]: [usize; 4]) -> Self {
        Self { sizes, strides: [h * w * c, 1, w * c, c] }
    }

    /// With the last two dimensions swapped.
    pub fn transposed(self) -> Self {
        let [sizes, strides] = [self.sizes, self.strides].map(|[a, b, c, d]| [a, b, d, c]);
        Self { sizes, strides }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Storage {
    /// It never reaches memory.
    Virtual,
    Number(Float),
    /// With the alignment in bytes.
    Memory(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tensor {
    pub shape: Shape,
    pub element: cudnnDataType_t,
    pub storage: Storage,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Op {
    /// Its tensors are the images, the weight and the output, whichever it makes.
    Convolution(Pass, Convolution),
    Matmul,
    Pointwise(cudnnPointwiseMode_t),
    /// Each element's place along this dimension.
    Index(usize),
    Reduction(cudnnReduceTensorOp_t),
    Reshape,
    /// Of a seed and an offset: ones, with this probability.
    Bernoulli(Float),
}

/// All that decides how cuDNN runs a graph.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Structure {
    pub tensors: Vec<Tensor>,
    /// Each with its inputs, and then its result.
    pub operations: Vec<(Op, Vec<Id>)>,
}

#[derive(Clone)]
pub(crate) struct Graph {
    /// The operation, with its shapes.
    pub subject: String,
    pub(super) structure: Structure,
    pub(super) memory: Vec<(Id, Slice)>,
}

impl Graph {
    pub(super) fn new(subject: String) -> Self {
        Self { subject, structure: Structure::default(), memory: Vec::new() }
    }

    /// Of what a GPU can spare. Attention's deterministic gradient holds a sum for every query.
    pub fn workspace_allowed(&self, largest: usize) -> usize {
        if self.structure.operations.len() > 1 { largest } else { largest / 2 }
    }

    pub(super) fn shape(&self, id: Id) -> Shape {
        self.structure.tensors[id].shape
    }

    pub(super) fn tensor(
        &mut self,
        shape: Shape,
        element: cudnnDataType_t,
        storage: Storage,
    ) -> Id {
        self.structure.tensors.push(Tensor { shape, element, storage });
        self.structure.tensors.len() - 1
    }

    pub(super) fn stored_as(&mut self, at: Slice, element: cudnnDataType_t, shape: Shape) -> Id {
        self.memory.push((self.structure.tensors.len(), at));
        self.tensor(shape, element, Storage::Memory(at.alignment().min(16)))
    }

    pub(super) fn stored(&mut self, values: Typed, shape: Shape) -> Id {
        self.stored_as(
            values.at,
            if values.is_bf16() { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_FLOAT },
            shape,
        )
    }

    pub(super) fn number(&mut self, number: f32) -> Id {
        self.tensor(Shape::row_major([1; 4]), CUDNN_DATA_FLOAT, Storage::Number(number.into()))
    }

    pub(super) fn write(&mut self, op: Op, inputs: &[Id], result: Id) -> Id {
        self.structure.operations.push((op, [inputs, &[result]].concat()));
        result
    }

    /// An operation whose result is virtual.
    pub(super) fn apply(
        &mut self,
        op: Op,
        inputs: &[Id],
        element: cudnnDataType_t,
        shape: Shape,
    ) -> Id {
        let result = self.tensor(shape, element, Storage::Virtual);
        self.write(op, inputs, result)
    }

    /// Its result is float32, in the shape of the first input.
    pub(super) fn map(&mut self, mode: cudnnPointwiseMode_t, inputs: &[Id]) -> Id {
        self.apply(
            Op::Pointwise(mode),
            inputs,
            CUDNN_DATA_FLOAT,
            Shape::row_major(self.shape(inputs[0]).sizes),
        )
    }

    pub fn convolution(
        subject: String,
        pass: Pass,
        conv: &Convolution,
        tensors: [Typed; 3],
    ) -> Self {
        let (mut graph, windows) = (Self::new(subject), conv.windows);
        let shapes = [
            (windows.batch, windows.channels, windows.image),
            (conv.filters, windows.channels / conv.groups, windows.size),
            (windows.batch, conv.filters, windows.output),
        ];
        let shapes = shapes.map(|(count, channels, [height, width])| {
            Shape::channels_last([count, channels, height, width])
        });
        let [images, weight, output] =
            [0, 1, 2].map(|role| graph.stored(tensors[role], shapes[role]));
        graph.write(Op::Convolution(pass, *conv), &[images, weight], output);
        graph
    }
}
