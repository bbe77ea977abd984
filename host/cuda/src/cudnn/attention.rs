//! Attention as the graph of operations that cuDNN knows for its fused kernels.

use trainer_graph::{Attention, Dropout, Strides};

use super::graph::{Graph, Id, Op, Shape};
use crate::api::cudnn::cudnnDataType_t::*;
use crate::api::cudnn::cudnnPointwiseMode_t::*;
use crate::api::cudnn::cudnnReduceTensorOp_t::*;
use crate::slice::{Slice, Typed};

/// What it needs beside a kernel's own buffers.
pub(crate) struct Extras {
    /// Two 64-bit numbers, 16 bytes apart.
    pub seed: Slice,
    /// A float32 for each query.
    pub sums: Typed,
}

struct Builder<'a> {
    graph: Graph,
    attention: &'a Attention,
    seed: Slice,
}

impl Builder<'_> {
    /// The `nth` of queries, keys, values and the output, or its gradient.
    fn stored(&mut self, values: Typed, nth: usize, strides: Strides, is_transposed: bool) -> Id {
        let sizes = self.attention.shapes()[nth];
        let shape = Shape { sizes, strides: [strides.batch, strides.head, strides.row, 1] };
        let values = values.part(strides.offset, sizes.iter().product());
        self.graph.stored(values, if is_transposed { shape.transposed() } else { shape })
    }

    fn by_query(&self, columns: usize) -> Shape {
        let Attention { batch, heads, queries, .. } = *self.attention;
        Shape::row_major([batch, heads, queries, columns])
    }

    /// Each of `rows` by each key or value, which come transposed.
    fn products(&mut self, rows: Id, others: Id) -> Id {
        self.graph.apply(
            Op::Matmul,
            &[rows, others],
            CUDNN_DATA_FLOAT,
            self.by_query(self.attention.keys),
        )
    }

    fn times(&mut self, x: Id, number: f32) -> Id {
        let number = self.graph.number(number);
        self.graph.map(CUDNN_POINTWISE_MUL, &[x, number])
    }

    fn masked(&mut self, scores: Id) -> Id {
        if !self.attention.causal {
            return scores;
        }
        let (shape, graph) = (self.graph.shape(scores), &mut self.graph);
        let places =
            [2, 3].map(|axis| graph.apply(Op::Index(axis), &[scores], CUDNN_DATA_INT32, shape));
        let is_seen =
            graph.apply(Op::Pointwise(CUDNN_POINTWISE_CMP_GE), &places, CUDNN_DATA_BOOLEAN, shape);
        let hidden = graph.number(f32::NEG_INFINITY);
        graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, is_seen])
    }

    /// Ones for the weights that are kept, and the share of those.
    fn kept(&mut self) -> Option<(Id, f32)> {
        let Dropout { probability, .. } = self.attention.dropout?;
        let (share, shape) = (1.0 - probability.get(), self.by_query(self.attention.keys));
        let seed = [0, 16].map(|start| {
            self.graph.stored_as(
                self.seed.part(start, 8),
                CUDNN_DATA_INT64,
                Shape::row_major([1; 4]),
            )
        });
        Some((self.graph.apply(Op::Bernoulli(share.into()), &seed, CUDNN_DATA_FLOAT, shape), share))
    }

    /// For each key, the `rows` in these shares, summed over the heads that share it.
    fn spread(&mut self, shares: Id, rows: Id, result: Id) {
        let turned = self.graph.apply(
            Op::Reshape,
            &[shares],
            CUDNN_DATA_BFLOAT16,
            self.graph.shape(shares).transposed(),
        );
        let Attention { batch, heads, key_heads, keys, .. } = *self.attention;
        if heads == key_heads {
            self.graph.write(Op::Matmul, &[turned, rows], result);
            return;
        }
        let shape = Shape::row_major([batch, heads, keys, self.graph.shape(rows).sizes[3]]);
        let each = self.graph.apply(Op::Matmul, &[turned, rows], CUDNN_DATA_BFLOAT16, shape);
        self.graph.write(Op::Reduction(CUDNN_REDUCE_TENSOR_ADD), &[each], result);
    }
}

impl Graph {
    /// The tensors are a kernel's inputs and then its outputs. The second output gets each query's
    /// logarithm of the sum of its exponentials.
    pub fn attention(
        subject: String,
        attention: &Attention,
        tensors: [Typed; 5],
        extras: &Extras,
    ) -> Self {
        let mut it = Builder { graph: Self::new(subject), attention, seed: extras.seed };
        let [q, k, v, output] =
            [0, 1, 2, 3].map(|nth| it.stored(tensors[nth], nth, attention.strides[nth], nth == 1));
        let scores = it.products(q, k);
        let scores = it.times(scores, attention.scale.get());
        let (scores, row) = (it.masked(scores), it.by_query(1));
        let graph = &mut it.graph;
        let top =
            graph.apply(Op::Reduction(CUDNN_REDUCE_TENSOR_MAX), &[scores], CUDNN_DATA_FLOAT, row);
        let shifted = graph.map(CUDNN_POINTWISE_SUB, &[scores, top]);
        let exponentials = graph.map(CUDNN_POINTWISE_EXP, &[shifted]);
        let total = graph.apply(
            Op::Reduction(CUDNN_REDUCE_TENSOR_ADD),
            &[exponentials],
            CUDNN_DATA_FLOAT,
            row,
        );
        let (logarithm, notes) =
            (graph.map(CUDNN_POINTWISE_LOG, &[total]), graph.stored(tensors[4], row));
        graph.write(Op::Pointwise(CUDNN_POINTWISE_ADD), &[top, logarithm], notes);
        let mut weights = graph.map(CUDNN_POINTWISE_DIV, &[exponentials, total]);
        if let Some((kept, share)) = it.kept() {
            weights = it.graph.map(CUDNN_POINTWISE_MUL, &[weights, kept]);
            weights = it.times(weights, share.recip());
        }
        it.graph.structure.tensors[weights].element = CUDNN_DATA_BFLOAT16;
        it.graph.write(Op::Matmul, &[weights, v], output);
        it.graph
    }

    /// The queries' gradient is made by a matmul of its own, with no float32 sum between, which is how
    /// cuDNN is asked for its deterministic kernels.
    pub fn attention_gradient(
        subject: String,
        attention: &Attention,
        (inputs, outputs): ([Typed; 6], [Typed; 3]),
        extras: &Extras,
    ) -> Self {
        let mut it = Builder { graph: Self::new(subject), attention, seed: extras.seed };
        let [q, k, v, output] = [0, 1, 2, 3]
            .map(|nth| it.stored(inputs[nth], nth, attention.strides[nth], nth == 1 || nth == 2));
        let [dq, dk, dv] = [0, 1, 2]
            .map(|nth| it.stored(outputs[nth], nth, attention.gradient_strides[nth], false));
        let (given, row, kept) =
            (it.stored(inputs[5], 3, attention.strides[3], false), it.by_query(1), it.kept());
        let [notes, means] = [inputs[4], extras.sums].map(|values| it.graph.stored(values, row));

        let terms = it.graph.map(CUDNN_POINTWISE_MUL, &[given, output]);
        let sums =
            it.graph.apply(Op::Reduction(CUDNN_REDUCE_TENSOR_ADD), &[terms], CUDNN_DATA_FLOAT, row);
        let share = it.graph.number(kept.map_or(1.0, |it| it.1));
        it.graph.write(Op::Pointwise(CUDNN_POINTWISE_MUL), &[sums, share], means);

        let (scale, gain) = (
            it.graph.number(attention.scale.get()),
            kept.map(|(_, share)| it.graph.number(share.recip())),
        );
        let times = |it: &mut Builder, x, by: Option<Id>| {
            by.map_or(x, |by| it.graph.map(CUDNN_POINTWISE_MUL, &[x, by]))
        };
        let scores = it.products(q, k);
        let scores = times(&mut it, scores, Some(scale));
        let scores = it.graph.map(CUDNN_POINTWISE_SUB, &[scores, notes]);
        let scores = it.masked(scores);
        let weights = it.graph.map(CUDNN_POINTWISE_EXP, &[scores]);
        let dropped =
            [kept.map(|it| it.0), gain].into_iter().fold(weights, |x, by| times(&mut it, x, by));
        it.spread(dropped, given, dv);

        let slopes = it.products(given, v);
        let slopes = times(&mut it, slopes, kept.map(|it| it.0));
        let slopes = it.graph.map(CUDNN_POINTWISE_SUB, &[slopes, means]);
        let slopes = [Some(weights), gain, Some(scale)]
            .into_iter()
            .fold(slopes, |x, by| times(&mut it, x, by));
        it.spread(slopes, q, dk);
        let keys =
            it.graph.apply(Op::Reshape, &[k], CUDNN_DATA_FLOAT, it.graph.shape(k).transposed());
        it.graph.write(Op::Matmul, &[slopes, keys], dq);
        it.graph
    }
}
