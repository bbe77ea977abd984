//! Attention in one pass: a task takes a head, and a few queries of it at a time, so that their
//! scores stay in the cache. A causal head computes no score beyond its block's last query.

mod scores;

use std::ops::Range;

use trainer_core::{Key, Result};
use trainer_graph::{Attention, Strides};

use self::scores::{BLOCK, Lanes, Scores};
use super::Workspace;
use crate::dispatcher::{Disjoint, Dispatcher, prefetch_lines, vectorised};
use crate::gemm::{Bias, Gemm, Grid, Operand, SingleThread, Walk};

/// A head's rows lie too far apart for the CPU to prefetch, so it is told of them this far ahead.
const AHEAD: usize = 16;

/// Some rows of one head, side by side.
struct Matrix<'a> {
    values: &'a mut [f32],
    width: usize,
}

impl<'a> Matrix<'a> {
    /// Takes its room from the front of `memory`.
    fn new(memory: &mut &'a mut [f32], rows: usize, width: usize) -> Self {
        Self {
            values: memory.split_off_mut(..rows * width).expect("the scratch memory suffices"),
            width,
        }
    }

    fn read(
        &mut self,
        all: &[f32],
        strides: Strides,
        [batch, head]: [usize; 2],
        rows: Range<usize>,
    ) {
        for (to, row) in self.values.chunks_exact_mut(self.width).zip(rows) {
            prefetch_lines(
                all.as_ptr().wrapping_add(strides.at(batch, head, row + AHEAD)),
                self.width,
            );
            to.copy_from_slice(&all[strides.at(batch, head, row)..][..self.width]);
        }
    }

    /// # Safety
    ///
    /// No other thread may touch these rows of this head.
    unsafe fn write(
        &self,
        all: &Disjoint<f32>,
        strides: Strides,
        [batch, head]: [usize; 2],
        rows: Range<usize>,
    ) {
        for (from, row) in self.values.chunks_exact(self.width).zip(rows) {
            let start = strides.at(batch, head, row);
            prefetch_lines(all.as_ptr().wrapping_add(start + AHEAD * strides.row), self.width);
            // SAFETY: the caller vouches for the row.
            unsafe { all.part(start..start + self.width) }.copy_from_slice(from);
        }
    }

    fn top(&self, rows: usize) -> Operand<'_> {
        Operand { values: self.values, grid: grid(rows, self.width, self.width) }
    }
}

fn grid(rows: usize, stride: usize, columns: usize) -> Grid {
    let (rows, columns) = (Walk::new([(rows, stride as isize)]), Walk::new([(columns, 1)]));
    Grid { offset: 0, batch_stride: 0, rows, columns }
}

/// The three matmuls that a block of queries takes part in.
struct Products<'a, 'b> {
    on: &'a mut SingleThread<'b>,
    queries: usize,
    /// The keys that they see.
    seen: usize,
}

impl Products<'_, '_> {
    fn table<'v>(&self, scores: &'v [Lanes]) -> Operand<'v> {
        Operand { values: scores.as_flattened(), grid: grid(self.seen, BLOCK, self.queries) }
    }

    /// Each of the keys or values by each of the block's `rows`.
    fn score(&mut self, rows: &Matrix, others: &Matrix, scores: &mut [Lanes]) {
        let (left, right) = (others.top(self.seen), rows.top(self.queries).transposed());
        let gemm = Gemm { batch: 1, left, right, output: self.table(&[]).grid, bias: None };
        self.on.run(&gemm, scores.as_flattened_mut());
    }

    /// For each query, the keys or values in the shares of its scores.
    fn blend(&mut self, scores: &[Lanes], others: &Matrix, sums: &mut Matrix) {
        let (left, right, output) =
            (self.table(scores).transposed(), others.top(self.seen), sums.top(self.queries).grid);
        self.on.run(&Gemm { batch: 1, left, right, output, bias: None }, sums.values);
    }

    /// Adds to each key's sum the block's `rows`, in the shares of its scores.
    fn spread(&mut self, scores: &[Lanes], rows: &Matrix, sums: &mut Matrix) {
        let (left, right, output) =
            (self.table(scores), rows.top(self.queries), sums.top(self.seen).grid);
        self.on.run(&Gemm { batch: 1, left, right, output, bias: Some(Bias::Output) }, sums.values);
    }
}

/// Each block's queries, with the number of keys that they see.
fn blocks(it: &Attention) -> impl Iterator<Item = (Range<usize>, usize)> {
    let all = (0..it.queries).step_by(BLOCK).map(|first| first..it.queries.min(first + BLOCK));
    all.map(|rows| (rows.clone(), if it.causal { rows.end.min(it.keys) } else { it.keys }))
}

fn draws(it: &Attention, key: Key) -> Key {
    key.at(it.dropout.map_or(0, |dropout| dropout.stream))
}

/// The floats for a head's keys and values, and a block's queries, outputs and scores.
fn scratch_floats(it: &Attention) -> usize {
    (it.keys + BLOCK) * (it.width + it.value_width) + it.keys * BLOCK
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    Workspace { multiplier, own, .. }: &mut Workspace,
    (it, key): (&Attention, Key),
    ([q, k, v], mask): ([&[f32]; 3], &[f32]),
    output: &mut [f32],
) -> Result<()> {
    let (output, draws) = (Disjoint::new(output), draws(it, key));
    dispatcher.with_scratch(
        it.batch * it.heads,
        (own, scratch_floats(it)),
        &|task, thread, mut memory| {
            let on = &mut multiplier.single_thread(dispatcher, thread);
            let weights = Matrix::new(&mut memory, it.keys, BLOCK).values.as_chunks_mut().0;
            let [mut queries, mut sums] =
                [it.width, it.value_width].map(|width| Matrix::new(&mut memory, BLOCK, width));
            let [mut keys, mut values] =
                [it.width, it.value_width].map(|width| Matrix::new(&mut memory, it.keys, width));
            let head = [task / it.heads, task % it.heads];
            let key_head = [head[0], head[1] / (it.heads / it.key_heads)];
            keys.read(k, it.strides[1], key_head, 0..it.keys);
            values.read(v, it.strides[2], key_head, 0..it.keys);
            for (rows, seen) in blocks(it) {
                let (mut products, weights) =
                    (Products { on, queries: rows.len(), seen }, &mut weights[..seen]);
                queries.read(q, it.strides[0], head, rows.clone());
                products.score(&queries, &keys, weights);
                let scores = Scores { attention: it, head, rows: rows.clone(), mask, draws };
                vectorised(
                    dispatcher.arch,
                    #[inline(always)]
                    || scores.weigh_and_drop(weights),
                );
                products.blend(weights, &values, &mut sums);
                // SAFETY: each head is run once.
                unsafe { sums.write(&output, it.strides[3], head, rows) };
            }
        },
    )
}

/// A task takes all the heads that share their keys. The three gradients may lie in one buffer.
pub(super) fn gradient(
    dispatcher: &Dispatcher,
    Workspace { multiplier, own, .. }: &mut Workspace,
    (it, key): (&Attention, Key),
    ([q, k, v, given], mask): ([&[f32]; 4], &[f32]),
    outputs: [&mut [f32]; 3],
) -> Result<()> {
    let draws = draws(it, key);
    let (is_packed, outputs) = (outputs[1].is_empty(), outputs.map(Disjoint::new));
    let (output, sharing) =
        (|nth: usize| &outputs[if is_packed { 0 } else { nth }], it.heads / it.key_heads);
    dispatcher.with_scratch(
        it.batch * it.key_heads,
        (own, 2 * scratch_floats(it)),
        &|task, thread, mut memory| {
            let on = &mut multiplier.single_thread(dispatcher, thread);
            let [weights, slopes] =
                [(); 2].map(|()| Matrix::new(&mut memory, it.keys, BLOCK).values.as_chunks_mut().0);
            let [mut queries, mut of_queries, mut of_sums] = [it.width, it.width, it.value_width]
                .map(|width| Matrix::new(&mut memory, BLOCK, width));
            let [mut keys, mut of_keys, mut values, mut of_values] =
                [it.width, it.width, it.value_width, it.value_width]
                    .map(|width| Matrix::new(&mut memory, it.keys, width));
            let key_head = [task / it.key_heads, task % it.key_heads];
            keys.read(k, it.strides[1], key_head, 0..it.keys);
            values.read(v, it.strides[2], key_head, 0..it.keys);
            of_keys.values.fill(0.0);
            of_values.values.fill(0.0);
            for head in (0..sharing).map(|nth| [key_head[0], key_head[1] * sharing + nth]) {
                for (rows, seen) in blocks(it) {
                    let mut products = Products { on, queries: rows.len(), seen };
                    let (weights, slopes) = (&mut weights[..seen], &mut slopes[..seen]);
                    queries.read(q, it.strides[0], head, rows.clone());
                    of_sums.read(given, it.strides[3], head, rows.clone());
                    products.score(&queries, &keys, weights);
                    products.score(&of_sums, &values, slopes);
                    let scores = Scores { attention: it, head, rows: rows.clone(), mask, draws };
                    vectorised(
                        dispatcher.arch,
                        #[inline(always)]
                        || scores.backward(weights, slopes),
                    );
                    products.blend(slopes, &keys, &mut of_queries);
                    products.spread(slopes, &queries, &mut of_keys);
                    products.spread(weights, &of_sums, &mut of_values);
                    // SAFETY: each head is run once.
                    unsafe { of_queries.write(output(0), it.gradient_strides[0], head, rows) };
                }
            }
            // SAFETY: each head of keys is run once.
            unsafe {
                of_keys.write(output(1), it.gradient_strides[1], key_head, 0..it.keys);
                of_values.write(output(2), it.gradient_strides[2], key_head, 0..it.keys);
            }
        },
    )
}
