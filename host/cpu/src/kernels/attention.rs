//! Attention in one pass: a task takes a head, and a few queries of it at a time, so that their
//! scores stay in the cache. A causal head computes no score beyond its block's last query.

use std::ops::Range;

use trainer_core::Result;
use trainer_graph::{Heads, Product};

use super::reduce::sum;
use super::softmax::exponentiate;
use super::{Workspace, matmul};
use crate::aligned::LINE;
use crate::gemm::{Bias, Gemm, Solo};
use crate::processor::{Disjoint, Processor, vectorised};

/// The queries that are scored together.
const BLOCK: usize = 48;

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

/// `[rows, depth, columns]` are those of the product, after any transposition.
fn multiply(
    solo: &mut Solo,
    [left, right]: [&[f32]; 2],
    transposed: [bool; 2],
    [rows, depth, columns]: [usize; 3],
    output: &mut [f32],
) {
    let product = Product { batch: 1, rows, depth, columns, transposed };
    solo.run(&matmul::describe(product, left, right, None), output);
}

impl Block<'_> {
    /// `[rows, seen]`: each of `rows` by each of the keys or values.
    fn score(&self, solo: &mut Solo, rows: &[f32], others: &[f32], scores: &mut [f32]) {
        let size = [self.rows.len(), self.heads.width, self.seen];
        multiply(solo, [rows, others], [false, true], size, scores);
    }

    /// `[rows, width]`: for each row of `scores`, the keys or values in those shares.
    fn blend(&self, solo: &mut Solo, scores: &[f32], others: &[f32], output: &mut [f32]) {
        let size = [self.rows.len(), self.seen, self.heads.width];
        multiply(solo, [scores, others], [false; 2], size, output);
    }

    /// Adds `[seen, width]` to `sums`: for each column of `scores`, the `rows` in those shares.
    fn spread(&self, solo: &mut Solo, [scores, rows]: [&[f32]; 2], sums: &mut [f32]) {
        let (depth, columns) = (self.rows.len(), self.heads.width);
        let product =
            Product { batch: 1, rows: self.seen, depth, columns, transposed: [true, false] };
        let gemm = matmul::describe(product, scores, rows, None);
        solo.run(&Gemm { bias: Some(Bias::Output), ..gemm }, sums);
    }

    /// How much each query attends to each key.
    fn weights<'m>(&self, solo: &mut Solo, memory: &'m mut [f32]) -> &'m [f32] {
        let (weights, scale) = (&mut memory[..self.rows.len() * self.seen], self.heads.scale());
        self.score(solo, self.queries, self.keys, weights);
        vectorised(
            solo.arch,
            #[inline(always)]
            || {
                for (row, query) in weights.chunks_exact_mut(self.seen).zip(self.rows.clone()) {
                    let visible =
                        if self.heads.causal { self.seen.min(query + 1) } else { self.seen };
                    // Up to a whole vector, which costs less than the odd ones alone.
                    let (row, hidden) =
                        row.split_at_mut(visible.next_multiple_of(LINE).min(self.seen));
                    row[visible..].fill(f32::NEG_INFINITY);
                    let share = exponentiate(row, scale).1.recip();
                    for weight in row {
                        *weight *= share;
                    }
                    hidden.fill(0.0);
                }
            },
        );
        weights
    }
}

fn block_scores(heads: Heads) -> usize {
    BLOCK.min(heads.queries) * heads.keys
}

/// Runs `work` for each head, with `floats` of its thread's own.
fn for_each_head(
    processor: &Processor,
    workspace: &mut Workspace,
    heads: Heads,
    floats: usize,
    work: impl Fn(usize, &mut Solo, &mut [f32]) + Sync,
) -> Result<()> {
    let Workspace { multiplier, own, .. } = workspace;
    processor.with_scratch(heads.count, (own, floats), &|head, thread, own| {
        work(head, &mut multiplier.solo(processor, thread), own);
    })
}

pub(super) fn forward(
    processor: &Processor,
    workspace: &mut Workspace,
    heads: Heads,
    inputs: [&[f32]; 3],
    output: &mut [f32],
) -> Result<()> {
    let (output, each) = (Disjoint::new(output), heads.queries * heads.width);
    for_each_head(processor, workspace, heads, block_scores(heads), |head, solo, memory| {
        // SAFETY: each head is run once, and has its own part of the output.
        let output = unsafe { output.part(head * each..(head + 1) * each) };
        for (block, output) in
            blocks(heads, head, inputs).zip(output.chunks_mut(BLOCK * heads.width))
        {
            let weights = block.weights(solo, memory);
            block.blend(solo, weights, block.values, output);
        }
    })
}

pub(super) fn gradient(
    processor: &Processor,
    workspace: &mut Workspace,
    heads: Heads,
    [given, queries, keys, values]: [&[f32]; 4],
    output: &mut [f32],
) -> Result<()> {
    let (output, scores) = (Disjoint::new(output), block_scores(heads));
    let [asking, asked] = [heads.queries, heads.keys].map(|rows| rows * heads.width);
    for_each_head(processor, workspace, heads, 2 * scores, |head, solo, memory| {
        let parts = [(0, asking), (queries.len(), asked), (queries.len() + keys.len(), asked)];
        let [of_queries, of_keys, of_values] = parts.map(|(start, each)| {
            // SAFETY: each head is run once, and has its own part of each of the three gradients.
            unsafe { output.part(start + head * each..start + (head + 1) * each) }
        });
        of_keys.fill(0.0);
        of_values.fill(0.0);
        let (weights, slopes) = memory.split_at_mut(scores);
        for block in blocks(heads, head, [queries, keys, values]) {
            let own = block.rows.start * heads.width..block.rows.end * heads.width;
            let (given, weights) =
                (&given[head * asking..][own.clone()], block.weights(solo, weights));
            let slopes = &mut slopes[..weights.len()];
            block.score(solo, given, block.values, slopes);
            vectorised(
                solo.arch,
                #[inline(always)]
                || through_softmax(weights, slopes, block.seen, heads.scale()),
            );
            block.blend(solo, slopes, block.keys, &mut of_queries[own]);
            block.spread(solo, [slopes, block.queries], of_keys);
            block.spread(solo, [weights, given], of_values);
        }
    })
}

/// Turns the gradient of the weights into that of the unscaled scores.
#[inline(always)]
fn through_softmax(weights: &[f32], slopes: &mut [f32], columns: usize, scale: f32) {
    for (weights, slopes) in weights.chunks_exact(columns).zip(slopes.chunks_exact_mut(columns)) {
        for (slope, weight) in slopes.iter_mut().zip(weights) {
            *slope *= weight;
        }
        let mean = sum(slopes);
        for (slope, weight) in slopes.iter_mut().zip(weights) {
            *slope = (*slope - weight * mean) * scale;
        }
    }
}
