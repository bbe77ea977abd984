//! Attention in one pass: a task takes a head, and a few queries of it at a time, so that their
//! scores stay in the cache. A causal head computes no score beyond its block's last query.
//!
//! The scores lie in a row for each key and a lane for each query, so that the softmax never has
//! to add across a vector.

use std::hint::black_box;
use std::ops::Range;

use trainer_core::Result;
use trainer_graph::Heads;

use super::Workspace;
use super::elementwise::maximum;
use crate::dispatcher::{Disjoint, Dispatcher, vectorised};
use crate::gemm::{Bias, Gemm, Grid, Operand, SingleThread, Walk};
use crate::math::exp;

/// The queries that are scored together.
const BLOCK: usize = 32;

/// A number for each of a block's queries. Lanes past the last query hold nothing of use.
type Lanes = [f32; BLOCK];

/// One head's keys and values, as far as a block of its queries sees them.
struct Block<'a> {
    heads: Heads,
    rows: Range<usize>,
    seen: usize,
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
}

fn blocks<'a>(
    heads: Heads,
    head: usize,
    inputs: [&'a [f32]; 3],
) -> impl Iterator<Item = Block<'a>> {
    let Heads { queries, keys, width, causal, .. } = heads;
    (0..queries).step_by(BLOCK).map(move |first| {
        let rows = first..queries.min(first + BLOCK);
        let seen = if causal { rows.end.min(keys) } else { keys };
        let queries = &inputs[0][(head * queries + first) * width..][..rows.len() * width];
        let [keys, values] = [1, 2].map(|at| &inputs[at][head * keys * width..][..seen * width]);
        Block { heads, rows, seen, queries, keys, values }
    })
}

fn matrix(rows: usize, stride: usize, columns: usize) -> Grid {
    let (rows, columns) = (Walk::new([(rows, stride as isize)]), Walk::new([(columns, 1)]));
    Grid { offset: 0, batch_stride: 0, rows, columns }
}

impl Block<'_> {
    /// Queries, keys, values, or the gradient of any.
    fn vectors<'v>(&self, values: &'v [f32]) -> Operand<'v> {
        let width = self.heads.width;
        Operand { values, grid: matrix(values.len() / width, width, width) }
    }

    fn scores<'v>(&self, scores: &'v [Lanes]) -> Operand<'v> {
        Operand { values: scores.as_flattened(), grid: matrix(self.seen, BLOCK, self.rows.len()) }
    }

    /// Each of the keys or values by each of the block's `rows`.
    fn score(
        &self,
        single_thread: &mut SingleThread,
        rows: &[f32],
        others: &[f32],
        scores: &mut [Lanes],
    ) {
        let (left, right) = (self.vectors(others), self.vectors(rows).transposed());
        let gemm = Gemm { batch: 1, left, right, output: self.scores(&[]).grid, bias: None };
        single_thread.run(&gemm, scores.as_flattened_mut());
    }

    /// For each query, the keys or values in the shares of its scores.
    fn blend(
        &self,
        single_thread: &mut SingleThread,
        scores: &[Lanes],
        others: &[f32],
        sums: &mut [f32],
    ) {
        let (left, right) = (self.scores(scores).transposed(), self.vectors(others));
        let output = self.vectors(self.queries).grid;
        single_thread.run(&Gemm { batch: 1, left, right, output, bias: None }, sums);
    }

    /// Adds to each key's sum the block's `rows`, in the shares of its scores.
    fn spread(
        &self,
        single_thread: &mut SingleThread,
        scores: &[Lanes],
        rows: &[f32],
        sums: &mut [f32],
    ) {
        let (left, right) = (self.scores(scores), self.vectors(rows));
        let output = self.vectors(self.keys).grid;
        single_thread.run(&Gemm { batch: 1, left, right, output, bias: Some(Bias::Output) }, sums);
    }

    /// How much each query attends to each key.
    fn weights<'m>(
        &self,
        single_thread: &mut SingleThread,
        memory: &'m mut [Lanes],
    ) -> &'m [Lanes] {
        let weights = &mut memory[..self.seen];
        self.score(single_thread, self.queries, self.keys, weights);
        if self.heads.causal {
            for (earlier, scores) in weights.iter_mut().skip(self.rows.start).enumerate() {
                scores[..earlier].fill(f32::NEG_INFINITY);
            }
        }
        vectorised(
            single_thread.arch,
            #[inline(always)]
            || softmax(weights, self.heads.scale()),
        );
        weights
    }
}

/// Runs `work` for each head, with `tables` of scores that are its thread's own.
fn for_each_head(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    heads: Heads,
    tables: usize,
    work: impl Fn(usize, &mut SingleThread, &mut [Lanes]) + Sync,
) -> Result<()> {
    let Workspace { multiplier, own, .. } = workspace;
    dispatcher.with_scratch(
        heads.count,
        (own, tables * heads.keys * BLOCK),
        &|head, thread, own| {
            work(head, &mut multiplier.single_thread(dispatcher, thread), own.as_chunks_mut().0);
        },
    )
}

pub(super) fn forward(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    heads: Heads,
    inputs: [&[f32]; 3],
    output: &mut [f32],
) -> Result<()> {
    let (output, each) = (Disjoint::new(output), heads.queries * heads.width);
    for_each_head(dispatcher, workspace, heads, 1, |head, single_thread, memory| {
        // SAFETY: each head is run once, and has its own part of the output.
        let output = unsafe { output.part(head * each..(head + 1) * each) };
        for (block, output) in
            blocks(heads, head, inputs).zip(output.chunks_mut(BLOCK * heads.width))
        {
            let weights = block.weights(single_thread, memory);
            block.blend(single_thread, weights, block.values, output);
        }
    })
}

pub(super) fn gradient(
    dispatcher: &Dispatcher,
    workspace: &mut Workspace,
    heads: Heads,
    [given, queries, keys, values]: [&[f32]; 4],
    output: &mut [f32],
) -> Result<()> {
    let output = Disjoint::new(output);
    let [asking, asked] = [heads.queries, heads.keys].map(|rows| rows * heads.width);
    for_each_head(dispatcher, workspace, heads, 2, |head, single_thread, memory| {
        let parts = [(0, asking), (queries.len(), asked), (queries.len() + keys.len(), asked)];
        let [of_queries, of_keys, of_values] = parts.map(|(start, each)| {
            // SAFETY: each head is run once, and has its own part of each of the three gradients.
            unsafe { output.part(start + head * each..start + (head + 1) * each) }
        });
        of_keys.fill(0.0);
        of_values.fill(0.0);
        let (weights, slopes) = memory.split_at_mut(heads.keys);
        for block in blocks(heads, head, [queries, keys, values]) {
            let own = block.rows.start * heads.width..block.rows.end * heads.width;
            let (given, weights) =
                (&given[head * asking..][own.clone()], block.weights(single_thread, weights));
            let slopes = &mut slopes[..weights.len()];
            block.score(single_thread, given, block.values, slopes);
            vectorised(
                single_thread.arch,
                #[inline(always)]
                || through_softmax(weights, slopes, heads.scale()),
            );
            block.blend(single_thread, slopes, block.keys, &mut of_queries[own]);
            block.spread(single_thread, slopes, block.queries, of_keys);
            block.spread(single_thread, weights, given, of_values);
        }
    })
}

/// Hides from the compiler that the rows are neighbours, or it would gather its vectors across them.
#[inline(always)]
fn one_by_one<T>(rows: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    rows.into_iter().map(black_box)
}

#[inline(always)]
fn softmax(scores: &mut [Lanes], scale: f32) {
    let (mut tops, mut totals) = ([f32::NEG_INFINITY; BLOCK], [0.0; BLOCK]);
    for row in one_by_one(&*scores) {
        for lane in 0..BLOCK {
            tops[lane] = maximum(tops[lane], row[lane]);
        }
    }
    for row in one_by_one(&mut *scores) {
        for lane in 0..BLOCK {
            row[lane] = exp((row[lane] - tops[lane]) * scale);
            totals[lane] += row[lane];
        }
    }
    for total in &mut totals {
        *total = total.recip();
    }
    for row in one_by_one(scores) {
        for lane in 0..BLOCK {
            row[lane] *= totals[lane];
        }
    }
}

/// Turns the gradient of the weights into that of the unscaled scores.
#[inline(always)]
fn through_softmax(weights: &[Lanes], slopes: &mut [Lanes], scale: f32) {
    let mut means = [0.0; BLOCK];
    for (weights, slopes) in one_by_one(weights).zip(one_by_one(&*slopes)) {
        for lane in 0..BLOCK {
            means[lane] += weights[lane] * slopes[lane];
        }
    }
    for (weights, slopes) in one_by_one(weights).zip(one_by_one(slopes)) {
        for lane in 0..BLOCK {
            slopes[lane] = (slopes[lane] - means[lane]) * weights[lane] * scale;
        }
    }
}
